"""Rewrites the ways in which clients and schema generators spell a schema. No meaning is lost."""

from copy import deepcopy

from moorage.plugins.chat.grammars.schemas import (
    DEFINED,
    DEFINITIONS,
    HOLDS_NAMED,
    constraints,
    follow,
    members_of,
    walk,
)
from moorage.plugins.chat.templates.base import Json

_MAY_BE_NULL = ("const", "default")
_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}


def without_blanks(schema: Json) -> Json:
    """A copy that lacks the nulls that Go writes for no value, and has objects for Lua's and PHP's `[]`."""
    copy = deepcopy(schema)
    for node, _ in walk(copy):
        for keyword, value in list(node.items()):
            if value is None and keyword not in _MAY_BE_NULL:
                del node[keyword]
            elif keyword in HOLDS_NAMED and value == []:
                node[keyword] = {}
    return copy


def normalized(schema: Json) -> Json:
    """A copy in the terms that the grammar's compiler knows."""
    copy = without_blanks(schema)
    for node, _ in walk(copy):
        for keyword in ("type", "enum", "required", "format", "uniqueItems"):
            if not node.get(keyword, True):
                del node[keyword]
        if (
            constraints(node).keys() == {"allOf"}
            and isinstance(parts := node["allOf"], list)
            and len(parts) == 1
        ):
            node["anyOf"] = node.pop("allOf")  # how Pydantic 1 puts a description beside a reference
        _settle_type(node)
        _settle_required(node)
        _settle_names(node)
        if node.get("not") in ({}, True):  # Zod's `never` and `undefined`
            del node["not"]
            node["anyOf"] = [False]
    _close_objects([node for node, _ in walk(copy)])
    _gather_definitions(copy)
    return copy


def _gather_definitions(schema: Json) -> None:
    """Move what is referred to into `$defs`, so that any part of the schema can stand alone beside that."""
    definitions, names = schema.get("$defs", {}), dict[str, str]()
    for node in [node for node, _ in walk(schema) if isinstance(node.get("$ref"), str)]:
        reference, target = node["$ref"], follow(node["$ref"], schema)
        if isinstance(target, dict) and isinstance(definitions, dict) and not reference.startswith(DEFINED):
            node["$ref"] = f"#/$defs/{names.setdefault(reference, f'moved-{len(names)}')}"
    for reference, name in names.items():
        target = follow(reference, schema)
        schema["$defs"] = definitions = definitions | {
            name: {k: v for k, v in target.items() if k not in DEFINITIONS}
        }


def _settle_type(node: Json) -> None:
    """Python's names, Gemini's capitals, and OpenAPI's `nullable`."""
    given = node.pop("type", "any")
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    if node.get("nullable") is True:
        names.append("null")
        if isinstance(node.get("enum"), list):
            node["enum"].append(None)
        if given == "any" and (rules := constraints(node)):
            node["anyOf"] = [{key: node.pop(key) for key in rules}, {"type": "null"}]
    if "any" not in names:
        if node.get("const", 0) is None and "null" not in names:
            del node["const"]
        kinds = list(dict.fromkeys(_TYPES.get(name, name) for name in names))
        node["type"] = kinds if kinds[1:] else kinds[0]


def _settle_required(node: Json) -> None:
    """In draft 3, each property says whether it is required."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for key, value in properties.items():
            if isinstance(value, dict) and value.get("required") is True and key not in required:
                node["required"] = required = [*required, key]


def _settle_names(node: Json) -> None:
    """`propertyNames`, as a record or a dictionary has it: any text, a pattern, or a choice."""
    if not isinstance(names := node.get("propertyNames"), dict):
        return
    rules = {key: value for key, value in constraints(names).items() if (key, value) != ("type", "string")}
    if rules:
        if len(rules) > 1 or node.get("properties") or node.get("patternProperties"):
            return
        value = node.get("additionalProperties", {})
        match rules:
            case {"pattern": str(pattern)}:
                node["patternProperties"] = {pattern: value}
            case {"enum": list(keys)}:
                node["properties"] = dict.fromkeys(map(str, keys), value)
            case _:
                return
        node["additionalProperties"] = False
    del node["propertyNames"]


def _close_objects(nodes: list[Json]) -> None:
    """Hold a list of properties to an object with no others: by default it allows what nobody wants.

    Where schemas are combined, one part may list what another does not, so all are left as they are.
    """
    for node in nodes:
        alternatives = node.keys() & {"anyOf", "oneOf", "$ref"}
        if "allOf" in node or (alternatives and node.keys() & {"properties", "required"}):
            return
    for node in nodes:
        if node.get("properties") and members_of({**node, "type": "object"}):
            node.setdefault("type", "object")
            node.setdefault("additionalProperties", False)
