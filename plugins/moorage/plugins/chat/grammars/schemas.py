"""Inspects JSON Schemas. Every function accepts whatever a client sent, even an invalid schema."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from moorage.plugins.chat.templates.base import Json

ANY_OBJECT: Json = {"type": "object"}
DEFINITIONS = ("$defs", "definitions")
DEFINED = tuple(f"#/{key}/" for key in DEFINITIONS)
HOLDS_ONE = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
HOLDS_MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
HOLDS_NAMED = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minContains", "maxContains"),
)
_CONSTRAINTS = {
    *(*HOLDS_ONE, *HOLDS_MANY, *HOLDS_NAMED, *BOUNDS),
    *("type", "enum", "const", "required", "pattern", "format", "uniqueItems"),
    *("dependencies", "dependentRequired", "$ref", "$dynamicRef", "$recursiveRef"),
} - {*DEFINITIONS}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


class Members(NamedTuple):
    """The properties of an object whose schema has no other constraints."""

    required: Json
    optional: Json
    others: Any
    """The schema of a property that is not listed; False if there may be none."""


def walk(schema: Json) -> Iterator[tuple[Json, int]]:
    """Each subschema once, with its depth. One may be changed before its own subschemas are visited."""
    pending: list[tuple[Any, int]] = [(schema, 0)]
    seen: dict[int, Json] = {}
    while pending:
        node, depth = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node, depth
        for key, value in node.items():
            if key in HOLDS_NAMED and isinstance(value, dict):
                pending += [(child, depth + 1) for child in value.values()]
            elif key in HOLDS_MANY and isinstance(value, list):
                pending += [(child, depth + 1) for child in value]
            elif key in HOLDS_ONE:
                pending.append((value, depth + 1))
            elif key == "$ref":  # last, as its target is mostly met in its own place
                pending.insert(0, (follow(str(value), schema), 1))


def follow(reference: str, root: Json) -> Any:
    """What a JSON pointer names; None if nothing."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        children = {str(at): item for at, item in enumerate(node)} if isinstance(node, list) else node
        node = (
            children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        )
    return node


def constraints(schema: Json) -> Json:
    """The schema without its annotations, and without keywords that no draft defines."""
    return {key: value for key, value in schema.items() if key in _CONSTRAINTS}


def is_scalar(schema: Json) -> bool:
    if isinstance(choices := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return not any(isinstance(choice, dict | list) for choice in choices)
    return schema.get("type") in ("string", "number", "integer", "boolean", "null")


def is_bare_string(schema: Json) -> bool:
    """Whether a grammar can hold a string to `schema` with no JSON quotes around it."""
    return schema.get("type") == "string" and constraints(schema).keys() <= {"type", "minLength", "maxLength"}


def choices_of(schema: Json) -> list[Any]:
    """Every value that `schema` allows, if it only lists values, as `enum` does."""
    rules = constraints(schema)
    kind = rules.pop("type", None)
    if not rules:
        return [True, False] if kind == "boolean" else [None] if kind == "null" else []
    choices = [rules["const"]] if "const" in rules else rules.get("enum")
    if len(rules) > 1 or not isinstance(choices, list) or kind not in (None, "string"):
        return []
    return [choice for choice in choices if kind is None or isinstance(choice, str)]


def members_of(schema: Json) -> Members | None:
    """None unless `schema` is for an object, and says only what its properties are."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.get("type", "object" if properties else None) == "object"
        and constraints(schema).keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    ):
        return None
    return Members(
        {key: value for key, value in properties.items() if key in required},
        {key: value for key, value in properties.items() if key not in required},
        schema.get("additionalProperties", True),
    )


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that `schema` offers, each of at most one type."""
    found: list[Json] = []
    pending, followed = [schema], set()
    while pending:
        node = pending.pop()
        rules = constraints(node) if isinstance(node, dict) else {}
        if rules.keys() == {"$ref"} and (reference := str(rules["$ref"])) not in followed:
            followed.add(reference)
            pending.append(follow(reference, root))
        elif len(rules) == 1 and isinstance(options := rules.get("anyOf", rules.get("oneOf")), list):
            pending += options
        elif isinstance(rules.get("type"), list):
            found += [{**rules, "type": kind} for kind in rules["type"]]
        elif node is not False:
            found.append(rules)
    return found


def arguments_schema(parameters: Json) -> Json:
    """A tool's parameters, as a schema for its arguments: an object, and an empty one if it lists none."""
    schema = {**parameters, "type": "object"}
    if parameters.get("properties", bool(parameters)) in ({}, False) and members_of(schema):
        return {"additionalProperties": False, **schema}
    return schema
