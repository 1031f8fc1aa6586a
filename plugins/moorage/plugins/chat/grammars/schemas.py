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
_MOST_VARIANTS = 16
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


def variants(schema: Json, root: Json) -> list[Json]:
    """Schemas, each free of `anyOf` and its kin, that together allow what an object's `schema` does.

    It is `schema` alone if they would be too many, or if its parts do more than list properties.
    """
    found: list[Json] = []
    pending: list[tuple[list[Json], list[Any]]] = [([], [schema])]
    for _ in range(_MOST_VARIANTS * 16):
        if not pending:
            return found if 0 < len(found) <= _MOST_VARIANTS else [schema]
        parts, (node, *rest) = pending.pop()
        if node is False:
            continue
        rules = constraints(node) if isinstance(node, dict) else {}
        rest += [follow(str(rules.pop("$ref")), root)] if "$ref" in rules else []
        rest += rules.pop("allOf", [])
        for key, needed in rules.pop("dependentRequired", {}).items():
            rest.append({"anyOf": [{"properties": {key: False}}, {"required": needed}]})
        if keyword := next((key for key in ("anyOf", "oneOf") if key in rules), None):
            options = rules.pop(keyword)
            pending += [(parts, [rules, option, *rest]) for option in options]
        elif rules.keys() - _PLAIN_OBJECT or rules.get("type", "object") != "object":
            break
        elif rest:
            pending.append(([*parts, rules], rest))
        else:
            found.append(_intersection([*parts, rules]))
    return [schema]


def _intersection(parts: list[Json]) -> Json:
    """The plain object that satisfies each of `parts`."""

    def value(key: str | None) -> Any:
        given = (
            part.get("properties", {}).get(key, part.get("additionalProperties", True)) for part in parts
        )
        schemas = [one for one in given if one is not True]
        if False in schemas:
            return False
        merged = {keyword: rule for one in schemas for keyword, rule in constraints(one).items()}
        agree = all(merged[keyword] == rule for one in schemas for keyword, rule in constraints(one).items())
        holds_others = len(schemas) > 1 and merged.keys() & {*HOLDS_ONE, *HOLDS_NAMED}
        return merged if agree and not holds_others else {"allOf": schemas}

    required = [key for part in parts for key in part.get("required", [])]
    names = [*(key for part in parts for key in part.get("properties", {})), *required]
    return {
        "type": "object",
        "properties": {key: value(key) for key in names},
        "required": required,
        "additionalProperties": value(None),
    }


def member_options(schema: Json, key: str, root: Json) -> list[Json]:
    """The alternatives for the value of an object's property."""
    found: list[Json] = []
    for variant in variants(schema, root):
        declared = variant.get("properties")
        is_listed = isinstance(declared, dict) and key in declared
        found += branches(
            variant["properties"][key] if is_listed else variant.get("additionalProperties"), root
        )
    return found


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
