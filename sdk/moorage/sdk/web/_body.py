"""A request's body as a JSON object, whatever its Content-Type says: `curl -d` calls it a form."""

import asyncio
import json
import re
from typing import Any

import msgspec
from starlette.requests import Request

from moorage.sdk import KIB, BadRequestError, Limits, TooLargeError, Warned

MOST_CONTAINERS = 100_000
MOST_VALUES = 1_500_000
"""Room for a prompt of a million tokens, given as their ids."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_INLINE_BYTES = 256 * KIB
_REPAIRED = Warned(
    "invalid_unicode",
    "The body held bytes that are not UTF-8, or half of a surrogate pair. Each was read as U+FFFD.",
)


async def read_json(request: Request, limits: Limits) -> tuple[dict[str, Any], list[Warned]]:
    """`decode_json` of the request's body. A large one goes to a thread, so that replies keep flowing."""
    data = await request.body()
    if len(data) <= _INLINE_BYTES:
        return decode_json(data, limits.nesting)
    return await asyncio.to_thread(decode_json, data, limits.nesting)


def decode_json(data: bytes, nesting: int) -> tuple[dict[str, Any], list[Warned]]:
    """The object in `data`, and a warning if its text needed repair. Raises only `MoorageError`."""
    if not data or data.isspace():
        raise BadRequestError("The request has no body.", "Send a JSON object.")
    try:
        value, repaired = _decode(data)
        if not isinstance(value, dict):
            raise BadRequestError("The body is JSON, but no object.", 'Send one, as in {"model": "NAME"}.')
        _settle(value, nesting)
    except RecursionError:
        raise _too_deep(nesting) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BadRequestError(f"The body is not valid JSON, at {place}.", f"{error.msg}.") from error
    except (ValueError, OverflowError) as error:
        raise BadRequestError(
            "The body is not valid JSON: a number is not finite, or is too long.", "Send ordinary numbers."
        ) from error
    return value, [_REPAIRED] if repaired else []


def _decode(data: bytes) -> tuple[Any, bool]:
    """The value, and whether any character had to be replaced."""
    _check_size(data)
    try:
        return msgspec.json.decode(data), False
    except ValueError:
        return _decode_forgivingly(data)


def _decode_forgivingly(data: bytes) -> tuple[Any, bool]:
    """Takes a BOM, UTF-16, and the lone surrogate that JavaScript leaves when it cuts an emoji in two."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "replace")
    plain = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
    plain, surrogates = _SURROGATE.subn("\ufffd", plain)
    return msgspec.json.decode(plain), surrogates > 0 or text != data.decode(encoding, "ignore")


def _check_size(data: bytes) -> None:
    """Count values before building them: 32 MiB of `{},` would take seconds, and most of a gigabyte."""
    if len(data) <= MOST_CONTAINERS or _is_modest(data):
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    if not _is_modest(_outside_strings(data)):
        raise TooLargeError(
            f"The body has over {MOST_CONTAINERS:,} objects and arrays, or over {MOST_VALUES:,} values.",
            "Split it into several requests.",
        )


def _is_modest(data: bytes) -> bool:
    return data.count(b"{") + data.count(b"[") <= MOST_CONTAINERS and data.count(b",") < MOST_VALUES


def _outside_strings(data: bytes) -> bytes:
    """Once escapes are gone, every other run between quotes. A slice at a time, as runs may be millions."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    kept, inside = [], False
    for start in range(0, len(data), _INLINE_BYTES):
        runs = data[start : start + _INLINE_BYTES].split(b'"')
        kept.append(b"".join(runs[inside::2]))
        inside ^= len(runs) % 2 == 0
    return b"".join(kept)


def _settle(value: dict[str, Any], nesting: int) -> None:
    """Check the depth, a level at a time, and turn integers beyond 64 bits into floats.

    Such integers cannot be sent to a runner. JavaScript writes them as a schema's bounds, and means floats.
    """
    level: list[Any] = [value]
    for _ in range(nesting):
        below = []
        for parent in level:
            for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
                if isinstance(child, (dict, list)):
                    below.append(child)
                elif isinstance(child, int) and not -(2**63) <= child < 2**64:
                    parent[key] = float(child)
        if not (level := below):
            return
    raise _too_deep(nesting)


def _too_deep(nesting: int) -> BadRequestError:
    return BadRequestError(
        f"The body is nested more than {nesting} levels deep.", "Flatten it, or raise limits.nesting."
    )
