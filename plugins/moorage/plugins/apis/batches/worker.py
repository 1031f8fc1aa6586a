"""Runs the jobs' lines. The store has the truth; what is here can be lost at any moment."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from itertools import chain, islice

from moorage.plugins.apis.batches.dispatch import CLIENT, dispatch
from moorage.plugins.apis.batches.records import Job
from moorage.plugins.apis.batches.results import Result
from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.plugins.apis.batches.store import StorageFullError, Store, StoreInUseError
from moorage.sdk import (
    Caller,
    CancelledRequestError,
    Host,
    MoorageError,
    OverloadedError,
    Problem,
    RateLimitError,
    RequestStatus,
    Status,
    UnauthorizedError,
    log,
)

REVOKED = UnauthorizedError("The batch's API key was revoked.", "Send the rest with a current key.")

_QUEUED_REQUESTS = 16
"""How many requests wait in core's queue, so that core alone decides how many run at once."""
_TRIES = 3
_TICK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30


@dataclass(eq=False)
class _Lane:
    """A job's lines for one model."""

    job: Job
    model: str
    queue: deque[int] = field(default_factory=deque)
    flights: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    failures: Counter[int] = field(default_factory=Counter)
    """Of the lines during which the server failed. Each runs alone, in case it was the cause."""
    pauses: int = 0
    """Since the server last managed a line. Until it does, they are sent singly, and ever more seldom."""
    resumes: float = 0
    reason: str = ""
    breadth: int = 1
    """The most requests that one line had when any were last seen: one for each prompt and choice."""

    @property
    def is_wary(self) -> bool:
        return bool(self.pauses) or any(map(self.failures.get, [*self.flights, *islice(self.queue, 1)]))

    @property
    def can_start(self) -> bool:
        return bool(self.queue) and self.resumes <= time.monotonic() and not (self.flights and self.is_wary)

    def width(self, requests: Sequence[RequestStatus], queued: int) -> int:
        """How many lines to have under way, so that about `queued` requests wait."""
        self.breadth = max(Counter(each.id for each in requests).values(), default=self.breadth)
        return len({each.id for each in requests if each.running}) + max(queued // self.breadth, 1)

    def pause(self, error: MoorageError) -> None:
        if self.resumes <= (now := time.monotonic()):
            self.resumes = now + min(_TICK_SECONDS * 2 ** min(self.pauses, 16), _LONGEST_PAUSE_SECONDS)
            self.pauses += 1
        if not self.reason:
            log.info("batch_waiting", batch=self.job.id, code=error.code, reason=str(error))
        self.reason = str(error)


class Worker:
    def __init__(self, host: Host) -> None:
        self.host, self.store = host, Store(host)
        self._lanes: dict[str, list[_Lane]] = {}
        """By job, the oldest first."""
        self._wake = asyncio.Event()
        self._next_sweep = 0.0
        self._task = asyncio.create_task(self._run(), context=Context())

    @property
    def settings(self) -> BatchSettings:
        return BatchSettings.of(self.host.config)

    def refresh(self) -> None:
        """Take up what has changed in the store."""
        self._next_sweep = 0
        self._wake.set()

    def waiting_reason(self, job: Job) -> str | None:
        """Why a job is held up, if it is."""
        lanes = () if job.ended else self._lanes.get(job.id, ())
        return next((lane.reason for lane in lanes if lane.reason), None)

    async def close(self) -> None:
        flights = (task for lane in chain(*self._lanes.values()) for task in lane.flights.values())
        for task in (tasks := [self._task, *flights]):
            task.cancel()
        await asyncio.wait(tasks)
        await self.store.close()

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            try:
                if self._next_sweep <= time.time():
                    await self._sweep()
                if self._lanes:
                    await self._start_lines(self.host.status())
                wait = min(self._next_sweep - time.time(), _TICK_SECONDS if self._lanes else 3600)
            except Exception as error:
                self._report(error)
                self._next_sweep, wait = 0, 1
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._wake.wait()

    async def _sweep(self) -> None:
        self._next_sweep = math.inf
        jobs, due = await self.store.sweep()
        self._next_sweep = min(self._next_sweep, due)
        self.host.set_problems("batches", [])
        for name in self._lanes.keys() - {job.id for job in jobs}:
            log.info("batch_ended", batch=name)
            for lane in self._lanes.pop(name):
                for task in lane.flights.values():
                    task.cancel()
        for job in jobs:
            if job.id not in self._lanes:
                self._lanes[job.id] = await self._lanes_of(job)
                log.info("batch_started", batch=job.id, key=job.key, lines=job.unanswered)

    async def _lanes_of(self, job: Job) -> list[_Lane]:
        """The names of one model share a lane."""
        models = {name: name for name in job.models}
        for name in job.models:
            with suppress(MoorageError):  # Its lines will say so.
                models[name] = (await self.host.resolve(name, Caller(admin=True))).name
        lanes = {model: _Lane(job, model) for model in models.values()}
        for name, number in await self.store.queue(job):
            lanes[models[name]].queue.append(number)
        return list(lanes.values())

    async def _start_lines(self, status: Status) -> None:
        """Each key works on one model: the one that it has begun, or else one that is loaded."""
        if _is_draining(status):
            return
        by_key: dict[str, list[_Lane]] = {}
        for lane in chain(*self._lanes.values()):
            by_key.setdefault(lane.job.key, []).append(lane)
        loaded = {model.name for model in status.models}
        queued = max(min(_QUEUED_REQUESTS, self.host.config.server.max_queue // 4) // len(by_key), 1)
        for key, lanes in by_key.items():
            if (caller := self.host.find_caller(key)) is None or caller.scope:
                for job in {lane.job.id: lane.job for lane in lanes}.values():
                    await self.store.stop(job, Result("errored", error=REVOKED))
                self.refresh()
            elif ready := [lane for lane in lanes if lane.flights or lane.can_start]:
                model = min(ready, key=lambda lane: (not lane.flights, lane.model not in loaded)).model
                own = [each for each in status.requests if (each.key, each.client) == (key, CLIENT)]
                chosen = [lane for lane in ready if lane.model == model]
                self._fill(chosen, caller, chosen[0].width(own, queued))

    def _fill(self, lanes: Sequence[_Lane], caller: Caller, width: int) -> None:
        """Start lines, of the oldest jobs first, until `width` are under way."""
        try:
            self.store.check_room(caller.key)
        except StorageFullError as error:
            for lane in lanes:
                lane.pause(error)
        room = width - sum(len(lane.flights) for lane in lanes)
        for lane in lanes:
            while room > 0 and lane.can_start:
                number, room = lane.queue.popleft(), room - 1
                lane.flights[number] = asyncio.create_task(self._run_line(lane, number, caller))
            if lane.is_wary:
                return

    async def _run_line(self, lane: _Lane, number: int, caller: Caller) -> None:
        try:
            if line := await self.store.line(lane.job, number):
                result = await dispatch(self.host, lane.job, line, caller)
                if result.error and self._requeue(lane, number, result.error):
                    return
                if await self.store.answer(lane.job, line, result):
                    self.refresh()
                if not _is_servers_fault(result.error):
                    lane.pauses, lane.reason = 0, ""
        except Exception as error:
            lane.queue.append(number)
            lane.pause(self._report(error))
        finally:
            del lane.flights[number]
            self._wake.set()

    def _requeue(self, lane: _Lane, number: int, error: MoorageError) -> bool:
        """Queue a line again, unless its error is its answer."""
        if isinstance(error, RateLimitError | OverloadedError) or _is_draining(self.host.status()):
            lane.queue.append(number)  # Another may be short enough for what is left of the quota.
        elif _is_servers_fault(error) and lane.failures[number] + 1 < _TRIES:
            lane.queue.appendleft(number)
            lane.failures[number] += 1
        else:
            return False
        lane.pause(error)
        return True

    def _report(self, error: Exception) -> MoorageError:
        """For a fault of the store. Another server that holds it is none of this one's."""
        if not isinstance(error, MoorageError):
            log.error("batches_raised", exc_info=error)
            error = MoorageError("The server failed while it ran batches.", "Its log has the traceback.")
        problem = Problem(
            code="batches_unavailable",
            message=error.cause,
            remedy=error.remedy,
            severity="notice" if isinstance(error, StoreInUseError) else "fault",
        )
        self.host.set_problems("batches", [problem])
        return error


def _is_servers_fault(error: MoorageError | None) -> bool:
    """Stopping a model while it loads cancels the requests that wait for it."""
    return bool(error and (error.status >= 500 or isinstance(error, CancelledRequestError)))


def _is_draining(status: Status) -> bool:
    return any(problem.code == "draining" for problem in status.problems)
