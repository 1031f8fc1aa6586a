"""Who runs and who waits."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.sdk.batcher._prefix_cache import WORTH_KEEPING, Match, PrefixCache
from moorage.sdk.batcher._primitives import Traits
from moorage.sdk.batcher._request import Request
from moorage.sdk.batcher._slots import Slot
from moorage.sdk.batcher._tokens import common_prefix

_HEADROOM = 32
"""Free cells for each running job before another may join, so that it is not suspended at once."""

_REPEATABLE_ROOM = 2048
"""Of a reply that must repeat, this much is given room before it begins."""

_TAIL = 8
"""A template's next turn often rewrites the last few tokens of this one's prompt."""

_FIRST_LANDMARK = 2048
"""A long prompt gets a checkpoint here and at each doubling, for a later one that departs midway."""


@dataclass(eq=False, slots=True)
class SequenceState:
    """A request that holds a slot."""

    request: Request
    slot: Slot
    flowing: bool = False
    """Whether it has read its prompt, and so takes a turn in every step."""
    pauses: set[int] = field(default_factory=set)
    """Lengths at which a chunk of its prompt must end; a model that needs checkpoints gets one there."""

    @property
    def pending(self) -> int:
        """The tokens that it has yet to decode."""
        return len(self.request.tokens) - len(self.slot.tokens)


Seat = SequenceState  # its name in 0.1


class Admission:
    """First come, first seated. Both lists are oldest first."""

    def __init__(
        self, cache: PrefixCache, traits: Traits, on_seated: Callable[[SequenceState], None]
    ) -> None:
        self.waiting: list[Request] = []
        self.seats: list[SequenceState] = []
        self.stale = False
        """Whether anything has happened that may let a waiting request in."""
        self.crowded = False
        """Whether a request waits only for room in a context that may grow."""
        self.attach(cache, traits, on_seated)

    def attach(self, cache: PrefixCache, traits: Traits, on_seated: Callable[[SequenceState], None]) -> None:
        """Admit to this pool from now on. Nothing may be running."""
        self._cache = cache
        self._traits = traits
        self._most_seats = traits.sequences - traits.spare_sequences
        self._on_seated = on_seated
        self.stale, self.crowded = bool(self.waiting), False
        for request in self.waiting:
            request.bound(traits.context)

    def enqueue(self, request: Request) -> None:
        request.bound(self._traits.context)  # It may have been prepared before a resize.
        self.waiting.append(request)
        self.stale = True

    def admit(self) -> None:
        """Admit whoever can be. A follower keeps its place, and a slot, while its leader reads for both."""
        self.stale = self.crowded = False
        self.waiting = [request for request in self.waiting if not request.over]
        for request in self.waiting[: self._most_seats - len(self.seats)]:
            if saved := request.saved:
                match = Match(len(saved.tokens), saved, shared=len(saved.tokens))
            else:
                match = self._cache.find(request.scope, request.tokens) if request.reuses_prefix else Match()
            request.following = self._follows(request, match)
            if request.following:
                continue
            if self.seats and not self._has_room(request, match):
                self.crowded = request.may_grow
                if request.saved and not self.crowded:  # Its copy no longer shares cells with the others.
                    request.preempted()
                return
            self._seat(request, match)

    def reap(self) -> None:
        """Free the slots of requests that are over."""
        for seat in [seat for seat in self.seats if seat.request.over]:
            self._unseat(seat)
            self.stale = True

    def preempt_youngest(self) -> None:
        """Send a request back to wait. Its slot is left idle, to be evicted like any other."""
        self._send_back(self.seats[-1]).preempted()

    suspend_youngest = preempt_youngest  # its name in 0.1

    def swap_out(self) -> None:
        """Send every running request back to wait, each with a copy of its sequence, whatever that takes."""
        while self.seats:
            seat = self.seats[-1]
            seat.request.saved = self._cache.copy_out(seat.slot)
            self._send_back(seat)
            self._cache.clear(seat.slot)

    def _send_back(self, seat: SequenceState) -> Request:
        self._unseat(seat)
        self.waiting.insert(0, seat.request)
        return seat.request

    def _follows(self, request: Request, match: Match) -> bool:
        """Whether a seated request is about to compute much more of this prompt than `match` gives."""
        if not (self._cache.enabled and request.reuses_prefix):
            return False
        worthwhile = 1 if request.following else WORTH_KEEPING
        for seat in self.seats:
            if seat.flowing or seat.request.scope != request.scope:
                continue
            shared = min(common_prefix(seat.request.tokens, request.tokens), len(request.tokens) - 1)
            if shared > len(seat.slot.tokens) and shared - match.length >= worthwhile:
                if self._traits.memory != "full":
                    seat.pauses.add(shared)
                return True
        return False

    def _has_room(self, request: Request, match: Match) -> bool:
        to_come = len(request.tokens) - match.length + min(request.room, _HEADROOM)
        to_come += sum(seat.pending + min(seat.request.room, _HEADROOM) for seat in self.seats)
        return self._cache.cells_with(match) + to_come <= self._traits.context

    def _seat(self, request: Request, match: Match) -> None:
        slot = self._cache.acquire(request.scope, match)
        self._cache.clear_the_way()
        seat = SequenceState(request, slot)
        seat.pauses = {length for length in self._pauses(request, match) if length > len(slot.tokens)}
        self.waiting.remove(request)
        self.seats.append(seat)
        if request.repeatable and len(self.seats) == 1:
            # Attention adds up its cells in the pool's order. Cells that were freed in mid-reply would be
            # free from the start the next time, and the reply would be rounded differently.
            self._cache.free_up(seat.pending + min(request.room, _REPEATABLE_ROOM))
        request.seated(slot)
        self._on_seated(seat)

    def _pauses(self, request: Request, match: Match) -> list[int]:
        length = request.prompt_length
        if self._cache.takes_checkpoints:
            pauses = [_FIRST_LANDMARK << doublings for doublings in range(length.bit_length())]
            if match.shared - match.length >= WORTH_KEEPING:
                pauses.append(match.shared)  # Two prompts have parted here, so a third probably will.
            return [pause for pause in (*pauses, length - _TAIL) if WORTH_KEEPING <= pause <= length - _TAIL]
        # Asked again, this prompt would have only its last token decoded. Doing that now as well gives the
        # same rounding both times, and so the same reply.
        return [len(request.tokens) - 1] if request.repeatable and self._cache.enabled else []

    def _unseat(self, seat: SequenceState) -> None:
        self.seats.remove(seat)
        self._cache.release(seat.slot)
        self._cache.clear_the_way()
