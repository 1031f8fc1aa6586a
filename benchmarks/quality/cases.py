"""What a row of the table is made of."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    body: Json
    """Fields for /v1/chat/completions."""
    is_right: Callable[[Json], bool]
    """Judges the assistant's message."""


def asking(prompt: str, max_tokens: int, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, **fields}


def under(schema: object) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def parsed(text: str | None) -> Any:
    """`...` for what is not JSON, since None is."""
    try:
        return json.loads(text or "")
    except ValueError:
        return ...
