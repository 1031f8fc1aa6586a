"""The prefix cache: finds and reuses tokens that are already in the KV cache or in the host cache."""

import sys
from dataclasses import dataclass
from itertools import count

from moorage.sdk.batcher._host_cache import HostCacheEntry, HostKVCache
from moorage.sdk.batcher._primitives import Decoder, State
from moorage.sdk.batcher._slots import Slot, cells_in_use
from moorage.sdk.batcher._tokens import common_prefix

MIN_CACHED_TOKENS = 32
"""Fewer tokens than this are cheaper to compute again than to copy, or to wait for."""

_COPIES_PER_DECODE = 50
"""A token's state is copied at least this many times faster than it is computed."""

_READY_SHARE = 0.25
"""The share of the KV cache that a new prompt should get without waiting for a copy to the host."""


@dataclass(frozen=True, slots=True)
class Match:
    """The best cached prefix for a prompt."""

    length: int = 0
    source: Slot | HostCacheEntry | None = None
    checkpoint: HostCacheEntry | None = None
    """Set where the source cannot be cut back to `length` by itself."""
    shared: int = 0
    """How many tokens the source has in common with the prompt, usable or not."""

    @property
    def state(self) -> State | None:
        return self.checkpoint.state if self.checkpoint else None

    @property
    def rank(self) -> tuple[float, bool, int]:
        """Orders matches by the tokens saved less the cost of copying, and then prefers an idle slot."""
        source = self.source
        if isinstance(source, HostCacheEntry):
            return self.length - len(source.tokens) / _COPIES_PER_DECODE, False, self.shared
        return self.length, source is not None and not source.busy, self.shared


