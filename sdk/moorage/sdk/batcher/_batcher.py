"""The step loop: schedule a batch, run it, and sample."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from moorage.sdk import (
    Adapters,
    Floats,
    Generation,
    Job,
    Media,
    ModelSettings,
    MoorageError,
    OutOfMemoryError,
)
from moorage.sdk.batcher._adapter_groups import AdapterGroups
from moorage.sdk.batcher._batch import BatchBuilder, ScheduledSequence
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._history import DraftHistory
from moorage.sdk.batcher._host_cache import HostKVCache
from moorage.sdk.batcher._interrupts import Interrupter
from moorage.sdk.batcher._prefix_cache import PrefixCache
from moorage.sdk.batcher._primitives import Decoder, Sampler
from moorage.sdk.batcher._request import Clock, Request
from moorage.sdk.batcher._scheduler import Scheduler, SequenceState
from moorage.sdk.batcher._slots import cells_in_use
from moorage.sdk.batcher._speculation import Speculator

_GROWTH = 256
"""The fewest tokens beyond the present need that a resize asks for."""


@dataclass(frozen=True, slots=True)
class _Generation:
    request: Request
    scheduler: Scheduler
    interrupter: Interrupter
    processes_logits = True

    def start(self) -> None:
        if not self.request.background:
            self.interrupter.set(False)
        self.scheduler.enqueue(self.request)

    def cancel(self) -> None:
        """Only marks the request, so it is safe from inside `emit`; the next step frees its slot."""
        self.request.finished = True
        self.scheduler.needs_admission = True


class Batcher:
    """A `Generator` that advances all of its jobs in each decode.

    `make_sampler` runs in `prepare`, off the decode thread. Of `settings` it reads `prefix_cache`,
    `prefix_cache_ram`, `speculation` and `fast_forward`.
    """

    def __init__(
        self,
        decoder: Decoder,
        make_sampler: Callable[[Job], Sampler],
        settings: ModelSettings,
        *,
        draft: Decoder | Drafter | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.decoder = decoder
        host_cache = HostKVCache(int(settings.prefix_cache_ram) if settings.prefix_cache else 0)
        self.cache = PrefixCache(decoder, host_cache, enabled=settings.prefix_cache)
        self.history = DraftHistory() if settings.speculation and settings.prefix_cache else None
        """Earlier requests' text, to draft from. An engine may `save` it at an unload, and `restore` it."""
        self.speculator = Speculator(decoder, draft, self.history)
        self.scheduler = Scheduler(self.cache, decoder.traits, self.speculator.admitted)
        self._batch_builders = _batch_builders(decoder)
        self._groups = AdapterGroups()
        self._adapters: Adapters = ()
        """Those of the latest step."""
        self._interrupter = Interrupter()
        self._make_sampler = make_sampler
        self._settings = settings
        self._clock = clock
        self._blocked = False
        """Whether the last step could do nothing until the context grows."""

    @property
    def wanted_context(self) -> int:
        """For `LoadedModel.wanted_context`. Swapped sequences share no cells, so each counts in full."""
        scheduler = self.scheduler
        if not (self._blocked or scheduler.wants_larger_context):
            return 0
        requests = [*(sequence.request for sequence in scheduler.running), *scheduler.waiting[:1]]
        return max(sum(len(request.tokens) for request in requests), self.decoder.traits.context) + _GROWTH

    def keep_context(self) -> None:
        """For `LoadedModel.keep_context`. Only a later job can ask again."""
        scheduler = self.scheduler
        self._blocked, scheduler.wants_larger_context, scheduler.needs_admission = False, False, True
        for request in [*(sequence.request for sequence in scheduler.running), *scheduler.waiting]:
            request.max_context = 0
            request.set_context(self.decoder.traits.context)

    def move_to(self, decoder: Decoder, draft: Decoder | Drafter | None = None) -> None:
        """Continue with another decoder on the same weights, after `swap_out`."""
        self.decoder, self._blocked = decoder, False
        self.cache = PrefixCache(decoder, self.cache.host_cache, enabled=self.cache.enabled)
        self.speculator = Speculator(decoder, draft, self.history)
        self._batch_builders = _batch_builders(decoder)
        self.scheduler.attach(self.cache, decoder.traits, self.speculator.admitted)

    def prepare(self, job: Job) -> Generation:
        request = Request(job, self._make_sampler(job), self.decoder.traits, self._settings, self._clock)
        if not request.background:
            self._interrupter.set(True)
        return _Generation(request, self.scheduler, self._interrupter)

    def step(self) -> bool:
        scheduler, self._blocked = self.scheduler, False
        try:
            if scheduler.needs_admission:
                self._free_finished()
                scheduler.admit()
            if scheduler.running:
                scheduler.age(self._clock())
                with suppress(InterruptedError):
                    self._run_batch()
        except MoorageError as error:
            self._fail_running(error)
        self._free_finished()
        return bool(scheduler.running or scheduler.waiting) and not self._blocked

    def occupancy(self) -> tuple[int, int]:
        """For `LoadedModel.occupancy`. Cells that sequences share count once."""
        scheduler = self.scheduler
        running = [each for each in scheduler.running if not each.request.background]
        paused = sum(not each.background and not each.finished for each in scheduler.waiting)
        paused += len(running) - sum(not each.request.background for each in scheduler.unpaused())
        return cells_in_use((each.slot, len(each.slot.tokens)) for each in running), paused

    def tidy(self) -> bool:
        """For `LoadedModel.tidy`."""
        return self.cache.copy_ahead()

    def swap_out(self) -> HostKVCache:
        """Move every sequence to the host cache, running ones too, so that the context can be freed."""
        self._free_finished()
        self.scheduler.swap_out()
        while self.cache.evict():
            pass
        return self.cache.host_cache

    def _free_finished(self) -> None:
        for request in self.scheduler.free_finished():
            self.speculator.finished(request)

    def _run_batch(self) -> None:
        sequences = self.scheduler.unpaused()
        if any(sequence.request.at_context_end for sequence in sequences):
            self._blocked = True
            return
        if self._adapters or any(sequence.request.adapters for sequence in sequences):
            self._adapters = self._groups.choose(sequences, self._clock())
            self.decoder.use_adapters(self._adapters)
        group = [sequence for sequence in sequences if sequence.request.adapters == self._adapters]
        sequences, is_shared = group, len(group) < len(sequences)
        prefilling = [sequence for sequence in sequences if not sequence.decoding]
        if prefilling:
            # A waiting request may share the prefix that is prefilled now.
            self.scheduler.needs_admission = True
            self._prefill_image(prefilling)
            sequences = self._still_running(sequences)
        budget = self.decoder.traits.batch
        speculate = self._settings.speculation and not prefilling
        background = all(sequence.request.background for sequence in sequences)
        builder = self._batch_builders[background]
        decode = partial(self._interrupter.decode, self.decoder) if background else self.decoder.decode
        while not self._blocked and (batch := builder.build(sequences, budget, chunked=is_shared)):
            if speculate := speculate and batch[-1].samples:
                self.speculator.extend(batch)
            started = self._clock()
            if (rows := decode([scheduled.span() for scheduled in batch])) is not None:
                if self._adapters and np.isnan(rows[:, 0]).any():
                    self._contain_overflow(batch, rows)
                    return
                seconds = self._clock() - started
                if speculate:
                    self.speculator.observe(batch, seconds)
                elif prefilling and (background or is_shared or batch[0].state.decoding):
                    builder.observe(sum(len(scheduled.tokens) for scheduled in batch), seconds)
                self._process_outputs(batch, rows)
                return
            speculate = False
            if not any(scheduled.draft_tokens for scheduled in batch) and not self._free_cells():
                budget = self._halved_budget(batch)
            sequences = self._still_running(sequences)

    def _still_running(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        return [sequence for sequence in sequences if sequence in self.scheduler.running]

    def _process_outputs(self, batch: Sequence[ScheduledSequence], logits: Floats) -> None:
        for scheduled, rows in _with_rows(batch, logits):
            sequence = scheduled.state
            if scheduled.draft_tokens:
                if not self.speculator.verify(scheduled, scheduled.draft_tokens, rows):
                    self._recompute(sequence)
                continue
            sequence.slot.tokens += scheduled.tokens
            if sequence.chunk_ends:
                self._pass_chunk_ends(sequence)
            if scheduled.scored:
                sequence.request.score_prompt(rows[: scheduled.scored])
            if scheduled.samples:
                sequence.decoding = True
                sequence.request.sample_next(rows[-1])

    def _contain_overflow(self, batch: Sequence[ScheduledSequence], logits: Floats) -> None:
        """Fail the jobs whose logits are NaN, and move every other sequence out while the cache is erased.

        Attention may multiply a masked cell by 0, so a NaN in any cell, even a free one, spoils every reply.
        """
        for scheduled, rows in _with_rows(batch, logits):
            self.cache.clear(scheduled.state.slot)
            if np.isnan(rows[:, 0]).any():
                cause = "With these adapters, the model's numbers overflow."
                scheduled.state.request.fail(MoorageError(cause, "Lower their scales, or train them again."))
        self._free_finished()
        while self.scheduler.running:
            self.scheduler.running[-1].request.preempted("This reply paused while the KV cache was reset.")
            self.scheduler.preempt_youngest()
        self.swap_out()
        self.decoder.erase()

    def _prefill_image(self, prefilling: Sequence[SequenceState]) -> None:
        """Prefill at most one image in a step, because an image cannot be split or batched."""
        for sequence in prefilling:
            if image := sequence.request.images.get(len(sequence.slot.tokens)):
                try:
                    self._decode_image(sequence, image)
                except MoorageError as error:  # No other sequence was in this decode.
                    sequence.request.fail(error)
                    self.cache.clear(sequence.slot)
                    self._free_finished()
                return

    def _decode_image(self, sequence: SequenceState, image: Media) -> None:
        slot = sequence.slot
        self.cache.free_up(image.tokens)
        if self.decoder.decode_media(slot.seq_id, image):
            slot.tokens += sequence.request.tokens[len(slot.tokens) : len(slot.tokens) + image.tokens]
            self._pass_chunk_ends(sequence)
            return
        self.cache.clear(slot)
        if not self._free_cells():
            raise _out_of_space()

    def _pass_chunk_ends(self, sequence: SequenceState) -> None:
        length = len(sequence.slot.tokens)
        if any(end <= length for end in sequence.chunk_ends):
            sequence.chunk_ends = {end for end in sequence.chunk_ends if end > length}
            if self.cache.takes_checkpoints:
                self.cache.checkpoint(sequence.slot)

    def _free_cells(self) -> bool:
        """Evict an idle prefix or a paused job, or wait for a larger context, or preempt the youngest job."""
        if self.cache.evict() or self.scheduler.swap_out_paused():
            return True
        if len(self.scheduler.running) == 1:
            return False
        if any(sequence.request.may_grow for sequence in self.scheduler.running):
            self._blocked = True
            return True
        self.scheduler.preempt_youngest()
        self.cache.evict()
        return True

    @staticmethod
    def _halved_budget(batch: Sequence[ScheduledSequence]) -> int:
        """A sliding window's own cache may refuse even a lone job's batch, so retry with half of it."""
        budget = sum(len(scheduled.tokens) for scheduled in batch) // 2
        if not budget:
            raise _out_of_space()
        return budget

    def _recompute(self, sequence: SequenceState) -> None:
        """Prefill the sequence again and stop drafting for it, after a rollback has failed."""
        self.cache.clear(sequence.slot)
        sequence.decoding = False
        sequence.request.proposer = None

    def _fail_running(self, error: MoorageError) -> None:
        for sequence in self.scheduler.running:
            sequence.request.fail(error)
        if not self.scheduler.running and self.scheduler.waiting:
            self.scheduler.waiting[0].fail(error)  # Its admission failed, and would fail at every step.
        self._free_finished()
        self.scheduler.needs_admission = True
        for slot in self.cache.slots:
            self.cache.release(slot)
            self.cache.clear(slot)


def _with_rows(
    batch: Sequence[ScheduledSequence], logits: Floats
) -> Iterator[tuple[ScheduledSequence, Floats]]:
    end = 0
    for scheduled in batch:
        start, end = end, end + scheduled.outputs
        yield scheduled, logits[start:end]


def _batch_builders(decoder: Decoder) -> dict[bool, BatchBuilder]:
    """By whether a step holds only background work."""
    return {background: BatchBuilder(decoder.traits, background=background) for background in (False, True)}


def _out_of_space() -> MoorageError:
    return OutOfMemoryError(
        "The engine found no room for this request in an empty context.", "Raise `context`."
    )
