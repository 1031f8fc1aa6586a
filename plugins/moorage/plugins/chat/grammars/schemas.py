"""JSON Schemas: whether one can be enforced, and what it says."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any

from moorage.plugins.chat.grammars.lark import with_layout
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import BadRequestError

ANY_OBJECT: Json = {"type": "object"}
MAX_DEPTH = 32
_MAX_CHAIN = 1200

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "$schema",
    *_DEFINITIONS,
}
_HOLDS_ONE = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_HOLDS_MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLDS_NAMED = ("properties", "patternProperties", *_DEFINITIONS)
_MAY_BE_NULL = ("const", "default")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


def enforceable(schema: Json, what: str) -> Json:
    """Return the schema to put in a grammar, or raise `BadRequestError` naming the keyword in the way."""
    prepared, fault = _prepare(json.dumps(schema))
    if fault:
        raise BadRequestError(f"{what} cannot be enforced: {fault}.", "Remove or simplify that part of it.")
    return prepared


def without_nulls(schema: Json) -> Json:
    """A copy that lacks the keywords which are null for want of a value, as Go's clients write them."""
    copy = deepcopy(schema)
    for node, _, _ in _walk(copy):
        for keyword in [key for key, value in node.items() if value is None and key not in _MAY_BE_NULL]:
            del node[keyword]
    return copy


@lru_cache(maxsize=1024)
def _prepare(text: str) -> tuple[Json, str]:
    """An agent sends the same dozens of schemas with every request, hence the cache."""
    from llguidance import LLMatcher

    schema = without_nulls(json.loads(text))
    if fault := _too_deep(schema) or _outside_reference(schema):
        return schema, fault
    _close_objects([node for node, _, _ in _walk(schema)])
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(with_layout(schema, spaced=False)))
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return schema, _plain(messages[0]) if failed else ""


def _too_deep(schema: Json) -> str:
    """llguidance follows references by recursion, and a long enough chain overflows its stack.

    It enters each target once, so no chain is longer than all of them laid end to end.
    """
    links: dict[str, int] = {}
    for node, keyword, depth in _walk(schema):
        if depth > MAX_DEPTH:
            return f'"{keyword}" is nested more than {MAX_DEPTH} deep'
        if target := str(node.get("$ref", "")):
            links[target] = max(links.get(target, 0), depth + 1)
    return f'"$ref" has too many targets ({len(links)})' if sum(links.values()) > _MAX_CHAIN else ""


def _outside_reference(schema: Json) -> str:
    targets = (str(node.get("$ref", "#")) for node, _, _ in _walk(schema))
    return "" if all(target.startswith("#") for target in targets) else '"$ref" points outside the schema'


def _plain(message: str) -> str:
    if keys := re.search(r"Unimplemented keys: \[(.*?)\]", message):
        return f"there is no support for {keys[1]}"
    if "oneOf" in message:
        return 'the branches of "oneOf" may overlap (use "anyOf")'
    if "regex" in message:
        return f'"pattern" is not supported as written ({message.split("error: ")[-1][:200].strip()})'
    return " ".join(message.split())[:300].rstrip(".")


def _walk(schema: Json) -> Iterator[tuple[Json, str, int]]:
    """Each subschema, with the keyword that holds it and its depth."""
    pending: list[tuple[Any, str, int]] = [(schema, "", 0)]
    while pending:
        node, keyword, depth = pending.pop()
        if not isinstance(node, dict):
            continue
        yield node, keyword, depth
        for key, value in node.items():
            if key in _HOLDS_NAMED and isinstance(value, dict):
                pending += [(child, key, depth + 1) for child in value.values()]
            elif key in _HOLDS_MANY and isinstance(value, list):
                pending += [(child, key, depth + 1) for child in value]
            elif key in _HOLDS_ONE:
                pending.append((value, key, depth + 1))


def _close_objects(nodes: list[Json]) -> None:
    """Forbid keys that a schema does not list, which it allows by default and nobody wants from a model.

    Where schemas are combined, one part may list what another does not, so all are left as they are.
    """
    for node in nodes:
        alternatives = node.keys() & {"anyOf", "oneOf", "$ref"}
        if "allOf" in node or (alternatives and node.keys() & {"properties", "required"}):
            return
    for node in nodes:
        if _lists_its_properties(node) and node["properties"]:
            node.setdefault("additionalProperties", False)


def _lists_its_properties(schema: Json) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and constraints(schema).keys() <= _PLAIN_OBJECT
    )


def arguments_schema(parameters: Json) -> Json:
    """A tool's parameters, as a schema for its arguments: an object, and an empty one if it lists nothing."""
    if constraints(parameters).keys() <= {"type", "properties", "required"} and not (
        parameters.get("properties") or parameters.get("required")
    ):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return {**parameters, "type": "object"}


def constraints(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def properties_of(schema: Json) -> dict[str, Json] | None:
    """Each property's schema, able to stand alone; None unless those say all that `schema` does."""
    references = (str(node["$ref"]) for node, _, _ in _walk(schema) if "$ref" in node)
    if (
        not _lists_its_properties(schema)
        or schema.get("additionalProperties") is not False
        or not all(isinstance(value, dict) for value in schema["properties"].values())
        or not all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
    ):
        return None
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    properties = {key: {**value, **definitions} for key, value in schema["properties"].items()}
    # An optional property that nothing can satisfy is no fault in an object, but is one alone.
    return None if any(_prepare(json.dumps(value))[1] for value in properties.values()) else properties


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that `schema` offers, each of at most one type. It may be anything a client sent."""
    found: list[Json] = []
    pending, followed = [schema], set()
    while pending:
        node = pending.pop()
        rules = constraints(node) if isinstance(node, dict) else {}
        if rules.keys() == {"$ref"} and (reference := str(rules["$ref"])) not in followed:
            followed.add(reference)
            pending.append(_follow(reference, root))
        elif len(rules) == 1 and isinstance(options := rules.get("anyOf", rules.get("oneOf")), list):
            pending += options
        elif isinstance(rules.get("type"), list):
            found += [{**rules, "type": kind} for kind in rules["type"]]
        else:
            found.append(rules)
    return found


def _follow(reference: str, root: Json) -> Any:
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node
