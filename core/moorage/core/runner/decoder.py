"""The decode thread: the only one that runs the model."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from moorage.core.process.context import failure
from moorage.core.runner.embeddings import PoolingQueue, Work
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.plugin_requests import PluginRequests
from moorage.core.runner.protocol import LOAD, Cached, Measured, MovePrefixes, Occupancy, Outgrown
from moorage.core.runner.watchdog import Watchdog
from moorage.core.types.engine import Floats, Generation, LoadedModel

_IDLE_SECONDS = 0.05
"""A program's next request comes sooner than this, and should find no chore under way."""
_OCCUPANCY_SECONDS = 0.05  # routers ask this often


class Decoder:
    """Other threads reach it through `post`; every other method belongs to the decode thread."""

    def __init__(self, loaded: LoadedModel, outbox: Outbox, watchdog: Watchdog) -> None:
        self.placement = loaded.placement()
        self.embeddings = PoolingQueue(self._embed, outbox)
        self.rerankings = PoolingQueue(self._score, outbox)
        self.plugin_requests = PluginRequests(loaded, outbox)
        self._loaded = loaded
        self._outbox = outbox
        self._watchdog = watchdog
        self._posted: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._generations: dict[int, Generation] = {}
        self._resizes: deque[tuple[int, int]] = deque()
        self._cached_bytes = 0
        self._occupancy, self._occupancy_due = Occupancy(), 0.0
        self._outgrown = 0
        """The size of the context that the server has been asked to enlarge, until it answers."""

    def post(self, action: Callable[[], object]) -> None:
        self._posted.put(action)

    def run(self) -> NoReturn:
        busy = False
        while True:
            self._watchdog.steps += 1
            if not busy:
                self._await_action()()
            while not self._posted.empty():
                self._posted.get()()
            generator = self._loaded.generator
            busy = (
                (generator is not None and generator.step()) | self.embeddings.step() | self.rerankings.step()
            )
            busy |= self.plugin_requests.step()
            if self._resizes and (self._loaded.resizes_live or not busy):
                self._resize(*self._resizes.popleft())
                busy = True
            elif not self._outgrown and (wanted := self._loaded.wanted_context()):
                self._outgrown = self.placement.context
                self._outbox.send(LOAD, Outgrown(wanted))
            self._report_cache()
            self._report_occupancy(busy)
            self._outbox.flush()

    def start(self, task: int, generation: Generation) -> None:
        self._generations[task] = generation
        generation.start()

    def enqueue(self, queue: PoolingQueue, task: int, work: Work) -> None:
        queue.waiting[task] = work

    def resize_soon(self, task: int, context: int) -> None:
        self._resizes.append((task, context))

    def end_wait(self, task: int) -> None:
        if self.placement.context == self._outgrown:
            self._loaded.keep_context()
        self._outgrown = 0
        self._outbox.send(task, Measured(self.placement))

    def move_prefixes(self, task: int, move: MovePrefixes) -> None:
        loaded = self._loaded
        work = loaded.save_prefixes if move.direction == "save" else loaded.restore_prefixes
        self.answer(task, partial(work, move.memory, move.folder))

    def answer(self, task: int, work: Callable[[], object]) -> None:
        """Do a chore, and send its failure or the placement after it."""
        try:
            work()
        except Exception as error:
            self._outbox.send(task, failure(error))
        else:
            self._outbox.send(task, Measured(self.placement))

    def limit_cache(self, task: int, size: int) -> None:
        self._loaded.limit_cache(size)
        self._report_cache()
        self._outbox.send(task, Measured(self.placement))

    def cancel(self, task: int) -> None:
        if generation := self._generations.pop(task, None):
            generation.cancel()
        self.embeddings.waiting.pop(task, None)
        self.rerankings.waiting.pop(task, None)
        self.plugin_requests.cancel(task)

    def _await_action(self) -> Callable[[], object]:
        with suppress(Empty):
            return self._posted.get(timeout=_IDLE_SECONDS)
        while self._posted.empty() and self._loaded.tidy():
            self._watchdog.steps += 1
        self._report_cache()
        self._watchdog.idle = True
        action = self._posted.get()
        self._watchdog.idle = False
        return action

    def _report_cache(self) -> None:
        if (size := self._loaded.cached_bytes()) != self._cached_bytes:
            self._cached_bytes = size
            self._outbox.send(LOAD, Cached(size))

    def _report_occupancy(self, busy: bool) -> None:
        """While there are steps to come, it travels with the replies' events."""
        if not busy or time.monotonic() >= self._occupancy_due:
            self._occupancy_due = time.monotonic() + _OCCUPANCY_SECONDS
            if (occupancy := Occupancy(*self._loaded.occupancy())) != self._occupancy:
                self._occupancy = occupancy
                self._outbox.add(LOAD, occupancy, urgent=not busy)

    def _resize(self, task: int, context: int) -> None:
        try:
            self._loaded.resize(context)
        except Exception as error:
            self._outbox.send(task, failure(error))
        else:
            self.placement = self._loaded.placement()
            self._outbox.send(task, Measured(self.placement))

    def _embed(self, inputs: Sequence[Sequence[int]]) -> Floats:
        assert self._loaded.embedder
        return self._loaded.embedder.embed(inputs)

    def _score(self, pairs: Sequence[Sequence[int]]) -> Floats:
        assert self._loaded.reranker
        return self._loaded.reranker.score(pairs)
