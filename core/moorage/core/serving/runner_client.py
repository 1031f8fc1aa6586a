"""The server's side of a runner: tasks out, reports back, and a watch for silence."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from itertools import count
from typing import Any, get_args

from msgspec import Raw, msgpack

from moorage.core.errors import (
    ChildCrashedError,
    ChildTimeoutError,
    Failed,
    MoorageError,
    OverloadedError,
    UnavailableError,
)
from moorage.core.placement.plans import LoadPlan
from moorage.core.process.child import Child, raised
from moorage.core.runner import protocol
from moorage.core.runner.watchdog import heartbeat_seconds
from moorage.core.serving.streams import Emit
from moorage.core.types.events import Event, Finished, Result, Started, Warned
from moorage.core.types.placement import Placement
from moorage.core.types.requests import EmbedRequest, Request, RerankRequest

_BATCH: msgpack.Decoder[protocol.Batch] = msgpack.Decoder(protocol.Batch)
_OUTCOMES = get_args(protocol.Outcome)
_REMOTE_START_SECONDS = 1.0


class RunnerClient:
    """Has a child load a model, and then takes it over."""

    def __init__(self, child: Child, plan: LoadPlan, environment: Mapping[str, str]) -> None:
        child.begin("moorage.core.runner.main", "run_model", plan, environment)
        self.pid = child.pid
        self.stall_timeout = child.config.server.stall_timeout
        self.silent_seconds = -child.config.backends.probe_timeout  # it cannot beat until it has started
        self.ended: asyncio.Future[MoorageError] = asyncio.Future()
        self.on_outgrown: Callable[[int], object] = lambda _: None
        """Is given the context that the running replies need. It must have `Answered` sent, in the end."""
        self.on_occupancy: Callable[[protocol.Occupancy], object] = lambda _: None
        self.on_cached: Callable[[int], object] = lambda _: None
        self._child = child
        self._name = plan.model.name
        self._remote = ", ".join(f"{d.id} ({d.name})" for d in plan.devices if d.kind == "remote")
        self._numbers = count(protocol.LOAD + 1)
        self._pending: dict[int, tuple[asyncio.Future[Any], Emit | None]] = {}
        self._pending[protocol.LOAD] = asyncio.Future(), None
        self._pauses = 0
        self._resumed = asyncio.Event()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]

    async def loaded(self) -> protocol.Measured:
        measured: protocol.Measured = await self._outcome(protocol.LOAD)
        return measured

    async def submit(self, request: Request, name: int, priority: int, emit: Emit) -> Result:
        """Run any request but one to generate. Cancelling the call cancels the task."""
        await self._unpaused()
        task = (
            protocol.Encode(request, priority)
            if isinstance(request, EmbedRequest | RerankRequest)
            else request
        )
        if isinstance(task, protocol.Encode | protocol.TokenizerTask):
            result: Result = await self._run(task, name)
            return result
        answer = await self._run(protocol.PluginTask(request.kind, Raw(msgpack.encode(request))), name, emit)
        return msgpack.decode(answer.result, type=request.result_type)

    async def generate(self, task: protocol.Generate, name: int, emit: Emit) -> Finished | protocol.Outgrown:
        """A machine that was lost while its model stood idle shows only when the runner next computes.

        So on remote devices `Started` is held back a little, and until then the request can be served anew.
        """
        held: dict[asyncio.TimerHandle, Started] = {}

        def release(to: Emit = emit) -> None:
            while held:
                timer, started = held.popitem()
                timer.cancel()
                to(started)

        def delay_start(event: Event) -> None:
            if isinstance(event, Started):
                held[asyncio.get_running_loop().call_later(_REMOTE_START_SECONDS, release)] = event
                return
            if not isinstance(event, Warned):
                release()
            emit(event)

        await self._unpaused()
        on_event = delay_start if self._remote else emit
        try:
            outcome: Finished | protocol.Outgrown = await self._run(task, name, on_event)
            release()
        finally:
            release(to=lambda _: None)
        return outcome

    async def measure(self, task: protocol.Chore) -> Placement:
        """Never held back by a pause."""
        measured: protocol.Measured = await self._run(task)
        return measured.placement

    @asynccontextmanager
    async def paused(self, seconds: float = math.inf) -> AsyncIterator[None]:
        """Hold new tasks back for the length of the block, which begins once the running ones have ended."""
        self._pauses += 1
        self._resumed.clear()
        try:
            running = [outcome for outcome, _ in self._pending.values()]
            if running and (await asyncio.wait(running, timeout=None if math.isinf(seconds) else seconds))[1]:
                raise OverloadedError(
                    f"The context must grow, and other replies kept it busy for {seconds:g} s.",
                    "Try again, or give the model a larger `context` from the start.",
                    retry_after=5,
                )
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._resumed.set()

    def stop(self, error: MoorageError) -> None:
        """Kill the process, and fail whatever it was doing with `error`."""
        if not self.ended.done():
            self.ended.set_result(error)
            self._child.kill()
            for number in self._pending:
                self._deliver(number, error.event())
            for task in self._tasks:
                task.cancel()

    async def close(self) -> None:
        self.stop(UnavailableError("The load was given up."))
        await self._child.close()

    async def _unpaused(self) -> None:
        while self._pauses:
            await self._resumed.wait()

    async def _run(self, task: object, name: int = protocol.FIRST_NAME, emit: Emit | None = None) -> Any:
        if self.ended.done():
            raise self.ended.result().event().error()
        number = next(self._numbers)
        self._child.send((number, name, task))
        self._pending[number] = asyncio.Future(), emit
        return await self._outcome(number)

    async def _outcome(self, number: int) -> Any:
        try:
            outcome = await self._pending[number][0]
        except asyncio.CancelledError:
            self._child.send((number, protocol.FIRST_NAME, protocol.Cancel()))
            raise
        finally:
            del self._pending[number]
        if isinstance(outcome, Failed):
            raise raised(outcome)
        return outcome

    def _deliver(self, number: int, report: Any) -> None:
        if number == protocol.LOAD and isinstance(report, protocol.Outgrown):
            self.on_outgrown(report.context)
            return
        if isinstance(report, protocol.Cached):
            self.on_cached(report.size)
            return
        if isinstance(report, protocol.Occupancy):
            self.on_occupancy(report)
            return
        outcome, emit = self._pending.get(number, (None, None))
        if outcome is None or outcome.done():
            return
        if isinstance(report, _OUTCOMES):
            outcome.set_result(report)
        elif emit:
            emit(report)

    async def _listen(self) -> None:
        try:
            while True:
                batch = _BATCH.decode(await self._child.receive())
                self.silent_seconds = 0
                for number, report in batch:
                    self._deliver(number, report)
        except Exception as error:
            cause = error.cause if isinstance(error, MoorageError) else f"It sent nonsense: {error}."
            advice = "; the server's log has the runner's last lines."
            self._lost(ChildCrashedError, f"crashed. {cause}", advice)

    async def _watch(self) -> None:
        """Count heartbeats, not clock time, so that a pause of the server is not blamed on the runner."""
        interval = heartbeat_seconds(self.stall_timeout)
        while self.silent_seconds < self.stall_timeout:
            await asyncio.sleep(interval)
            self.silent_seconds += interval
        cause = f"made no progress for {self.stall_timeout:g} s, and was ended."
        self._lost(ChildTimeoutError, cause, ". If it was only slow, raise `stall_timeout`.")

    def _lost(self, kind: type[MoorageError], what: str, advice: str) -> None:
        suspects = self._remote and f" It was using {self._remote}, which may be lost."
        cause = f'The runner of model "{self._name}" {what}{suspects}'
        self.stop(kind(cause, f"The next request loads the model again{advice}", log=self._child.log_tail))