class PrefixCache:
    """Hands out slots that already hold as much of a prompt as any sequence of its scope does."""

    def __init__(self, decoder: Decoder, host_cache: HostKVCache, *, enabled: bool) -> None:
        self.enabled = enabled
        self.slots = [Slot(seq_id) for seq_id in range(decoder.traits.sequences)]
        self.host_cache = host_cache
        self._decoder = decoder
        self._releases = count(1)

    @property
    def takes_checkpoints(self) -> bool:
        return self.host_cache.capacity > 0 and self._decoder.traits.memory != "full"

    def find(self, scope: str, tokens: list[int]) -> Match:
        """The match leaves at least the last token to decode, since its logits are needed."""
        if not self.enabled:
            return Match()
        context = self._decoder.traits.context  # An entry may be from a load that had a larger one.
        saved = [entry for entry in self.host_cache if entry.scope == scope and len(entry.tokens) <= context]
        checkpoints = [e for e in saved if not e.whole and common_prefix(e.tokens, tokens) == len(e.tokens)]
        sources: list[Slot | HostCacheEntry] = [
            slot for slot in self.slots if slot.tokens and slot.scope == scope
        ]
        sources += [entry for entry in saved if entry.whole]
        matches = (self._match(source, tokens, checkpoints) for source in sources)
        return max((Match(), *matches), key=lambda match: match.rank)

    def free_cells(self) -> int:
        return self._decoder.traits.context - cells_in_use((slot, len(slot.tokens)) for slot in self.slots)

    def cells_with(self, match: Match) -> int:
        """The cells that busy slots would hold, once a slot had been filled from `match`."""
        prefixes = [(slot, len(slot.tokens)) for slot in self.slots if slot.busy]
        if isinstance(match.source, Slot):
            return cells_in_use([*prefixes, (match.source, match.length)])
        return cells_in_use(prefixes) + match.length

    def acquire(self, scope: str, match: Match) -> Slot:
        """Take an idle slot, filled from `match`. It is empty if the decoder could not do that."""
        source = match.source
        slot = min((slot for slot in self.slots if not slot.busy), key=lambda slot: slot.eviction_order)
        if isinstance(source, Slot) and not source.busy and self._continues(source, match.shared):
            slot = source
        else:
            self._copy_to_host(slot, keeping=match.length if slot is source else 0)
        slot.busy = True
        if not (filled := self._fill(slot, match)):
            self.clear(slot)
        if match.checkpoint:  # A checkpoint that failed is dropped, so that it is made again.
            (self.host_cache.add if filled else self.host_cache.discard)(match.checkpoint)
        slot.scope = scope
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy = slot.copied_ahead = False
        slot.released = next(self._releases)
        if not self.enabled:
            self.clear(slot)

    def evict(self) -> bool:
        """Move the least recently used idle slot to the host cache. Return False if there is none."""
        idle = self._evictable()
        if not idle:
            return False
        self._copy_to_host(idle[0])
        self.clear(idle[0])
        return True

    def free_up(self, cells: int) -> None:
        """Evict until this many cells are free, or no idle slot is left."""
        while self.free_cells() < cells and self.evict():
            pass

    def copy_ahead(self) -> bool:
        """Copy to the host cache one slot that a new prompt would evict. Return False if none needs it.

        The slot stays in the KV cache. The most recently used one is skipped: it is the likeliest to be
        continued, which would make its copy useless.
        """
        lacking = int(self._decoder.traits.context * _READY_SHARE) - self.free_cells()
        lacks_slot = all(slot.tokens for slot in self.slots)
        for slot in self._evictable()[:-1]:
            if lacking <= 0 and not lacks_slot:
                break
            if not slot.copied_ahead:
                slot.copied_ahead = True
                self._copy_to_host(slot)
                return True
            lacking, lacks_slot = lacking - len(slot.tokens), False
        return False

    def copy_out(self, slot: Slot, limit: int = sys.maxsize) -> HostCacheEntry | None:
        """Copy a slot for the caller to keep, unless that takes more than `limit` bytes."""
        state = self._decoder.save(slot.seq_id, limit) if slot.tokens else None
        return None if state is None else HostCacheEntry(slot.scope, slot.tokens.copy(), state, whole=True)

    def clear(self, slot: Slot) -> None:
        self._decoder.clear(slot.seq_id)
        slot.replace([])
        slot.released = 0

    def checkpoint(self, slot: Slot) -> None:
        """Save a checkpoint, so that a sequence can later be rolled back to the slot's present length."""
        if any(not e.whole and e.scope == slot.scope and e.tokens == slot.tokens for e in self.host_cache):
            return
        if state := self._decoder.checkpoint(slot.seq_id, self.host_cache.capacity):
            self.host_cache.add(HostCacheEntry(slot.scope, slot.tokens.copy(), state, whole=False))

    def evict_costly_idle(self) -> None:
        """Move idle prefixes to the host cache, where the decoder is slower for their presence."""
        if self._decoder.traits.pays_for_idle and any(slot.busy for slot in self.slots):
            while self.evict():
                pass

    def _evictable(self) -> list[Slot]:
        """The idle slots that hold anything, least recently used first."""
        idle = (slot for slot in self.slots if slot.tokens and not slot.busy)
        return sorted(idle, key=lambda slot: slot.eviction_order)

    def _match(
        self, source: Slot | HostCacheEntry, tokens: list[int], checkpoints: list[HostCacheEntry]
    ) -> Match:
        shared = common_prefix(source.tokens, tokens)
        length = min(shared, len(tokens) - 1)
        min_length = (
            self._decoder.min_length(source.seq_id) if isinstance(source, Slot) else source.state.min_length
        )
        if length and length >= min_length:
            return Match(length, source, shared=shared)
        if usable := [checkpoint for checkpoint in checkpoints if len(checkpoint.tokens) <= length]:
            latest = max(usable, key=lambda checkpoint: len(checkpoint.tokens))
            return Match(len(latest.tokens), source, latest, shared)
        return Match(shared=shared)

    @staticmethod
    def _continues(slot: Slot, shared: int) -> bool:
        """Whether the prompt continues or repeats the slot's conversation, so that its tail can go."""
        return shared >= slot.prompt_length or len(slot.tokens) - shared < min(shared, MIN_CACHED_TOKENS)

    def _fill(self, slot: Slot, match: Match) -> bool:
        source = match.source
        if source is slot:
            slot.inherit(slot, match.length)
            return self._decoder.rewind(slot.seq_id, match.length, match.state)
        self.clear(slot)
        if isinstance(source, Slot):
            slot.inherit(source, match.length)
            return self._decoder.fork(source.seq_id, slot.seq_id, match.length, match.state)
        return source is None or self._restore(slot, source, match)

    def _restore(self, slot: Slot, saved: HostCacheEntry, match: Match) -> bool:
        while not self._decoder.restore(slot.seq_id, saved.state):
            self.clear(slot)
            if not self.evict():
                if self.free_cells() >= len(saved.tokens):  # There was room, so the entry is damaged.
                    self.host_cache.discard(saved)
                return False
        if len(saved.tokens) - match.length < MIN_CACHED_TOKENS:
            self.host_cache.discard(saved)
        else:
            self.host_cache.add(saved)
        slot.replace(saved.tokens[: match.length])
        return self._decoder.rewind(slot.seq_id, match.length, match.state)

    def _copy_to_host(self, slot: Slot, keeping: int = 0) -> None:
        """Copy to the host cache a slot that is about to lose all but its first `keeping` tokens."""
        if len(slot.tokens) - keeping < MIN_CACHED_TOKENS or slot.background or not self.host_cache.capacity:
            return
        own = [entry for entry in self.host_cache if entry.whole and entry.scope == slot.scope]
        if copy := next((entry for entry in own if entry.tokens == slot.tokens), None):
            self.host_cache.add(copy)
            return
        state = self._decoder.save(slot.seq_id, self.host_cache.capacity)
        if state is None:
            return
        for entry in own:
            shared = common_prefix(entry.tokens, slot.tokens)
            if shared == len(entry.tokens) and shared >= state.min_length:
                self.host_cache.discard(entry)
        self.host_cache.add(HostCacheEntry(slot.scope, slot.tokens.copy(), state, whole=True))
