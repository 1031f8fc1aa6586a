"""Whole responses, and the headers that say where a model ran and what was amiss."""

import struct
from collections.abc import Iterable, Mapping

import msgspec
from starlette.responses import Response

from moorage.sdk import MoorageError, Placement, Warned

_LONGEST_HEADER = 2048
"""Proxies commonly allow 4 KiB for all of a response's headers together."""


def json_response(value: object, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    """A whole response whose body is `value` as JSON. Structs are encoded too."""
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def floats(vector: bytes) -> list[float]:
    """One of `Embeddings.vectors`, as numbers that read back as the same 32 bits.

    Most are rounded to 12 places. Their JSON is then a quarter shorter, and several times quicker to parse.
    """
    whole = 1.5 * 2**52  # Adding this drops a fraction, in a third of the time that `round` takes.
    numbers = struct.unpack(f"<{len(vector) // 4}f", vector)
    return [x if -1e-4 < x < 1e-4 else (x * 1e12 + whole - whole) / 1e12 for x in numbers]


def plain_error(error: MoorageError) -> Response:
    """A failure as `{"error": text}`."""
    return json_response({"error": str(error)}, status=error.status)


def reply_headers(placement: Placement | None, warnings: Iterable[Warned] = ()) -> dict[str, str]:
    """`X-Moorage-Placement`, `X-Moorage-Member` and `X-Moorage-Warning`, each where it applies."""
    headers = {}
    if placement is not None:
        layers = f"{placement.gpu_layers}/{placement.layers}"
        headers["X-Moorage-Placement"] = "unmeasured" if placement.unmeasured else layers
        if placement.member:
            headers["X-Moorage-Member"] = _header_text(placement.member)
    if text := _header_text(" | ".join(dict.fromkeys(warning.message for warning in warnings))):
        headers["X-Moorage-Warning"] = text
    return headers


def _header_text(text: str) -> str:
    """One line of printable ASCII, of a length that proxies pass on."""
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    line = line.encode("ascii", "backslashreplace").decode()
    return line if len(line) <= _LONGEST_HEADER else f"{line[: _LONGEST_HEADER - 3]}..."
