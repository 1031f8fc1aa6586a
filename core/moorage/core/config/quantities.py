"""Durations, sizes and counts, as people spell them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeGuard

from moorage.core.errors import BadRequestError


class QuantityError(BadRequestError, ValueError):
    """A value is not a duration, a size or a count."""


_NUMBER = r"\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}"
_TERM = re.compile(rf"({_NUMBER})\s*([a-zµμ]*)\s*", re.ASCII)
_PLAIN_SECONDS = re.compile(rf"(?:{_NUMBER})(?:e[+-]?\d{{1,3}})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,_ ]\d{3}){1,9}", re.ASCII)

_FOREVER = ("forever", "inf", "infinity", "infinite")
_SECONDS = {
    name: Fraction(length)
    for names, length in {
        "ns": "1e-9",
        "us µs μs": "1e-6",
        "ms": "1e-3",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
    }.items()
    for name in names.split()
}
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_COUNTS = {"": 1, "k": 1024, "m": 1024**2}


def parse_seconds(value: object) -> float:
    """Read `90`, `"90"`, `"30s"` or `"1h30m"`. A negative duration, like `"forever"`, is infinity."""
    seconds = _signed_seconds(_normal(value)) if isinstance(value, str) else value
    if not _is_number(seconds):
        raise _error(value, "a duration", '90, "30s", "5m", "1h30m" or "forever"')
    return float(seconds) if 0 <= seconds < 1e18 else math.inf


def parse_bytes(value: object) -> int:
    """Read a number of bytes, `"512 MB"` (powers of 1,000), or `"1.5GiB"` and `"1.5G"` (powers of 1,024)."""
    size = _scaled(_normal(value), _BYTES) if isinstance(value, str) else _whole(value)
    if size is None or not 0 <= size < 2**63:
        raise _error(value, "a size", '"512MiB", "1.5GiB" or a number of bytes')
    return int(size)


def parse_count(value: object) -> int:
    """Read `32768`, `"32,768"` or `"32k"`, which are all the same."""
    count = _scaled(_normal(value), _COUNTS) if isinstance(value, str) else _whole(value)
    if count is None or count < 0 or count.denominator != 1:
        raise _error(value, "a count", '32768 or "32k"')
    return int(count)


def _normal(text: str) -> str:
    return " ".join(text.lower().replace("\N{MINUS SIGN}", "-").split())


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _whole(value: object) -> Fraction | None:
    return Fraction(value) if _is_number(value) and value % 1 == 0 else None


def _signed_seconds(text: str) -> float | None:
    if text in _FOREVER:
        return math.inf
    sign = -1 if text.startswith("-") else 1
    text = text[1:] if text.startswith(("-", "+")) else text
    if _PLAIN_SECONDS.fullmatch(text):
        return sign * float(text)
    total, position = Fraction(0), 0
    while (term := _TERM.match(text, position)) and term[2] in _SECONDS:
        total, position = total + Fraction(term[1]) * _SECONDS[term[2]], term.end()
    return sign * float(total) if 0 < position == len(text) else None


def _scaled(text: str, units: Mapping[str, int]) -> Fraction | None:
    if _GROUPED.fullmatch(text):
        return Fraction(re.sub(r"\D", "", text))
    term = _TERM.fullmatch(text)
    if term is None or term[2] not in units:
        return None
    if "." in term[1] and units[term[2]] == 1:  # "32.000" is thirty-two thousand in much of the world
        return None
    return Fraction(term[1]) * units[term[2]]


def _error(value: object, kind: str, examples: str) -> QuantityError:
    return QuantityError(f"{show_value(value)} is not {kind}.", f"Write it like {examples}.")


def show_value(value: object) -> str:
    """A value, briefly and much as TOML or JSON would spell it, for an error message."""
    match value:
        case bool():
            return str(value).lower()
        case str():
            shown = repr(value[:60])[1:-1]
            return f'"{shown}…"' if len(value) > 60 else f'"{shown}"'
        case int() if abs(value) >= 10**30:
            return "so large a number"
        case dict():
            return "a table"
        case list() | tuple():
            return "a list"
    return str(value)
