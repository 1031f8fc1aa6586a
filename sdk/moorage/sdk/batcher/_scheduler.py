"""The scheduler: admits waiting requests to slots, and preempts running ones."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.sdk.batcher._prefix_cache import MIN_CACHED_TOKENS, Match, PrefixCache
from moorage.sdk.batcher._primitives import Traits
from moorage.sdk.batcher._request import Request
from moorage.sdk.batcher._slots import Slot
from moorage.sdk.batcher._tokens import common_prefix

_HEADROOM = 32
"""The free cells that each running job needs before another is admitted, to avoid an early preemption."""

_REPEATABLE_RESERVE = 2048
"""For a greedy or seeded reply, up to this many cells are freed before it begins."""

_TAIL = 8
"""A template's next turn often rewrites the last few tokens of this one's prompt."""

_FIRST_CHECKPOINT = 2048
"""A long prompt gets a checkpoint here and at each doubling, for a later one that departs midway."""


@dataclass(eq=False, slots=True)
class SequenceState:
    """A request that holds a slot."""

    request: Request
    slot: Slot
    decoding: bool = False
    """Whether its prefill is done, so that it is scheduled in every step."""
    chunk_ends: set[int] = field(default_factory=set)
    """Lengths at which a prefill chunk must end. A model that needs checkpoints gets one at each."""

    @property
    def pending(self) -> int:
        """The tokens that it has yet to decode."""
        return len(self.request.tokens) - len(self.slot.tokens)


class Scheduler:
    """Admits requests first come, first served. `waiting` and `running` are both oldest first."""

    def __init__(
        self, cache: PrefixCache, traits: Traits, on_admitted: Callable[[SequenceState], None]
    ) -> None:
        self.waiting: list[Request] = []
        self.running: list[SequenceState] = []
        self.needs_admission = False
        """Whether anything has happened that may let a waiting request in."""
        self.wants_larger_context = False
        """Whether a request waits only for room in a context that may grow."""
        self.attach(cache, traits, on_admitted)

    def attach(
        self, cache: PrefixCache, traits: Traits, on_admitted: Callable[[SequenceState], None]
    ) -> None:
        """Admit to this cache from now on. Nothing may be running."""
        self._cache = cache
        self._traits = traits
        self._max_running = traits.sequences - traits.spare_sequences
        self._on_admitted = on_admitted
        self.needs_admission, self.wants_larger_context = bool(self.waiting), False
        for request in self.waiting:
            request.set_context(traits.context)

    def enqueue(self, request: Request) -> None:
        request.set_context(self._traits.context)  # It may have been prepared before a resize.
        self.waiting.append(request)
        self.needs_admission = True

    def admit(self) -> None:
        """Admit the requests that fit. One that awaits a shared prefix keeps its place and a slot."""
        self.needs_admission = self.wants_larger_context = False
        self.waiting = [request for request in self.waiting if not request.finished]
        for request in self.waiting[: self._max_running - len(self.running)]:
            if saved := request.saved:
                match = Match(len(saved.tokens), saved, shared=len(saved.tokens))
            else:
                match = self._cache.find(request.scope, request.tokens) if request.reuses_prefix else Match()
            request.awaits_prefix = self._should_await_prefix(request, match)
            if request.awaits_prefix:
                continue
            if self.running and not self._fits(request, match):
                self.wants_larger_context = request.may_grow
                if (
                    request.saved and not self.wants_larger_context
                ):  # Its copy no longer shares cells with the others.
                    request.preempted()
                return
            self._start(request, match)

    def free_finished(self) -> list[Request]:
        """Free the slots of the requests that have finished or been cancelled, and return those."""
        finished = [sequence for sequence in self.running if sequence.request.finished]
        for sequence in finished:
            self._release(sequence)
            self.needs_admission = True
        return [sequence.request for sequence in finished]

    def preempt_youngest(self) -> None:
        """Return the newest running request to the queue. Its slot is left idle, and may be evicted."""
        self._requeue(self.running[-1]).preempted()

    def swap_out(self) -> None:
        """Return every running request to the queue with a copy of its sequence, however large."""
        while self.running:
            sequence = self.running[-1]
            sequence.request.saved = self._cache.copy_out(sequence.slot)
            self._requeue(sequence)
            self._cache.clear(sequence.slot)

    def _requeue(self, sequence: SequenceState) -> Request:
        self._release(sequence)
        self.waiting.insert(0, sequence.request)
        return sequence.request

    def _should_await_prefix(self, request: Request, match: Match) -> bool:
        """Whether a running request is about to prefill much more of this prompt than `match` gives."""
        if not (self._cache.enabled and request.reuses_prefix):
            return False
        worthwhile = 1 if request.awaits_prefix else MIN_CACHED_TOKENS
        for sequence in self.running:
            if sequence.decoding or sequence.request.scope != request.scope:
                continue
            shared = min(common_prefix(sequence.request.tokens, request.tokens), len(request.tokens) - 1)
            if shared > len(sequence.slot.tokens) and shared - match.length >= worthwhile:
                if self._traits.memory != "full":
                    sequence.chunk_ends.add(shared)
                return True
        return False

    def _fits(self, request: Request, match: Match) -> bool:
        to_come = len(request.tokens) - match.length + min(request.tokens_left, _HEADROOM)
        to_come += sum(
            sequence.pending + min(sequence.request.tokens_left, _HEADROOM) for sequence in self.running
        )
        return self._cache.cells_with(match) + to_come <= self._traits.context

    def _start(self, request: Request, match: Match) -> None:
        slot = self._cache.acquire(request.scope, match)
        self._cache.evict_costly_idle()
        sequence = SequenceState(request, slot)
        sequence.chunk_ends = {
            length for length in self._chunk_ends(request, match) if length > len(slot.tokens)
        }
        self.waiting.remove(request)
        self.running.append(sequence)
        if request.repeatable and len(self.running) == 1:
            # Attention sums its cells in the KV cache's order. Cells that were freed in mid-reply would be
            # free from the start the next time, and the reply would then be rounded differently.
            self._cache.free_up(sequence.pending + min(request.tokens_left, _REPEATABLE_RESERVE))
        request.admitted(slot)
        self._on_admitted(sequence)

    def _chunk_ends(self, request: Request, match: Match) -> list[int]:
        length = request.prompt_length
        if self._cache.takes_checkpoints:
            chunk_ends = [_FIRST_CHECKPOINT << doublings for doublings in range(length.bit_length())]
            if match.shared - match.length >= MIN_CACHED_TOKENS:
                chunk_ends.append(match.shared)  # Two prompts diverge here, so a third probably will.
            return [
                end for end in (*chunk_ends, length - _TAIL) if MIN_CACHED_TOKENS <= end <= length - _TAIL
            ]
        # If this prompt is repeated, only its last token is decoded. Decoding that token alone now as well
        # gives the same rounding both times, and so the same reply.
        return [len(request.tokens) - 1] if request.repeatable and self._cache.enabled else []

    def _release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence.slot)
        self._cache.evict_costly_idle()
