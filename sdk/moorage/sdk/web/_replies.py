"""Reading a reply's events: as far as its headers, then as a stream or as a whole."""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from moorage.sdk import (
    KIB,
    Event,
    Failed,
    Finished,
    Heartbeat,
    Logprob,
    Piece,
    Placement,
    PromptLogprobs,
    Reply,
    Started,
    Text,
    Thinking,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
    Warned,
)
from moorage.sdk.web._responses import reply_headers

_LARGEST_WRITE = 64 * KIB
_QUIET_SECONDS = 10

Part = Text | Thinking | ToolCall
"""One part of a whole answer: its text, its thinking, or a complete tool call."""


class Answer(Struct, frozen=True):
    """A whole reply: its parts in the order that they came, with neighbours of one kind joined."""

    parts: tuple[Part, ...]
    finished: Finished
    prompt_logprobs: tuple[Logprob, ...] = ()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def thinking(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Thinking))

    @property
    def logprobs(self) -> list[Logprob]:
        return [logprob for part in self.parts if isinstance(part, Text) for logprob in part.logprobs]

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ReplyReader:
    """Reads one reply. A `Failed` event is raised as its error; all others are passed on."""

    def __init__(self, reply: Reply) -> None:
        self.placement: Placement | None = None
        self.warnings: list[Warned] = []
        """Those read so far."""
        self._reply = reply
        self._early: deque[Event] = deque()

    @property
    def headers(self) -> dict[str, str]:
        return reply_headers(self.placement, self.warnings)

    async def open(self, *, heartbeats: bool = False) -> None:
        """Wait until the request is accepted, so that a refusal can still have its own status.

        With `heartbeats`, a long wait ends it too: keeping the connection alive is then worth more than the
        status and the headers.
        """
        while True:
            event = self._note(await anext(self._reply))
            if heartbeats or not isinstance(event, Heartbeat):
                self._early.append(event)
                if not isinstance(event, Warned):
                    return

    async def chunks(self, encode: Callable[[Event], bytes]) -> AsyncGenerator[bytes, None]:
        """Every event, encoded. Those that are here together share a chunk, and so one write.

        While a dialect holds events back, as Ollama's does a long call, it is given heartbeats to send.
        """
        early, reply = self._early, self._reply
        chunk, written_at = b"", time.monotonic()
        while True:
            event = early.popleft() if early else await anext(reply)
            if isinstance(event, Failed) and chunk:
                yield chunk
            chunk += encode(self._note(event))
            if (
                not chunk
                and isinstance(event, ToolArguments)
                and time.monotonic() - written_at > _QUIET_SECONDS
            ):
                chunk = encode(Heartbeat())
            finished = isinstance(event, Finished)
            if chunk and (finished or not (early or reply.ready) or len(chunk) > _LARGEST_WRITE):
                yield chunk
                chunk, written_at = b"", time.monotonic()
            if finished:
                return

    async def collect(self) -> Answer:
        pieces: list[Piece] = []
        prompt_logprobs: tuple[Logprob, ...] = ()
        while True:
            event = self._early.popleft() if self._early else self._note(await anext(self._reply))
            if isinstance(event, Finished):
                return Answer(tuple(_join(pieces)), event, prompt_logprobs)
            if isinstance(event, Piece):
                pieces.append(event)
            elif isinstance(event, PromptLogprobs):
                prompt_logprobs = event.logprobs

    def _note(self, event: Event) -> Event:
        if isinstance(event, Text):
            return event
        if isinstance(event, Failed):
            raise event.error()
        if isinstance(event, Started):
            self.placement = event.placement
        elif isinstance(event, Warned) and event not in self.warnings:
            self.warnings.append(event)
        return event


def json_object(arguments: str) -> dict[str, Any] | None:
    """A tool call's arguments; None if they are no JSON object, as when the token limit cut them short."""
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _join(pieces: list[Piece]) -> Iterator[Part]:
    arguments: dict[int, list[str]] = {}
    for piece in pieces:
        if isinstance(piece, ToolArguments):
            arguments.setdefault(piece.index, []).append(piece.text)
    for _, group in groupby(pieces, type):
        run = list(group)
        if texts := [piece for piece in run if isinstance(piece, Text)]:
            logprobs = tuple(logprob for piece in texts for logprob in piece.logprobs)
            yield Text("".join(piece.text for piece in texts), logprobs)
        if thoughts := [piece.text for piece in run if isinstance(piece, Thinking)]:
            yield Thinking("".join(thoughts))
        for call in (piece for piece in run if isinstance(piece, ToolCallStarted)):
            yield ToolCall(id=call.id, name=call.name, arguments="".join(arguments.get(call.index, ())))
