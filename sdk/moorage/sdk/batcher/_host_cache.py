"""The KV cache's second tier: sequences and checkpoints in host RAM."""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.sdk.batcher._primitives import State

_BYTES_PER_TOKEN = 36
"""The RAM for one token of an entry: a list's pointer, and the integer object."""

_MAX_ENTRIES = 256
"""Every admission compares its prompt with each entry, so their number is bounded as well as their size."""


@dataclass(frozen=True, eq=False, slots=True)
class HostCacheEntry:
    """A whole sequence, or a checkpoint to which any sequence with the same prefix can be rolled back."""

    scope: str
    tokens: list[int]
    state: State
    whole: bool

    @property
    def size(self) -> int:
        return self.state.size + _BYTES_PER_TOKEN * len(self.tokens)


class HostKVCache:
    """Holds at most `capacity` bytes, and evicts the least recently used entry first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.reserved = 0
        """The part of `size` that paused jobs hold, which cannot be evicted."""
        self._entries: dict[HostCacheEntry, None] = {}

    def __iter__(self) -> Iterator[HostCacheEntry]:
        return iter(tuple(self._entries))

    def add(self, entry: HostCacheEntry) -> None:
        """Keep the entry, as the most recently used, unless it alone is too large."""
        self.discard(entry)
        if entry.size > self.capacity - self.reserved:
            return
        self._entries[entry] = None
        self.size += entry.size
        if len(self._entries) > _MAX_ENTRIES:
            self.discard(next(iter(self._entries)))
        self.resize(self.capacity)

    def reserve(self, size: int) -> None:
        """Set `reserved`."""
        self.size, self.reserved = self.size - self.reserved + size, size
        self.resize(self.capacity)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        while self.size > self.capacity and self._entries:
            # An entry whose state is on disk goes last, because it takes almost no RAM.
            self.discard(min(self._entries, key=lambda each: not each.state.size))

    def take_all(self) -> list[HostCacheEntry]:
        """Empty the cache. The least recently used is first."""
        entries, self._entries, self.size = list(self._entries), {}, self.reserved
        return entries

    def discard(self, entry: HostCacheEntry) -> None:
        if entry in self._entries:
            del self._entries[entry]
            self.size -= entry.size
