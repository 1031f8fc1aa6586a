"""The ways in which a call's arguments are written as one bracketed value. Each is read into JSON."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.values import BareKeysValues, JsonValues, PythonValues
from moorage.plugins.chat.replies.stream import MalformedError, Sink, Step, Stream
from moorage.plugins.chat.templates.base import Json

_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_WORD = re.compile(r"(?P<word>[^\s,:]+)(?P<key>\s*:)?")
_PYTHON_WORD = re.compile(r"(?P<word>[\w.$+-]+)(?P<key>\s*=)?")
_CLOSING = {"{": "}", "[": "]"}


class Notation(Protocol):
    @property
    def literals(self) -> tuple[str, ...]:
        """The fixed text in it, any of which may be a control token."""
        ...

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        """Pass the arguments on as JSON, or raise `MalformedError`. `end` is the tag that should follow."""
        ...

    def write(self, arguments: Json) -> str: ...

    def grammar(self, lark: Lark, schema: Json) -> str:
        """An expression for arguments that satisfy `schema`, in a form that `read` takes."""
        ...


def load_object(text: str) -> Json:
    try:
        value = json.loads(text, strict=False, parse_constant=int)  # `int` refuses NaN and Infinity
        dump(value).encode()  # JSON can spell half a surrogate pair, which no client takes
    except (ValueError, RecursionError):
        raise MalformedError("is not valid JSON") from None
    if not isinstance(value, dict):
        raise MalformedError("has arguments that are not an object")
    return value


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """Passes text on as the inside of a JSON string."""
    return lambda text: sink(dump(text)[1:-1])


def copy_bracketed(
    stream: Stream, sink: Sink, quotes: tuple[str, ...] = ('"',), convert: Callable[[str], str] = str
) -> Step[None]:
    """Read from the bracket that comes next through its matching bracket, and pass it on as JSON.

    `convert` is given what lies between brackets and strings. The outermost round brackets are an object's.
    """
    if not (yield from stream.peek(*"{[(")):
        raise stream.fault("has no arguments")
    opened: list[str] = []
    while True:
        between, mark = yield from stream.until(*quotes, *"{}[]()")
        if mark in quotes:
            sink(convert(between))
            yield from copy_string(stream, sink, mark)
        elif mark in "{[(":
            opened.append(mark if mark != "(" else "[" if opened else "{")
            sink(convert(between) + opened[-1])
        else:
            sink(re.sub(r",\s*\Z", "", convert(between)) + _CLOSING[opened.pop()])
            if not opened:
                return


def copy_string(stream: Stream, sink: Sink, quote: str) -> Step[None]:
    """Read the rest of a string, after its opening quote. Where the quote is a tag, there are no escapes."""
    sink('"')
    ends = (quote, "\\") if len(quote) == 1 else (quote,)
    while (yield from stream.copy_until(escaping(sink), *ends)) != quote:
        character = yield from stream.character()
        stream.at += 1
        if character in '"\\/bfnrtu':
            sink("\\" + character)
        else:  # as in Python, a backslash that escapes nothing stands for itself
            escaping(sink)(character if character == "'" else "\\" + character)
    sink('"')


def python_to_json(text: str) -> str:
    """Raise `MalformedError` unless `text` is a list of values, as Python writes them."""
    stream, pieces = Stream(), list[str]()
    stream.text, stream.ended = f"[{text}]", True
    next(copy_bracketed(stream, pieces.append, ('"', "'"), _python_words), None)
    return "".join(pieces)[1:-1] + stream.text[stream.at :]


def _json_word(token: re.Match[str]) -> str:
    return dump(token["word"]) + ":" if token["key"] else _WORDS.get(token["word"], token["word"])


def _python_words(text: str) -> str:
    return _PYTHON_WORD.sub(_json_word, text)


class JsonNotation:
    """`{"city": "Oslo"}`"""

    literals: tuple[str, ...] = ()

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        return copy_bracketed(stream, sink)

    def write(self, arguments: Json) -> str:
        return dump(arguments)

    def grammar(self, lark: Lark, schema: Json) -> str:
        return JsonValues(lark, schema).arguments()


@dataclass(frozen=True)
class BareKeysNotation:
    """`{city:<|"|>Oslo<|"|>}`"""

    quote: str

    @property
    def literals(self) -> tuple[str, ...]:
        return (self.quote,)

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        return copy_bracketed(
            stream, sink, (self.quote, '"', "'"), lambda text: _BARE_WORD.sub(_json_word, text)
        )

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        is_tagged = isinstance(arguments, str) and len(self.quote) > 1
        return self.quote + arguments + self.quote if is_tagged else dump(arguments)

    def grammar(self, lark: Lark, schema: Json) -> str:
        return BareKeysValues(lark, schema, self.quote).arguments()


class PythonNotation:
    """`(city="Oslo")`, or `(**{"city": "Oslo"})`"""

    literals: tuple[str, ...] = ()

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        unpacked = yield from stream.accept("(**")
        yield from copy_bracketed(stream, sink, ('"', "'"), _python_words)
        if unpacked:
            yield from stream.skip(")")

    def write(self, arguments: Json) -> str:
        return "(" + ", ".join(f"{key}={dump(value)}" for key, value in arguments.items()) + ")"

    def grammar(self, lark: Lark, schema: Json) -> str:
        return PythonValues(lark, schema).arguments()
