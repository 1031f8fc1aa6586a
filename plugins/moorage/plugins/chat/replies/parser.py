"""Runs a reader over a reply, and turns what it finds into events."""

import json
import secrets
from collections.abc import Callable, Sequence

from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, markers
from moorage.plugins.chat.templates.base import Call
from moorage.sdk import Piece, Text, Thinking, ToolArguments, ToolCallStarted, Warned


class _Trimmer:
    """Holds white space back until it is known to lie between words."""

    __slots__ = ("held", "started")

    def __init__(self, *, started: bool) -> None:
        self.started = started
        self.held = ""

    def feed(self, text: str) -> str:
        if not self.started:
            text = text.lstrip()
            self.started = bool(text)
        words = text.rstrip()
        if not words:
            self.held += text
            return ""
        ready, self.held = self.held + words, text[len(words) :]
        return ready


class Output:
    """The events of one reply. The white space that a model puts around thinking and calls is dropped."""

    def __init__(self) -> None:
        self.events: list[Piece | Warned] = []
        self._thinking = _Trimmer(started=False)
        self._text = _Trimmer(started=True)
        self._calls = 0
        self._spoke = False

    def text(self, text: str) -> None:
        if ready := self._text.feed(text):
            self._spoke = True
            self.events.append(Text(ready))

    def thinking(self, text: str) -> None:
        self._trim_start()
        if ready := self._thinking.feed(text):
            self.events.append(Thinking(ready))

    def call(self, call: Call) -> None:
        """A call goes out whole: one that had begun to stream could not be taken back if it broke."""
        try:
            arguments = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
            arguments.encode()
        except (ValueError, RecursionError):
            raise MalformedError("has a value that JSON cannot carry") from None
        self._trim_start()
        self.events += [
            ToolCallStarted(index=self._calls, id=f"call_{secrets.token_hex(12)}", name=call.name),
            ToolArguments(index=self._calls, text=arguments),
        ]
        self._calls += 1

    def malformed(self, text: str, error: MalformedError) -> None:
        message = f"The model wrote a tool call that {error}. It is returned as text."
        self.events.append(Warned("malformed_tool_call", message))
        self.text(text)

    def finish(self) -> None:
        if self._text.held and not self._calls:
            self.events.append(Text(self._text.held))

    def _trim_start(self) -> None:
        if not self._spoke:
            self._text.started, self._text.held = False, ""


def relay(stream: Stream, sink: Callable[[str], None], *ends: str) -> Step[str | None]:
    """Pass text on as it comes, up to one of `ends`, which is returned unread; None at the reply's end."""
    pattern = markers(*ends)
    while True:
        end = stream.scan(pattern)
        sink(stream.take())
        if end or stream.ended:
            return end
        yield


class Parser:
    """A `ReplyParser`. Its reader must go on until the stream has ended."""

    def __init__(self, read: Callable[[Stream, Output], Step[None]]) -> None:
        self.read = read
        self._stream = Stream()
        self._output = Output()
        self._reader = read(self._stream, self._output)

    def feed(self, text: str) -> Sequence[Piece | Warned]:
        self._stream.text += text
        next(self._reader, None)
        events, self._output.events = self._output.events, []
        return events

    def finish(self) -> Sequence[Piece | Warned]:
        self._stream.ended = True
        next(self._reader, None)
        self._output.finish()
        return self.feed("")
