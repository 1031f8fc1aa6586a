"""Go's `printf`. As there, a verb that does not suit its value is no error: it shows in the text."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_VERB = re.compile(
    r"%(?P<flags>[-+# 0]*)(?P<width>(?:\[\d+\])?\*|\d*)(?:\.(?P<precision>(?:\[\d+\])?\*|\d*))?"
    r"(?P<index>\[\d+\])?(?P<verb>.?)",
    re.S,
)
_MOST_PADDING = 1_000_000
"""Go's limit for one verb, and here for a whole call."""
_TYPES = {bool: "bool", int: "int", float: "float64", str: "string", list: "[]interface {}"}


class _Arguments:
    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        self.at = 0
        self.reordered = False
        self._padding = 0

    def take(self, index: str | None) -> Any:
        """Raise `IndexError` if there is none."""
        if index:
            self.at, self.reordered = int(index.strip("[]")) - 1, True
        if self.at < 0:
            raise IndexError
        self.at += 1
        return self.values[self.at - 1]

    def number(self, given: str | None) -> int | None:
        """A width or a precision, which a star takes from the arguments."""
        if given is None:
            return None
        number = self.take(given[:-1]) if given.endswith("*") else int(given or 0)
        if type(number) is not int:
            raise TypeError("a width in `printf` must be a whole number")
        self._padding += abs(number)
        if self._padding > _MOST_PADDING:
            raise ValueError("a width in `printf` is too large")
        return number


def printf(show: Callable[[Any], str], pattern: str, *values: Any) -> str:
    arguments = _Arguments(values)

    def fill(found: re.Match[str]) -> str:
        flags, verb = found["flags"], found["verb"]
        if verb in ("%", ""):
            return verb or "%!(NOVERB)"
        try:
            width, precision = arguments.number(found["width"]) or 0, arguments.number(found["precision"])
            value = arguments.take(found["index"])
        except IndexError:
            return f"%!{verb}({'BADINDEX' if found['index'] else 'MISSING'})"
        text = _format(value, verb, flags, precision if (precision or 0) >= 0 else None, show)
        if text is None:
            return f"%!{verb}({_described(value, show)})"
        if "-" in flags or width < 0:
            return text.ljust(abs(width))
        return text.zfill(width) if "0" in flags else text.rjust(width)

    text = _VERB.sub(fill, pattern)
    extra = () if arguments.reordered else values[arguments.at :]
    return f"{text}%!(EXTRA {', '.join(_described(value, show) for value in extra)})" if extra else text


def _format(
    value: Any, verb: str, flags: str, precision: int | None, show: Callable[[Any], str]
) -> str | None:
    sign = next((flag for flag in "+ " if flag in flags), "")
    if verb == "T":
        return _type_of(value)
    if value is None:
        return "<nil>" if verb == "v" else None
    if isinstance(value, bool):
        return show(value) if verb in "tv" else None
    if isinstance(value, int):
        return _integer(
            value, "d" if verb == "v" else verb, sign + "#" * ("#" in flags and verb != "v"), precision
        )
    if isinstance(value, float):
        return _real(value, verb, sign, precision)
    text = show(value)[:precision]
    if verb == "q" or (verb == "v" and "#" in flags and isinstance(value, str)):
        return json.dumps(text, ensure_ascii="+" in flags)
    digits = text.encode().hex()
    return {"s": text, "v": text, "x": digits, "X": digits.upper()}.get(verb)


def _integer(value: int, verb: str, flags: str, precision: int | None) -> str | None:
    if verb in "cqU":
        character = chr(value) if 0 <= value < 0xD800 or 0xE000 <= value < 0x110000 else "\ufffd"
        return {"c": character, "q": f"'{character}'", "U": f"U+{value:04X}"}[verb]
    if verb not in "dboOxX":
        return None
    digits = format(abs(value), verb.replace("O", "o")).zfill(precision or 0)
    prefix = (
        {"d": "", "o": "0"}.get(verb, "0" + verb.replace("O", "o")) if "#" in flags or verb == "O" else ""
    )
    return ("-" if value < 0 else flags.strip("#")) + prefix + digits


def _real(value: float, verb: str, sign: str, precision: int | None) -> str | None:
    if verb not in "veEfFgG":
        return None
    if precision is not None or verb not in "vgG":
        return format(value, f"{sign}.{6 if precision is None else precision}{verb.replace('v', 'g')}")
    shortest = Decimal(repr(value)).normalize()
    if -4 <= shortest.adjusted() < 21:
        return format(shortest, f"{sign}f")
    return format(value, f"{sign}.{len(shortest.as_tuple().digits) - 1}{'E' if verb == 'G' else 'e'}")


def _type_of(value: Any) -> str:
    return "<nil>" if value is None else _TYPES.get(type(value), "map[string]interface {}")


def _described(value: Any, show: Callable[[Any], str]) -> str:
    return "<nil>" if value is None else f"{_type_of(value)}={show(value)}"
