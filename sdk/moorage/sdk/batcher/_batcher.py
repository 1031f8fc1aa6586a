"""The decode loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moorage.sdk import Floats, Generation, Job, Media, ModelSettings, MoorageError, OutOfMemoryError
from moorage.sdk.batcher._batch import Composer, Turn
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._host_cache import HostKVCache
from moorage.sdk.batcher._prefix_cache import PrefixCache
from moorage.sdk.batcher._primitives import Decoder, Sampler
from moorage.sdk.batcher._request import Clock, Request
from moorage.sdk.batcher._scheduler import Admission, SequenceState
from moorage.sdk.batcher._speculation import Speculator

_GROWTH = 256
"""The least room beyond the present need that is worth a resize."""


@dataclass(frozen=True, slots=True)
class _Generation:
    request: Request
    admission: Admission
    processes_logits = True

    def start(self) -> None:
        self.admission.enqueue(self.request)

    def cancel(self) -> None:
        """Only marks the request, so it is safe from inside `emit`; the next step frees its slot."""
        self.request.over = True
        self.admission.stale = True


class Batcher:
    """A `Generator` that advances all of its jobs in each decode.

    `make_sampler` runs in `prepare`, off the decode thread. Of `settings` it reads `prefix_cache`,
    `prefix_cache_ram`, `speculation` and `fast_forward`. `shelf` is what another batcher's `vacate` gave.
    """

    def __init__(
        self,
        decoder: Decoder,
        make_sampler: Callable[[Job], Sampler],
        settings: ModelSettings,
        *,
        draft: Decoder | Drafter | None = None,
        shelf: HostKVCache | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.decoder = decoder
        shelf = shelf or HostKVCache(int(settings.prefix_cache_ram) if settings.prefix_cache else 0)
        self.cache = PrefixCache(decoder, shelf, enabled=settings.prefix_cache)
        self.speculator = Speculator(decoder, draft)
        self.admission = Admission(self.cache, decoder.traits, self.speculator.seated)
        self._composer = Composer(decoder.traits)
        self._make_sampler = make_sampler
        self._settings = settings
        self._clock = clock
        self._blocked = False
        """Whether the last step could do nothing until the context grows."""

    @property
    def wanted_context(self) -> int:
        """For `LoadedModel.wanted_context`. A copy shares no cells, so each sequence counts whole."""
        admission = self.admission
        if not (self._blocked or admission.crowded):
            return 0
        requests = [*(seat.request for seat in admission.seats), *admission.waiting[:1]]
        return max(sum(len(request.tokens) for request in requests), self.decoder.traits.context) + _GROWTH

    def keep_context(self) -> None:
        """For `LoadedModel.keep_context`. Only a later job can ask again."""
        admission = self.admission
        self._blocked, admission.crowded, admission.stale = False, False, True
        for request in [*(seat.request for seat in admission.seats), *admission.waiting]:
            request.max_context = 0
            request.bound(self.decoder.traits.context)

    def move_to(self, decoder: Decoder, draft: Decoder | Drafter | None = None) -> None:
        """Go on with another decoder on the same weights, after `vacate`."""
        self.decoder, self._blocked = decoder, False
        self.cache = PrefixCache(decoder, self.cache.shelf, enabled=self.cache.enabled)
        self.speculator = Speculator(decoder, draft)
        self._composer = Composer(decoder.traits)
        self.admission.attach(self.cache, decoder.traits, self.speculator.seated)

    def prepare(self, job: Job) -> Generation:
        request = Request(job, self._make_sampler(job), self.decoder.traits, self._settings, self._clock)
        return _Generation(request, self.admission)

    def step(self) -> bool:
        admission, self._blocked = self.admission, False
        try:
            if admission.stale:
                admission.reap()
                admission.admit()
            if admission.seats:
                self._advance()
        except MoorageError as error:
            self._fail_running(error)
        admission.reap()
        return bool(admission.seats or admission.waiting) and not self._blocked

    def tidy(self) -> bool:
        """For `LoadedModel.tidy`."""
        return self.cache.copy_ahead()

    def vacate(self) -> HostKVCache:
        """Move every sequence to RAM, those of running jobs too, so that the context can be freed."""
        self.admission.reap()
        self.admission.swap_out()
        while self.cache.evict():
            pass
        return self.cache.shelf

    def _advance(self) -> None:
        seats = self.admission.seats
        if any(seat.request.stalled for seat in seats):
            self._blocked = True
            return
        reading = [seat for seat in seats if not seat.flowing]
        if reading:
            self.admission.stale = True  # A follower may be waiting for what is read now.
            self._read_image(reading)
        budget = self.decoder.traits.batch
        speculate = self._settings.speculation and not reading
        while not self._blocked and (turns := self._composer.compose(seats, budget)):
            if speculate and turns[-1].samples:
                self.speculator.extend(turns)
            if self._decode(turns, mixed=bool(reading) and turns[0].seat.flowing):
                return
            speculate = False
            if not any(turn.guesses for turn in turns) and not self._make_room():
                budget = self._smaller_budget(turns)

    def _decode(self, turns: Sequence[Turn], *, mixed: bool) -> bool:
        started = self._clock()
        rows = self.decoder.decode([turn.span() for turn in turns])
        if rows is None:
            return False
        if mixed:
            self._composer.observe(sum(len(turn.tokens) for turn in turns), self._clock() - started)
        self._settle(turns, rows)
        return True

    def _settle(self, turns: Sequence[Turn], rows: Floats) -> None:
        row = 0
        for turn in turns:
            seat = turn.seat
            if turn.guesses:
                if not self.speculator.settle(turn, turn.guesses, rows[row:]):
                    self._read_again(seat)
                row += 1 + len(turn.guesses)
                continue
            seat.slot.tokens += turn.tokens
            if seat.pauses:
                self._pass_pauses(seat)
            if turn.samples:
                seat.flowing = True
                seat.request.advance(rows[row])
                row += 1

    def _read_image(self, reading: Sequence[SequenceState]) -> None:
        """An image cannot be split or batched, so at most one goes between two tokens of a reply."""
        for seat in reading:
            if image := seat.request.images.get(len(seat.slot.tokens)):
                try:
                    self._decode_image(seat, image)
                except MoorageError as error:  # Only this sequence had a part in it.
                    seat.request.fail(error)
                    self.cache.clear(seat.slot)
                    self.admission.reap()
                return

    def _decode_image(self, seat: SequenceState, image: Media) -> None:
        slot = seat.slot
        self.cache.free_up(image.tokens)
        if self.decoder.decode_media(slot.sequence, image):
            slot.tokens += seat.request.tokens[len(slot.tokens) : len(slot.tokens) + image.tokens]
            self._pass_pauses(seat)
            return
        self.cache.clear(slot)
        if not self._make_room():
            raise _no_room()

    def _pass_pauses(self, seat: SequenceState) -> None:
        length = len(seat.slot.tokens)
        if any(pause <= length for pause in seat.pauses):
            seat.pauses = {pause for pause in seat.pauses if pause > length}
            if self.cache.takes_checkpoints:
                self.cache.checkpoint(seat.slot)

    def _make_room(self) -> bool:
        """Drop an idle prefix, or else wait for a larger context, or else preempt the youngest job."""
        if self.cache.evict():
            return True
        if len(self.admission.seats) == 1:
            return False
        if any(seat.request.may_grow for seat in self.admission.seats):
            self._blocked = True
            return True
        self.admission.preempt_youngest()
        self.cache.evict()
        return True

    @staticmethod
    def _smaller_budget(turns: Sequence[Turn]) -> int:
        """A lone job may still be refused, by a sliding window's own cache: it then reads less at once."""
        budget = sum(len(turn.tokens) for turn in turns) // 2
        if not budget:
            raise _no_room()
        return budget

    def _read_again(self, seat: SequenceState) -> None:
        """The decoder could not take back a wrong guess. Recompute the sequence, and guess no more for it."""
        self.cache.clear(seat.slot)
        seat.flowing = False
        seat.request.guesses = None

    def _fail_running(self, error: MoorageError) -> None:
        for seat in self.admission.seats:
            seat.request.fail(error)
        if not self.admission.seats and self.admission.waiting:
            self.admission.waiting[0].fail(error)  # It was being seated, and would fail so for ever.
        self.admission.reap()
        self.admission.stale = True
        for slot in self.cache.slots:
            self.cache.release(slot)
            self.cache.clear(slot)


def _no_room() -> MoorageError:
    return OutOfMemoryError(
        "The engine found no room for this request in an empty context.", "Raise `context`."
    )
