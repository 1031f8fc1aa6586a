"""What a type expects of a JSON value, worked out once so that reading a long conversation stays quick."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from msgspec import Struct, inspect


class Shape(Struct, frozen=True, kw_only=True):
    objects: tuple["ObjectShape", ...]
    """The structs that an object here may be."""
    items: "Shape | None"
    """What an array here holds, if that may be structs or words."""
    whole_numbers: bool
    """Whether a number here must be an integer."""
    words: tuple[object, ...]
    """What a `Literal` here allows, and the booleans if they may stand in its place."""


class FieldShape(Struct, frozen=True, kw_only=True):
    name: str
    required: bool
    marks: Mapping[str, Any]
    shape: Shape


class ObjectShape(Struct, frozen=True, kw_only=True):
    tag_field: str | None
    tag: str | int | None
    implied: bool
    fields: Mapping[str, FieldShape]


shape_of: Callable[[Any], Shape] = cache(lambda kind: _shape(inspect.type_info(kind)))
"""The shape of a type, which must not contain itself."""


def _shape(info: inspect.Type) -> Shape:
    choices = _choices(info)
    arrays = [_shape(choice.item_type) for choice in choices if isinstance(choice, inspect.CollectionType)]
    kinds = {type(choice) for choice in choices}
    literals = (choice for choice in choices if isinstance(choice, inspect.LiteralType))
    words = tuple(word for literal in literals for word in literal.values)
    return Shape(
        objects=tuple(_object(choice) for choice in choices if isinstance(choice, inspect.StructType)),
        items=next((items for items in arrays if items.objects or items.words), None),
        whole_numbers=inspect.IntType in kinds and inspect.FloatType not in kinds,
        words=(*words, True, False) if words and inspect.BoolType in kinds else words,
    )


def _object(info: inspect.StructType) -> ObjectShape:
    fields = {
        field.encode_name: FieldShape(
            name=field.encode_name,
            required=field.required,
            marks=getattr(field.type, "extra", None) or {},
            shape=_shape(field.type),
        )
        for field in info.fields
    }
    implied = getattr(info.cls, "implied", False)
    return ObjectShape(tag_field=info.tag_field, tag=info.tag, implied=implied, fields=fields)


def _choices(info: inspect.Type) -> list[inspect.Type]:
    if isinstance(info, inspect.Metadata):
        return _choices(info.type)
    if isinstance(info, inspect.UnionType):
        return [choice for member in info.types for choice in _choices(member)]
    return [info]
