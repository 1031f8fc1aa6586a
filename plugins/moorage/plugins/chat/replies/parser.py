"""Runs a reader over a reply, and turns what it finds into events."""

import secrets
from collections.abc import Callable, Sequence

from moorage.plugins.chat.replies.notations import dump, load_object
from moorage.plugins.chat.replies.stream import CutShortError, MalformedError, Sink, Step, Stream, markers
from moorage.sdk import Piece, Text, Thinking, ToolArguments, ToolCallStarted, Warned

_CUT_SHORT = Warned("tool_call_incomplete", "The reply ended inside a tool call.")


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
    """The events of one reply. The white space that a model puts around thinking and calls is dropped.

    Arguments stream only under a grammar. With none a call may yet prove broken, and must then be text.
    """

    def __init__(self, *, streams_calls: bool) -> None:
        self.events: list[Piece | Warned] = []
        self._thinking = _Trimmer(started=False)
        self._text = _Trimmer(started=True)
        self._calls = 0
        self._has_text = False
        self._streams_calls = streams_calls
        self._name = ""
        self._arguments: list[str] = []

    def text(self, text: str) -> None:
        if ready := self._text.feed(text):
            self._has_text = True
            self.events.append(Text(ready))

    def thinking(self, text: str) -> None:
        self._trim_start()
        if ready := self._thinking.feed(text):
            self.events.append(Thinking(ready))

    def begin_call(self, name: str) -> None:
        self._name, self._arguments = name, []

    def arguments(self, text: str) -> None:
        """A piece of the call's arguments, as JSON."""
        if text and self._streams_calls:
            self._send(text, first=not self._arguments)
        if text:
            self._arguments.append(text)

    def end_call(self) -> None:
        """Raise `MalformedError` unless its arguments are a JSON object."""
        arguments = load_object("".join(self._arguments))
        if not self._streams_calls:
            self._send(dump(arguments), first=True)
        self._arguments = []

    def warn(self, code: str, message: str) -> None:
        self.events.append(Warned(code, message))

    def whole_call(self, name: str, arguments: str) -> None:
        self._name = name
        self._send(arguments, first=True)

    def broken_call(self, text: str, error: MalformedError) -> None:
        """`text` is what the model wrote of it."""
        sent, self._arguments = self._streams_calls and self._arguments, []
        if self._streams_calls and isinstance(error, CutShortError):
            self.events.append(_CUT_SHORT)
            return
        outcome = "" if sent else " It is returned as text."
        self.events.append(
            Warned("malformed_tool_call", f"The model wrote a tool call that {error}.{outcome}")
        )
        self.text("" if sent else text)

    def finish(self) -> None:
        if self._text.held and not self._calls:
            self.events.append(Text(self._text.held))

    def _send(self, arguments: str, *, first: bool) -> None:
        if first:
            self._trim_start()
            call_id = f"call_{secrets.token_hex(12)}"
            self.events.append(ToolCallStarted(index=self._calls, id=call_id, name=self._name))
            self._calls += 1
        elif self.events and isinstance(last := self.events[-1], ToolArguments):
            arguments = last.text + arguments
            self.events.pop()
        self.events.append(ToolArguments(index=self._calls - 1, text=arguments))

    def _trim_start(self) -> None:
        if not self._has_text:
            self._text.started, self._text.held = False, ""


def relay(stream: Stream, sink: Sink, *ends: str) -> Step[str | None]:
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

    def __init__(self, read: Callable[[Stream, Output], Step[None]], *, streams_calls: bool = False) -> None:
        self.read = read
        self.streams_calls = streams_calls
        self._stream = Stream()
        self._output = Output(streams_calls=streams_calls)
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

    def cut_short(self) -> Sequence[Piece | Warned]:
        self._stream.is_cut = True
        return self.finish()
