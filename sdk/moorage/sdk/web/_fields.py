"""Reading other people's JSON into structs, so that nothing in it is ignored in silence.

A struct lists every field that its API has, and says of those that Moorage does not act on why not:

    class Body(Wire, kw_only=True):
        model: str
        user: Harmless = None
        store: Annotated[Any, ignored("Nothing is stored.")] = None
        audio: Annotated[Any, refused("Only text is generated.")] = None
"""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from moorage.sdk import BadRequestError, Warned
from moorage.sdk.web._shapes import ObjectShape, Shape, shape_of

_T = TypeVar("_T")
_MOST_WARNINGS = 16
_EMPTY: tuple[object, ...] = ("", [], {})
_NOT_ACTED_ON = ("harmless", "ignored", "refused")
_INDEX = re.compile(r"\[\d+\]")
_TYPE_NAMES = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "a boolean",
    "array": "an array",
    "object": "an object",
}

Harmless = Annotated[Any, Meta(extra={"harmless": True})]
"""A field that cannot change the answer. It is accepted without a word."""


def ignored(why: str) -> Meta:
    """Marks a field that earns a warning, unless it is false."""
    return Meta(extra={"ignored": why})


def refused(why: str) -> Meta:
    """Marks a field that gets 400, unless it is false, since the answer would be wrong without it."""
    return Meta(extra={"refused": why})


NoLora = Annotated[Any, refused("Only a reply can choose its adapters. Set `adapters` in the config.")]
"""For `lora`, on every route that runs a model and generates nothing."""
NoTemplate = Annotated[Any, refused("Texts are read as they are. Put any prefix in each text.")]
"""For `template`, on every route that embeds or reranks."""


class Wire(Struct):
    """An object in a request. In a union, `type` tells the members apart."""

    implied: ClassVar[bool] = False
    """Whether an object with no `type` is of this kind."""


def quoted(value: object) -> str:
    """A name that a client sent, made short and plain enough for a message."""
    text = str(value)
    return json.dumps(text if len(text) <= 80 else f"{text[:77]}...")


