"""Values that are typed alike as a flag of `run` and after `/set` in a chat."""

import json
from typing import Any

from moorage.sdk import BadRequestError

THINKING: dict[str, Any] = {"true": True, "false": False} | {
    level: level for level in ("low", "medium", "high", "max")
}


def read_format(text: str) -> Any:
    """`json`, or a JSON Schema."""
    try:
        value = "json" if text.lower() == "json" else json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if value != "json" and not isinstance(value, dict):
        raise BadRequestError(f"{text!r:.60} is not a format.", "Give json, or a JSON Schema.")
    return value
