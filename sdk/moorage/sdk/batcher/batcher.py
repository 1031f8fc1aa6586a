"""The decode loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moorage.sdk import Floats, Generation, Job, ModelSettings, MoorageError, OutOfMemoryError
from moorage.sdk.batcher.admission import Admission, Seat
from moorage.sdk.batcher.cache import PrefixCache
from moorage.sdk.batcher.primitives import Decoder, Sampler
from moorage.sdk.batcher.request import Clock, Request
from moorage.sdk.batcher.shelf import Shelf
from moorage.sdk.batcher.speculation import Speculator
from moorage.sdk.batcher.steps import Composer, Turn


@dataclass(frozen=True, slots=True)
class _Generation:
    request: Request
    admission: Admission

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
        draft: Decoder | None = None,
        shelf: Shelf | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.decoder = decoder
        shelf = shelf or Shelf(int(settings.prefix_cache_ram) if settings.prefix_cache else 0)
        self.cache = PrefixCache(decoder, shelf, enabled=settings.prefix_cache)
        self.speculator = Speculator(decoder, draft)
        self.admission = Admission(self.cache, decoder.traits, self.speculator.seated)
        self._composer = Composer(decoder.traits)
        self._make_sampler = make_sampler
        self._settings = settings
        self._clock = clock

    def prepare(self, job: Job) -> Generation:
        request = Request(job, self._make_sampler(job), self.decoder.traits, self._settings, self._clock)
        return _Generation(request, self.admission)

    def step(self) -> bool:
        admission = self.admission
        try:
            if admission.stale:
                admission.reap()
                admission.admit()
            if admission.seats:
                self._advance()
        except MoorageError as error:
            self._fail_running(error)
        admission.reap()
        return bool(admission.seats or admission.waiting)

    def tidy(self) -> bool:
        """For `LoadedModel.tidy`."""
        return self.cache.copy_ahead()

    def vacate(self) -> Shelf:
        """Move the cached prefixes to RAM, for the batcher of a resized context. No job may be running."""
        while self.cache.evict():
            pass
        return self.cache.shelf

    def _advance(self) -> None:
        seats = self.admission.seats
        reading = [seat for seat in seats if not seat.flowing]
        if reading:
            self.admission.stale = True  # A follower may be waiting for what is read now.
            self._read_image(reading)
        budget = self.decoder.traits.batch
        speculate = self._settings.speculation and not reading
        while turns := self._composer.compose(seats, budget):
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

    def _read_image(self, reading: Sequence[Seat]) -> None:
        """An image cannot be split or batched, so at most one goes between two tokens of a reply."""
        for seat in reading:
            slot, request = seat.slot, seat.request
            if image := request.images.get(len(slot.tokens)):
                self.cache.free_up(image.tokens)
                if self.decoder.decode_media(slot.sequence, image):
                    slot.tokens += request.tokens[len(slot.tokens) : len(slot.tokens) + image.tokens]
                    self._pass_pauses(seat)
                    return
                self.cache.clear(slot)
                if not self._make_room():
                    raise _no_room()
                return

    def _pass_pauses(self, seat: Seat) -> None:
        length = len(seat.slot.tokens)
        if any(pause <= length for pause in seat.pauses):
            seat.pauses = {pause for pause in seat.pauses if pause > length}
            if self.cache.takes_checkpoints:
                self.cache.checkpoint(seat.slot)

    def _make_room(self) -> bool:
        """Drop an idle prefix, or else suspend the youngest job. The oldest always goes on."""
        if self.cache.evict():
            return True
        if len(self.admission.seats) == 1:
            return False
        self.admission.suspend_youngest()
        self.cache.evict()
        return True

    @staticmethod
    def _smaller_budget(turns: Sequence[Turn]) -> int:
        """A lone job may still be refused, by a sliding window's own cache: it then reads less at once."""
        budget = sum(len(turn.tokens) for turn in turns) // 2
        if not budget:
            raise _no_room()
        return budget

    def _read_again(self, seat: Seat) -> None:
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
