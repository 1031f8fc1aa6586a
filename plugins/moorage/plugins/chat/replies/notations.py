"""The ways in which a call's arguments are written as one bracketed value."""

import json
import re
from typing import Any, Protocol

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Json

_GEMMA_QUOTE = '<|"|>'
_WORDS = {"True": "true", "False": "false", "None": "null"}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_GEMMA_TOKEN = re.compile(
    rf'<\|"\|>(?P<raw>.*?)<\|"\|>|(?P<quoted>{_QUOTED})|(?P<word>[^\s{{}}\[\],:"<]+)(?P<key>\s*:)?', re.S
)
_PYTHON_TOKEN = re.compile(rf"(?P<quoted>{_QUOTED})|(?P<word>[\w.$+-]+)(?P<key>\s*=)?", re.S)


class Notation(Protocol):
    @property
    def literals(self) -> tuple[str, ...]:
        """The fixed text in it, any of which may be a control token."""
        ...

    def read(self, stream: Stream, schema: Json, end: str) -> Step[Json]:
        """Read the arguments, or raise `MalformedError`. `end` is the tag that should follow them."""
        ...

    def write(self, arguments: Json) -> str: ...

    def grammar(self, lark: Lark, schema: Json) -> str:
        """An expression for arguments that satisfy `schema`, in a form that `read` takes."""
        ...


def load_object(text: str) -> Json:
    """Models put bare line breaks in strings, so those are let through."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise MalformedError("is not valid JSON") from None
    if not isinstance(value, dict):
        raise MalformedError("has arguments that are not an object")
    return value


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def python_to_json(text: str) -> str:
    return _PYTHON_TOKEN.sub(_json_token, text)


def _json_token(token: re.Match[str]) -> str:
    if token.lastgroup == "raw":
        return dump(token["raw"])
    if token.lastgroup == "quoted":
        return '"' + re.sub(r'\\.|"', _json_escape, token["quoted"][1:-1], flags=re.S) + '"'
    return dump(token["word"]) + ":" if token["key"] else _WORDS.get(token["word"], token["word"])


def _json_escape(match: re.Match[str]) -> str:
    """As in Python, a backslash that escapes nothing stands for itself."""
    character = match[0][-1]
    if character in "'\"":
        return dump(character)[1:-1]
    return match[0] if character in "\\/bfnrtu" else "\\" + match[0]


class JsonNotation:
    """`{"city": "Oslo"}`"""

    literals: tuple[str, ...] = ()

    def read(self, stream: Stream, schema: Json, end: str) -> Step[Json]:
        return load_object((yield from stream.bracketed()))

    def write(self, arguments: Json) -> str:
        return dump(arguments)

    def grammar(self, lark: Lark, schema: Json) -> str:
        return lark.json(schema, spaced=True)


class GemmaNotation(JsonNotation):
    """`{city:<|"|>Oslo<|"|>}`. A schema is enforced on JSON, which stands in the same place."""

    literals = (_GEMMA_QUOTE,)

    def read(self, stream: Stream, schema: Json, end: str) -> Step[Json]:
        text = yield from stream.bracketed((_GEMMA_QUOTE, '"'))
        return load_object(_GEMMA_TOKEN.sub(_json_token, text))

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return _GEMMA_QUOTE + arguments + _GEMMA_QUOTE if isinstance(arguments, str) else dump(arguments)


class PythonNotation:
    """`(city="Oslo")`. A schema is enforced on `(**{"city": "Oslo"})`, which means the same."""

    literals: tuple[str, ...] = ()

    def read(self, stream: Stream, schema: Json, end: str) -> Step[Json]:
        inside = (yield from stream.bracketed(('"', "'")))[1:-1].strip().removesuffix(",")
        return load_object(inside[2:] if inside.startswith("**") else "{" + python_to_json(inside) + "}")

    def write(self, arguments: Json) -> str:
        return "(" + ", ".join(f"{key}={dump(value)}" for key, value in arguments.items()) + ")"

    def grammar(self, lark: Lark, schema: Json) -> str:
        return f'"(**" {lark.json(schema, spaced=True)} ")"'
