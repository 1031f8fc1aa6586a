"""The syntax of a Modelfile, as people type it. What the instructions mean is in `model_spec`."""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from moorage.sdk import BadRequestError

WORDS = (
    *("FROM", "ADAPTER", "DRAFT", "PARAMETER", "TEMPLATE", "SYSTEM", "MESSAGE", "LICENSE"),
    *("RENDERER", "PARSER", "REQUIRES"),
)
_WITH_KEYS = {"PARAMETER": "a name and a value", "MESSAGE": "a role and a message"}
_PROSE = ("TEMPLATE", "SYSTEM", "MESSAGE", "LICENSE")
_QUOTES = {'"""': '"""', "“““": "”””", "“””": "”””", '"': '"', "“": "”"}
_INVISIBLE = "\ufeff\u200b"
_WORD = re.compile(r"([^\s:=\"]+)(?:[:=]|\s+=(?=\s))?\s*(.*)")
_COMMENT = r"(?:\s+#.*)?\s*"


class ModelfileError(BadRequestError):
    code = "bad_modelfile"

    @classmethod
    def at(cls, line: int, cause: str, remedy: str) -> "ModelfileError":
        return cls(f"line {line}: {cause}", remedy, line=line)


class Instruction(NamedTuple):
    line: int
    word: str
    key: str
    """A parameter's name or a message's role, in lower case."""
    value: str


def parse(text: str) -> list[Instruction]:
    lines = enumerate(text.split("\n"), 1)
    found = []
    for number, line in lines:
        start = line.lstrip().lstrip(_INVISIBLE).lstrip()
        if start and not start.startswith("#"):
            found.append(_instruction(number, start, lines))
    return found


def _instruction(number: int, line: str, lines: Iterator[tuple[int, str]]) -> Instruction:
    word, rest = _split(line)
    if word.upper() not in WORDS:
        near = difflib.get_close_matches(word[:40].upper(), WORDS, n=1, cutoff=0.7)
        remedy = f"Did you mean {near[0]}?" if near else 'Put text of several lines between """ and """.'
        raise ModelfileError.at(number, f"{word!r:.40} is not an instruction.", remedy)
    word, key = word.upper(), ""
    if word in _WITH_KEYS:
        key, rest = _split(rest)
    if not rest.strip():
        raise ModelfileError.at(
            number, f"{word} needs {_WITH_KEYS.get(word, 'a value')}.", "Put it on that line."
        )
    value = _quoted(number, rest, lines)
    return Instruction(number, word, key.lower(), _bare(word, rest) if value is None else value)


def _split(text: str) -> tuple[str, str]:
    """The first word, and what follows it and any `:` or `=`."""
    match = _WORD.fullmatch(text)
    return (match[1], match[2]) if match else (text, "")


def _bare(word: str, text: str) -> str:
    """In prose, a `#` or an apostrophe is the writer's own."""
    if word in _PROSE:
        return text.strip()
    value = re.split(r"\s#", text, maxsplit=1)[0].strip()
    return value[1:-1] if len(value) > 2 and value[0] == value[-1] == "'" else value


def _quoted(number: int, text: str, lines: Iterator[tuple[int, str]]) -> str | None:
    """A quoted value ends at the first line that ends with the closing quote. None if it is not quoted."""
    opening = next((quote for quote in _QUOTES if text.startswith(quote)), None)
    if opening is None:
        return None
    closing, line, parts = _QUOTES[opening], text.removeprefix(opening), list[str]()
    while (last := _before(closing, line)) is None:
        if len(closing) == 1 and closing in line and not parts:
            return None  # prose that begins with a quotation
        parts.append(line)
        following = next(lines, None)
        if following is None or _is_quoted_instruction(following[1], closing):
            raise ModelfileError.at(
                number, f"the {opening} that opens here is never closed.", f"End with {closing}."
            )
        line = following[1]
    return "\n".join([*parts, last])


def _before(closing: str, line: str) -> str | None:
    """The line up to its closing quote, which only a comment may follow."""
    if line.rstrip().endswith(closing):
        return line.rstrip().removesuffix(closing)
    text, found, rest = line.partition(closing)
    return text if found and re.fullmatch(_COMMENT, rest) else None


def _is_quoted_instruction(line: str, closing: str) -> bool:
    """The next quoted instruction would close a forgotten quote, and be swallowed with all before it."""
    return bool(re.match(rf"\s*({'|'.join(WORDS)})\s+((stop|user|assistant|system)\s+)?{closing}", line))
