"""The scheduler: admits waiting requests to slots, and preempts running ones."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, cycle
from operator import attrgetter

from moorage.sdk.batcher._prefix_cache import MIN_CACHED_TOKENS, Match, PrefixCache
from moorage.sdk.batcher._primitives import Traits
from moorage.sdk.batcher._prompt_logprobs import PromptScoreCache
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

_PATIENCE = 10.0
"""The seconds for which urgent jobs may hold up all others. One of those then runs to its end."""

_NOT_KEPT = (
    "This reply paused for a more urgent one, and is computed again, as no RAM was free to keep it. "
    "Raise `prefix_cache_ram` to avoid it."
)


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
    """Runs the most urgent requests, first come, first served. `waiting` and `running` are oldest first.

    A less urgent one pauses in its slot. If that or its cells are needed, it waits in host RAM.
    """

    def __init__(
        self, cache: PrefixCache, traits: Traits, on_admitted: Callable[[SequenceState], None]
    ) -> None:
        self.waiting: list[Request] = []
        self.running: list[SequenceState] = []
        self.needs_admission = False
        """Whether anything has happened that may let a waiting request in."""
        self.wants_larger_context = False
        """Whether a request waits only for room in a context that may grow."""
        self._numbers = count()
        self._scores = PromptScoreCache()
        self._promoted: Request | None = None
        """The one that has been passed over for too long, and pauses for nobody."""
        self._passed_over_since: float | None = None
        self._promotion_orders = cycle((attrgetter("priority", "number"), attrgetter("number")))
        """The most urgent and the oldest take turns, or a chat would wait behind all of a batch's lines."""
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
        request.number = next(self._numbers)
        self.waiting.append(request)
        self.needs_admission = True

    def admit(self) -> None:
        """Admit the requests that fit. One that awaits a shared prefix keeps its place and a slot."""
        self.needs_admission = self.wants_larger_context = False
        self.waiting = [request for request in self.waiting if not request.finished]
        awaiting = 0
        for request in sorted(self.waiting, key=lambda each: (each is not self._promoted, each.priority)):
            peers = self._peers(request) + awaiting
            if peers >= (self._traits.background_slots if request.background else self._max_running):
                break
            match = self._match(request)
            request.awaits_prefix = self._should_await_prefix(request, match)
            if request.awaits_prefix:
                awaiting += 1
            elif not self._try_to_start(request, match, awaiting, may_grow=peers < self._max_running):
                break
        self._reserve_host_ram()

    def unpaused(self) -> list[SequenceState]:
        """The running requests that take part in the next step."""
        urgency, promoted = self._urgency(), self._promoted
        return [s for s in self.running if s.request.priority <= urgency or s.request is promoted]

    def age(self, now: float) -> None:
        """Promote a request that more urgent ones hold up, once that has lasted too long."""
        urgency, requests = self._urgency(), (*(s.request for s in self.running), *self.waiting)
        passed_over = [request for request in requests if request.priority > urgency]
        if self._promoted and self._promoted.finished:
            self._promoted = None
        if self._promoted or not passed_over:
            self._passed_over_since = None
        elif self._passed_over_since is None:
            self._passed_over_since = now
        elif now - self._passed_over_since >= _PATIENCE:
            self._promoted, self.needs_admission = min(passed_over, key=next(self._promotion_orders)), True

    def swap_out_paused(self, urgency: float | None = None) -> bool:
        """Free the slot and the cells of the least urgent request. Return False if none would be paused."""
        urgency = self._urgency() if urgency is None else urgency
        paused = [s for s in self.running if s.request.priority > urgency and s.request is not self._promoted]
        if not paused:
            return False
        sequence = max(reversed(paused), key=lambda each: each.request.priority)
        request, host_cache = sequence.request, self._cache.host_cache
        if self._swap_out(sequence, host_cache.capacity - host_cache.reserved) and not request.saved:
            request.preempted(_NOT_KEPT)
        request.reserved = request.saved.size if request.saved else 0
        self._reserve_host_ram()
        return True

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
            self._swap_out(self.running[-1], sys.maxsize)

    def _swap_out(self, sequence: SequenceState, limit: int) -> int:
        """Return how many tokens its slot held."""
        tokens = len(sequence.slot.tokens)
        sequence.request.saved = self._cache.copy_out(sequence.slot, limit)
        self._cache.clear(sequence.slot)
        self._requeue(sequence)
        return tokens

    def _reserve_host_ram(self) -> None:
        self._cache.host_cache.reserve(sum(request.reserved for request in self.waiting))

    def _urgency(self) -> float:
        """The priority of the requests that run now."""
        promoted = self._promoted
        return min((s.request.priority for s in self.running if s.request is not promoted), default=math.inf)

    def _peers(self, request: Request) -> float:
        """How many run at its priority. There is no end to them while more urgent ones run."""
        urgency = self._urgency()
        if request is self._promoted or request.priority < urgency:
            return 0
        if request.priority > urgency:
            return math.inf
        return sum(sequence.request is not self._promoted for sequence in self.unpaused())

    def _match(self, request: Request) -> Match:
        if saved := request.saved:
            return Match(len(saved.tokens), saved, shared=len(saved.tokens))
        if not (self._cache.enabled and request.reuses_prefix):
            return Match()
        if request.scores:
            self._scores.fill(request.scores)
        return self._cache.find(request.scope, request.tokens[: request.needs_logits_from + 1])

    def _try_to_start(self, request: Request, match: Match, awaiting: int, *, may_grow: bool) -> bool:
        def has_slot() -> bool:
            return len(self.running) + awaiting < self._traits.sequences

        while self.running and not (has_slot() and self._fits(request, match)):
            if self.swap_out_paused(request.priority):
                match = self._match(request)
                continue
            if has_slot():
                self.wants_larger_context = may_grow and request.may_grow
                if request.saved and not request.may_grow:  # Its copy shares no cells with the others.
                    request.preempted()
            return False
        self._start(request, match)
        return True

    def _requeue(self, sequence: SequenceState) -> Request:
        self._release(sequence)
        self.waiting.insert(0, sequence.request)
        return sequence.request

    def _should_await_prefix(self, request: Request, match: Match) -> bool:
        """Whether a running request is about to prefill much more of this prompt than `match` gives."""
        if not (self._cache.enabled and request.reuses_prefix):
            return False
        scores = request.scores
        worthwhile = 1 if request.awaits_prefix or scores else MIN_CACHED_TOKENS
        for sequence in self.unpaused():
            other = sequence.request
            if sequence.decoding or other.scope != request.scope or other.priority > request.priority:
                continue
            if scores and not (other.scores and other.reuses_prefix and other.scores.can_serve(scores)):
                continue
            if scores:  # The first token that differs is scored by the last that is shared.
                shared = common_prefix(other.tokens, scores.tokens) - 1
            else:
                shared = min(common_prefix(other.tokens, request.tokens), len(request.tokens) - 1)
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
        if request.needs_same_batches and len(self.running) == 1:
            # Attention sums its cells in the KV cache's order. Cells that were freed in mid-reply would be
            # free from the start the next time, and the reply would then be rounded differently.
            self._cache.free_up(sequence.pending + min(request.tokens_left, _REPEATABLE_RESERVE))
        if request.scores and request.reuses_prefix and self._cache.enabled:
            self._scores.add(request.scores)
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
        return [len(request.tokens) - 1] if request.needs_same_batches and self._cache.enabled else []

    def _release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence.slot)
        self._cache.evict_costly_idle()
