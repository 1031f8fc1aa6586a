"""The server's side of a runner: tasks out, reports back, and a watch for silence."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count
from typing import TypeVar, get_args

from msgspec import msgpack

from moorage.core.children.process import Child, raised
from moorage.core.errors import ChildCrashedError, ChildTimeoutError, Failed, MoorageError, OverloadedError
from moorage.core.runner.messages import (
    LOAD,
    Batch,
    Cancel,
    DryRun,
    Generate,
    Measured,
    Order,
    Outcome,
    Outgrown,
    Report,
    Resize,
    Task,
)
from moorage.core.runner.pulse import pulse_seconds
from moorage.core.types.events import Event, Finished
from moorage.core.types.placement import Placement

_O = TypeVar("_O", bound=Outcome)
_BATCH: msgpack.Decoder[Batch] = msgpack.Decoder(Batch)
_OUTCOMES = get_args(Outcome)


class _Pending:
    def __init__(self, on_event: Callable[[Event], None] | None) -> None:
        self.on_event = on_event
        self.outcome: asyncio.Future[Report] = asyncio.get_running_loop().create_future()


class RemoteRunner:
    """Takes over a child that has been told to host a model."""

    def __init__(self, child: Child, order: Order) -> None:
        self.pid = child.pid
        self.stall_timeout = child.config.server.stall_timeout
        self.silent_seconds = -child.config.backends.probe_timeout  # it cannot beat until it has started
        self.ended: asyncio.Future[MoorageError] = asyncio.get_running_loop().create_future()
        """Why it serves no more."""
        self._child = child
        self._subject = f'The runner of model "{order.model.name}"'
        remote = ", ".join(f"{d.id} ({d.name})" for d in order.devices if d.kind == "remote")
        self._suspects = f" It was using {remote}, which may be lost." if remote else ""
        self._numbers = count(LOAD + 1)
        self._pending = {LOAD: _Pending(None)}
        self._pauses = 0
        self._open = asyncio.Event()
        self._open.set()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]

    async def loaded(self) -> Placement:
        return _expect(await self._outcome(LOAD), Measured).placement

    async def ask(self, task: Task, kind: type[_O]) -> _O:
        """Run a task to its outcome, which is of type `kind`. Cancelling the call cancels the task."""
        await self._admitted()
        return _expect(await self._run(task), kind)

    async def generate(self, task: Generate, on_event: Callable[[Event], None]) -> Finished | Outgrown:
        await self._admitted()
        outcome = await self._run(task, on_event)
        return outcome if isinstance(outcome, Outgrown) else _expect(outcome, Finished)

    @asynccontextmanager
    async def paused(self, patience: float = math.inf) -> AsyncIterator[None]:
        """Hold new tasks back for the length of the block, which begins once the running ones have ended."""
        self._pauses += 1
        self._open.clear()
        try:
            running = [pending.outcome for pending in self._pending.values()]
            if (
                running
                and (await asyncio.wait(running, timeout=None if math.isinf(patience) else patience))[1]
            ):
                raise OverloadedError(
                    f"The context must grow, and other replies kept it busy for {patience:g} s.",
                    "Try again, or give the model a larger `context` from the start.",
                    retry_after=5,
                )
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._open.set()

    async def manage(self, task: DryRun | Resize, kind: type[_O]) -> _O:
        """Like `ask`, but never held back by a pause."""
        return _expect(await self._run(task), kind)

    def end(self, error: MoorageError) -> None:
        """Kill the process, and fail whatever it was doing with `error`."""
        if self.ended.done():
            return
        self.ended.set_result(error)
        self._child.kill()
        for pending in self._pending.values():
            if not pending.outcome.done():
                pending.outcome.set_result(error.event())
        for task in self._tasks:
            task.cancel()

    async def close(self, error: MoorageError) -> None:
        self.end(error)
        await self._child.close()

    async def _admitted(self) -> None:
        while not self._open.is_set():
            await self._open.wait()

    async def _run(self, task: Task, on_event: Callable[[Event], None] | None = None) -> Report:
        if self.ended.done():
            return self.ended.result().event()
        number = next(self._numbers)
        self._child.send((number, task))
        self._pending[number] = _Pending(on_event)
        return await self._outcome(number)

    async def _outcome(self, number: int) -> Report:
        try:
            return await self._pending[number].outcome
        except asyncio.CancelledError:
            self._child.send((number, Cancel()))
            raise
        finally:
            del self._pending[number]

    async def _listen(self) -> None:
        try:
            while True:
                batch = _BATCH.decode(await self._child.receive())
                self.silent_seconds = 0
                for number, report in batch:
                    self._deliver(number, report)
        except Exception as error:
            cause = error.cause if isinstance(error, MoorageError) else f"It sent nonsense: {error}."
            self.end(
                ChildCrashedError(
                    f"{self._subject} crashed. {cause}{self._suspects}",
                    "The next request loads the model again; the server's log has the runner's last lines.",
                    log=self._child.log_tail,
                )
            )

    def _deliver(self, number: int, report: Report) -> None:
        pending = self._pending.get(number)
        if pending is None or pending.outcome.done():
            return
        if isinstance(report, _OUTCOMES):
            pending.outcome.set_result(report)
        elif pending.on_event:
            pending.on_event(report)  # type: ignore[arg-type]  # what is no outcome is an event

    async def _watch(self) -> None:
        """Count beats, not clock time, so that a pause of the server itself is not blamed on the runner."""
        timeout = self.stall_timeout
        interval = pulse_seconds(timeout)
        while self.silent_seconds < timeout:
            await asyncio.sleep(interval)
            self.silent_seconds += interval
        self.end(
            ChildTimeoutError(
                f"{self._subject} made no progress for {timeout:g} s, and was ended.{self._suspects}",
                "The next request loads the model again. If it was only slow, raise `stall_timeout`.",
                log=self._child.log_tail,
            )
        )


def _expect(outcome: Report, kind: type[_O]) -> _O:
    if isinstance(outcome, Failed):
        raise raised(outcome)
    assert isinstance(outcome, kind)
    return outcome
