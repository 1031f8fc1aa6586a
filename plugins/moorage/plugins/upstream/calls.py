"""Sorts a stream's fragments into tool calls. Some programs give every call one index, one id, or none."""

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from moorage.plugins.upstream import wire
from moorage.sdk import Piece, ToolArguments, ToolCallStarted

_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass
class _Call:
    index: int
    name: str
    held: list[Piece] = field(default_factory=list)
    is_complete: bool = False
    """Whether its arguments are a whole JSON object."""
    named_again: bool = False
    """Whether its name came again after that, which opens another call if arguments follow."""
    _depth: int = 0
    _quoted: bool = False
    _escaped: bool = False

    def scan(self, text: str) -> None:
        """Each fragment is read once, so that long arguments do not take quadratic time."""
        for mark in _JSON_MARK.findall("\\" * self._escaped + text):
            self._escaped, self._quoted = mark == "\\", self._quoted != (mark == '"')
            if not self._quoted and mark in "{}":
                self._depth += 1 if mark == "{" else -1
                self.is_complete = not self._depth


class ToolCalls:
    def __init__(self) -> None:
        self.opened: list[_Call] = []
        self._by_id: dict[tuple[str, int | None], _Call] = {}
        self._by_index: dict[int | None, _Call] = {}
        """The latest call with each index. Under None, here and above, the latest with any."""
        self._current = 0

    def feed(self, fragment: wire.Call) -> Iterator[Piece]:
        function = fragment.function or wire.Function()
        name, given = function.name, function.arguments
        text = msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""
        call = self._continued_by(fragment, name)
        if call and call.is_complete:
            call.named_again |= bool(name)
            if not text.strip():
                return
            name = call.name if call.named_again else None
            call = None
        if not call:
            if not name:
                if text:
                    raise ValueError("it has arguments that belong to no tool call")
                return
            yield self._open(fragment, name)
            call = self.opened[-1]
        if text:
            call.scan(text)
            yield ToolArguments(index=call.index, text=text)

    def in_order(self, pieces: Iterable[Piece], *, is_last: bool = False) -> Iterator[Piece]:
        """Hold a call back until the one before it is complete, since no dialect interleaves calls."""
        for piece in pieces:
            if isinstance(piece, ToolCallStarted | ToolArguments):
                self.opened[piece.index].held.append(piece)
            else:
                yield piece
        while self._current < len(self.opened):
            call = self.opened[self._current]
            yield from call.held
            call.held.clear()
            if not (call.is_complete or is_last):
                return
            self._current += 1

    def _continued_by(self, fragment: wire.Call, name: str | None) -> _Call | None:
        """An id decides before an index does. Another name, or a name with a new id, opens a new call."""
        identifier = fragment.id or ""
        call = self._by_id.get((identifier, fragment.index)) or self._by_id.get((identifier, None))
        if not call and not (name and identifier):
            call = self._by_index.get(fragment.index)
        return call if call and (name or call.name) == call.name else None

    def _open(self, fragment: wire.Call, name: str) -> ToolCallStarted:
        self.opened.append(call := _Call(len(self.opened), name))
        self._by_index[fragment.index] = self._by_index[None] = call
        identifier = f"call_{secrets.token_hex(8)}"
        if given := fragment.id:
            identifier = identifier if (given, None) in self._by_id else given
            self._by_id[given, fragment.index] = self._by_id[given, None] = call
        return ToolCallStarted(index=call.index, id=identifier, name=name)
