"""Remembers the tokens of runs of text, since each turn of a conversation sends all the earlier ones."""

from array import array
from collections.abc import Callable, Sequence
from sys import getsizeof

from moorage.sdk import MIB

_GENERATION_BYTES = 4 * MIB
_ENTRY_BYTES = 200

_Key = tuple[str, str, bool]


class RunCache:
    """Holds two generations. When the newer is full, whatever was not used during it is dropped.

    It needs no lock: a race between threads can only lose an entry, or the count of one.
    """

    def __init__(self, encode: Callable[[str, bool], list[int]]) -> None:
        self._encode = encode
        self._newer: dict[_Key, Sequence[int]] = {}
        self._older: dict[_Key, Sequence[int]] = {}
        self._size = 0

    def encode(self, scope: str, text: str, opens_input: bool) -> Sequence[int]:
        """Scopes share nothing, so a request's timing tells nothing of what another scope has sent."""
        key = scope, text, opens_input
        if (tokens := self._newer.get(key)) is not None:
            return tokens
        tokens = self._older.get(key) or array("i", self._encode(text, opens_input))
        size = _ENTRY_BYTES + getsizeof(scope) + getsizeof(text) + 4 * len(tokens)
        if size <= _GENERATION_BYTES:
            if self._size + size > _GENERATION_BYTES:
                self._older, self._newer, self._size = self._newer, {}, 0
            self._newer[key] = tokens
            self._size += size
        return tokens