class FieldReader:
    """Reads the objects of one request, and gathers the warnings that they earn."""

    def __init__(self, warnings: Iterable[Warned] = ()) -> None:
        self._warnings = dict.fromkeys(warnings)
        self._unknown_places: set[str] = set()
        self._plugin_names: set[str] = set()
        """Top-level fields that plugins take, and that the API's own struct therefore passes over."""

    @property
    def warnings(self) -> tuple[Warned, ...]:
        return tuple(self._warnings)

    def warn(self, code: str, message: str) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings[Warned(code, message)] = None
        elif Warned(code, message) not in self._warnings:
            self._warnings[Warned("more_warnings", "More fields than these are amiss.")] = None

    def read(self, kind: type[_T], value: object, path: str = "") -> _T:
        """Convert `value`, which was found at `path`, or raise a `BadRequestError` that names the field.

        A null or empty value stands for an absent one, and a name's case does not matter.
        """
        try:
            return msgspec.convert(self._tidy(value, shape_of(kind), path), kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise _invalid(error, path) from error

    def read_plugin_fields(
        self, kinds: Mapping[str, type[Struct]], api: type, body: Mapping[str, object]
    ) -> dict[str, Any]:
        """`Request.extra`, from a body that is then read as `api`. `kinds` is `Hooks.request_fields`.

        A field that the API acts on stays the API's, with a warning. One that it only tolerates does not.
        """
        extra: dict[str, Any] = {}
        for plugin, kind in kinds.items():
            names = set(kind.__struct_encode_fields__)
            reserved = {name for name in names if _acts_on(api, name)}
            self._plugin_names |= names - reserved
            given = {}
            for key, value in body.items():
                name = key if key in names else key.lower()
                if name in reserved and value is not None:
                    message = f'{quoted(name)} belongs to this API, so plugin "{plugin}" was not given it.'
                    self.warn("field_conflict", message)
                elif name in names:
                    given[key] = value
            if given:
                own = FieldReader()  # This reader would pass over the plugin's names.
                values, defaults = msgspec.to_builtins([own.read(kind, given), kind()], str_keys=True)
                extra |= dict(item for item in values.items() if item not in defaults.items())
                for warning in own.warnings:
                    self.warn(warning.code, warning.message)
        return extra

    def salvage(self, read: Callable[[], _T], *, latest: bool) -> _T | None:
        """Read a part of a conversation; None, with a warning, if Moorage cannot take it.

        Only in the user's `latest` message is that an error. Anywhere else it would fail every later turn.
        """
        try:
            return read()
        except BadRequestError as error:
            if latest:
                raise
            self.warn("content_left_out", f"{_INDEX.sub('[]', error.cause)} It was left out of the prompt.")
            return None

    def _tidy(self, value: object, shape: Shape, path: str) -> object:
        if isinstance(value, dict) and shape.objects:
            return self._tidy_object(value, _member(shape.objects, value, path), path)
        if isinstance(value, list) and shape.items:
            return [self._tidy(item, shape.items, f"{path}[{at}]") for at, item in enumerate(value)]
        if isinstance(value, float) and shape.whole_numbers and value.is_integer():
            return int(value)
        if isinstance(value, str) and shape.words and value not in shape.words:
            raise _not_among(shape.words, value, path)
        return value

    def _tidy_object(self, value: dict[str, object], shape: ObjectShape, path: str) -> dict[str, object]:
        fields = shape.fields
        tidied: dict[str, object] = {shape.tag_field: shape.tag} if shape.tag_field else {}
        for name, item in value.items():
            if item is None or name == shape.tag_field:
                continue
            field = fields.get(name) or (None if name.lower() in value else fields.get(name.lower()))
            if not item and item in _EMPTY and not (field and field.required):
                continue
            place = f"{path}.{name}" if path else name
            if not path and not self._plugin_names.isdisjoint((name, name.lower())):
                continue
            if field is None:
                self._unknown(name, place, fields if path else [*fields, *self._plugin_names])
            elif not field.marks or self._is_acted_on(field.marks, item, place):
                tidied[field.name] = self._tidy(item, field.shape, place)
        return tidied

    def _is_acted_on(self, marks: Mapping[str, Any], value: object, place: str) -> bool:
        if "refused" in marks and value is not False:
            raise BadRequestError(f"{quoted(place)} is not supported.", marks["refused"], field=place)
        if "ignored" in marks and value is not False:
            self.warn("unsupported_field", f"{_general(place)} has no effect. {marks['ignored']}")
        return marks.keys().isdisjoint(_NOT_ACTED_ON)

    def _unknown(self, name: str, place: str, known: Iterable[str]) -> None:
        # The search for a near name is slow, and a body may hold a million keys.
        if len(self._warnings) > _MOST_WARNINGS or (general := _general(place)) in self._unknown_places:
            return
        self._unknown_places.add(general)
        nearest = difflib.get_close_matches(name[:80].lower(), known, n=1)
        hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
        self.warn("unknown_field", f"{general} is not a known field, and has no effect.{hint}")


def _acts_on(api: type, name: str) -> bool:
    fields = (struct.fields.get(name) for struct in shape_of(api).objects)
    return any(field and field.marks.keys().isdisjoint(_NOT_ACTED_ON) for field in fields)


def _member(structs: Sequence[ObjectShape], value: dict[str, object], path: str) -> ObjectShape:
    """The struct of a union that `value` claims to be."""
    tag_field = structs[0].tag_field
    if tag_field is None:
        return structs[0]
    tag = value.get(tag_field)
    for struct in structs:
        if struct.tag == tag or (not tag and struct.implied):
            return struct
    raise _not_among([struct.tag for struct in structs], tag, f"{path}.{tag_field}".lstrip("."))


def _not_among(words: Sequence[object], given: object, place: str) -> BadRequestError:
    found = f"is {quoted(given)}, which is not supported" if given else "is missing"
    choices = ", ".join(map(json.dumps, words))
    return BadRequestError(f"{quoted(place)} {found}.", f"The choices are {choices}.", field=place)


def _general(place: str) -> str:
    """Without its indexes, so that a field in every message earns one warning."""
    return quoted(_INDEX.sub("[]", place))


def _invalid(error: msgspec.ValidationError, path: str) -> BadRequestError:
    what, at, where = str(error).rpartition(" - at `")
    if not at:
        what, where = where, ""
    place = f"{path}{where.partition('$')[2].rstrip('`')}".lstrip(".")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", what):
        place = f"{place}.{missing[1]}".lstrip(".")
        return BadRequestError(f"{quoted(place)} is required.", "Add it to the request.", field=place)
    what = re.sub(r"`([^`]*)`", _json_types, what[:200])
    if not place:  # The struct's own `__post_init__` has refused it.
        return BadRequestError("The request is not valid.", f"{what.rstrip('.')}.")
    return BadRequestError(f"{quoted(place)} is not valid.", f"{what}.", field=place)


def _json_types(union: re.Match[str]) -> str:
    """`float | null` as "a number": null is the same as no value, so it is never the remedy."""
    names = [name for name in union[1].split(" | ") if name != "null"] or ["null"]
    return " or ".join(_TYPE_NAMES.get(name, name) for name in names)
