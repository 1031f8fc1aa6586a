"""How much of a JSON Schema a grammar can enforce. What it cannot is taken out, and named."""

import json
import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any, NamedTuple

from moorage.plugins.chat.grammars.lark import with_options
from moorage.plugins.chat.grammars.normalizing import normalized
from moorage.plugins.chat.grammars.schemas import (
    BOUNDS,
    HOLDS_MANY,
    HOLDS_NAMED,
    HOLDS_ONE,
    constraints,
    follow,
    walk,
)
from moorage.plugins.chat.templates.base import Json

MAX_DEPTH = 32
_MAX_CHAIN = 1200
_IDENTIFIERS = ("$schema", "$id", "id")
_CONFLICTING_KEYWORDS = (
    ("patternProperties",),
    BOUNDS,
    ("pattern", "format"),
    ("required",),
    ("enum", "const"),
    ("allOf", "oneOf", "anyOf"),
)
"""Keywords that compile alone but may fail together, in the order in which they are dropped."""


class Enforced(NamedTuple):
    schema: Json
    """Allows every value that the original does. It is cached, so do not change it."""
    lost: tuple[str, ...]
    """The constraints that were dropped, in words for a message."""


def enforceable(schema: Json) -> Enforced:
    return _relax(json.dumps(schema))


def compiles(schema: Json) -> bool:
    return not _compile(json.dumps(with_options(schema)))[0]


@lru_cache(maxsize=1024)
def _relax(text: str) -> Enforced:
    """An agent sends the same dozens of schemas with every request, hence the cache."""
    schema = normalized(json.loads(text))
    lost = [*_drop_too_deep(schema)]
    if not compiles(schema):
        lost += _drop_unsupported(schema)
    if not compiles(schema):
        schema, dropped = _drop_conflicts(schema)
        lost += dropped
    for message in _compile(json.dumps(with_options(schema)))[1]:
        lost += _drop_ignored(schema, message)
    return Enforced(schema, tuple(dict.fromkeys(lost)))


@lru_cache(maxsize=4096)
def _compile(text: str) -> tuple[bool, list[str]]:
    """Whether the compiler fails; if not, its messages say what it has ignored."""
    from llguidance import LLMatcher

    try:
        return LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(text))
    except ValueError as error:
        return True, [str(error)]


def _drop_ignored(schema: Json, message: str) -> list[str]:
    """What the compiler ignores is taken out, so that an object or a string without it counts as plain."""
    if name := re.sub(r" \(\d+ times\)$", "", message.partition("Unknown format: ")[2]):
        for node, _ in walk(schema):
            if node.get("format") == name:
                del node["format"]
        return [f"the format {json.dumps(name[:40])}"]
    if "oneOf" in message:
        return ['that only one branch of "oneOf" fits']
    if "maxProperties" in message:
        return ["the number of properties"]
    keywords = re.findall(r'"([^"]+)"', message.partition("Unimplemented keys")[2])
    _drop(schema, keywords)
    return list(map(json.dumps, keywords)) or [message]


def _drop_too_deep(schema: Json) -> Iterator[str]:
    """The compiler follows nesting and references by recursion, and enough of either overflows its stack.

    It enters each target once, so no chain of references is longer than all of them laid end to end.
    """
    links: dict[str, int] = {}
    for node, depth in walk(schema):
        if depth > MAX_DEPTH and constraints(node):
            node.clear()
            yield f"what is nested more than {MAX_DEPTH} deep"
        if "$ref" in node and _is_circular(node, schema):
            del node["$ref"]
            yield 'a "$ref" to itself'
        if target := str(node.get("$ref", "")):
            links[target] = max(links.get(target, 0), depth + 1)
    if sum(links.values()) > _MAX_CHAIN:
        _drop(schema, ["$ref"])
        yield f'"$ref", which has {len(links)} targets'


def _is_circular(node: Any, schema: Json) -> bool:
    """Whether it is a reference to a reference, and so on for ever."""
    for _ in range(MAX_DEPTH):
        if not isinstance(node, dict) or "$ref" not in node:
            return False
        node = follow(str(node["$ref"]), schema)
    return True


def _drop_unsupported(schema: Json) -> Iterator[str]:
    """Try each keyword alone, such as a pattern with look-around, or a reference to another document."""
    _drop(schema, _IDENTIFIERS)
    for node, _ in walk(schema):
        for keyword, value in constraints(node).items():
            if keyword == "$ref":
                supported = isinstance(follow(str(value), schema), dict | bool)
            else:
                kind = {"type": "integer"} if keyword in BOUNDS and node.get("type") == "integer" else {}
                supported = keyword.startswith("exclusive") or compiles(
                    {**kind, keyword: _outline(keyword, value)}
                )
            if not supported:
                _remove(node, keyword)
                yield json.dumps(keyword)


def _outline(keyword: str, value: Any) -> Any:
    """A keyword's value, less the subschemas that will be tried for themselves."""

    def blank(schema: Any) -> Any:
        return True if isinstance(schema, dict | bool) else schema

    if keyword in HOLDS_NAMED and isinstance(value, dict):
        return {key: blank(schema) for key, schema in value.items()}
    if keyword in HOLDS_MANY and isinstance(value, list):
        return list(map(blank, value))
    return blank(value) if keyword in HOLDS_ONE else value


def _drop_conflicts(schema: Json) -> tuple[Json, list[str]]:
    for keywords in _CONFLICTING_KEYWORDS:
        looser = deepcopy(schema)
        if (dropped := _drop(looser, keywords)) and compiles(looser):
            return looser, list(map(json.dumps, dropped))
    return {"type": schema["type"]} if "type" in schema else {}, ["all but its type"]


def _drop(schema: Json, keywords: Collection[str]) -> list[str]:
    found = [(node, keyword) for node, _ in walk(schema) for keyword in keywords if keyword in node]
    for node, keyword in found:
        _remove(node, keyword)
    return [keyword for _, keyword in found]


def _remove(node: Json, keyword: str) -> None:
    del node[keyword]
    if keyword in ("properties", "patternProperties"):  # what they matched would now count as additional
        node.pop("additionalProperties", None)
