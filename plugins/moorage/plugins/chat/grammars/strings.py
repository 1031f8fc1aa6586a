"""A string's constraints as regular expressions, for notations that write it without JSON's quotes."""

import re
from functools import lru_cache

from moorage.plugins.chat.grammars.schemas import constraints
from moorage.plugins.chat.templates.base import Json

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"


def _groups(least: int, most: int) -> str:
    """That many groups of an IPv6 address."""
    return (
        f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"
        if most
        else ""
    )


def _units(letters: str) -> str:
    """One or more of a duration's units, in order."""
    choices = (
        f"[0-9]+{first}" + "".join(f"([0-9]+{later})?" for later in letters[at + 1 :])
        for at, first in enumerate(letters)
    )
    return f"({'|'.join(choices)})"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def is_bare_string(schema: Json) -> bool:
    """Whether a grammar can hold a string to `schema` with no JSON quotes around it."""
    return string_rules(schema) is not None


def string_rules(schema: Json) -> list[str] | None:
    """Expressions, in Lark's spelling, that the whole string must match; None if no such list will do."""
    rules = constraints(schema)
    if rules.pop("type", None) != "string" or rules.keys() - {"minLength", "maxLength", "format", "pattern"}:
        return None
    found = []
    if rules.keys() & {"minLength", "maxLength"}:
        most = int(rules["maxLength"]) if "maxLength" in rules else ""
        found.append(f"(?s:.{{{int(rules.get('minLength', 0))},{most}}})")
    if "format" in rules:
        found.append(_FORMATS.get(str(rules["format"]), "").replace("/", r"\/"))
    if "pattern" in rules:
        found.append(_searching(str(rules["pattern"])))
    return found if all(found) else None


@lru_cache(maxsize=1024)
def _searching(pattern: str) -> str:
    """A pattern may match any part of a string, unless it is anchored. Empty if it does not compile."""
    from llguidance import LLMatcher, regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    whole = "|".join(
        "".join([*(pieces[:1] != ["^"]) * ["(?s:.*)"], *(one for one in pieces if one not in ("^", "$"))])
        + "(?s:.*)" * (pieces[-1:] != ["$"])
        for pieces in branches
    )
    if any({"^", "$"} & {*pieces[1:-1]} for pieces in branches):
        return ""
    expression = regex_to_lark(whole, "dw")
    return "" if LLMatcher.validate_grammar(f"start: /{expression}/") else expression
