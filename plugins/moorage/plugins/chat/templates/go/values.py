"""Go's values and template functions, on Python's."""

import json
import operator
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from typing import Any

from moorage.plugins.chat.templates.go.printf import printf

_TYPESCRIPT = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "array": "any[]",
    "object": "Record<string, any>",
}


@dataclass(frozen=True)
class Record:
    """A struct: it has these fields and no others, and prints as its JSON."""

    fields: dict[str, Any]
    json: Any


class Types(list[str]):
    """A property's types. Ollama prints a single one bare."""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=lambda record: record.json)


def show(value: Any) -> str:
    """As Go prints it."""
    if isinstance(value, str):
        return value
    if value is None:
        return "<no value>"
    if isinstance(value, Types) and len(value) < 2:
        return "".join(value)
    if isinstance(value, list) and not any(isinstance(item, Record) for item in value):
        return f"[{' '.join(map(show, value))}]"
    return to_json(value)


def select(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return value.get(name)
    if isinstance(value, Record) and name in value.fields:
        return value.fields[name]
    raise LookupError(f"there is no field {name} here")


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        elif 0 <= key < len(value):
            value = value[key]
        else:
            raise IndexError(f"index {key} is out of range")
    return value


def _slice(value: Any, start: int = 0, stop: int | None = None) -> Any:
    stop = len(value) if stop is None else stop
    if not 0 <= start <= stop <= len(value):
        raise IndexError("a slice is out of range")
    return value[start:stop]


def _print(*values: Any) -> str:
    """Go puts a space between two values unless either is a string."""
    return "".join(
        ("" if isinstance(previous, str) or isinstance(value, str) else " ") + show(value)
        for previous, value in zip(("", *values), values, strict=False)
    )


def typescript_type(schema: Any) -> str:
    schema = schema.json if isinstance(schema, Record) else schema
    if not isinstance(schema, dict):
        return "any"
    if isinstance(schema.get("anyOf"), list):
        return " | ".join(map(typescript_type, schema["anyOf"]))
    return " | ".join(_TYPESCRIPT.get(kind, "any") for kind in types_of(schema)) or "any"


def types_of(schema: dict[str, Any]) -> Types:
    kinds = schema.get("type") or []
    return Types(map(str, kinds if isinstance(kinds, list) else [kinds]))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda value, *others: value in others,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "not": operator.not_,
    "len": len,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "printf": partial(printf, show),
    "println": lambda *values: " ".join(map(show, values)) + "\n",
    "json": to_json,
    "currentDate": lambda *_layout: date.today().isoformat(),
    "yesterdayDate": lambda *_layout: (date.today() - timedelta(days=1)).isoformat(),
    "toTypeScriptType": typescript_type,
}
