"""Between the two forms of a reply: a function that emits events, and an iterator of them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from moorage.core.errors import Failed, MoorageError, UnavailableError, unexpected
from moorage.core.logs import log
from moorage.core.types.events import Event, Finished, Heartbeat, Result

Emit = Callable[[Event], None]
Outcome = Finished | Result
"""How a request ends well. One that does not raises."""

HEARTBEAT_SECONDS = 10.0


class EventStream:
    """Implements `Reply`. It runs `produce` in a task and buffers, so a slow reader holds up nobody else."""

    def __init__(self, produce: Callable[[Emit], Awaitable[Outcome]]) -> None:
        self._events: deque[Event | Result] = deque()
        self._arrived = asyncio.Event()
        self._quiet = True
        self._ended = False
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self._task = asyncio.ensure_future(produce(self._put))
        self._task.add_done_callback(self._end)

    def __aiter__(self) -> "EventStream":
        return self

    async def __anext__(self) -> Event | Result:
        while not self._events:
            if self._ended:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        return self._events.popleft()

    @property
    def ready(self) -> bool:
        return bool(self._events)

    def close(self) -> None:
        self._task.cancel()

    async def aclose(self) -> None:
        self.close()
        await asyncio.wait([self._task])

    def _put(self, event: Event | Result) -> None:
        self._events.append(event)
        self._arrived.set()
        self._quiet = False

    def _beat(self) -> None:
        if self._quiet:
            self._put(Heartbeat())
        self._quiet = True
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

    def _end(self, task: asyncio.Future[Outcome]) -> None:
        self._heartbeat.cancel()
        self._ended = True
        try:
            self._put(task.result())
        except asyncio.CancelledError:
            self._put(UnavailableError("The request was cancelled.").event())
        except MoorageError as error:
            self._put(error.event())
        except Exception as error:
            log.error("request_raised", exc_info=error)
            self._put(unexpected(error).event())


async def emit_all(events: AsyncIterator[Event | Result], emit: Emit) -> Outcome:
    """Emit a plugin's events, and return the last. It runs to its end first, so its own clean-up does too."""
    last = None
    try:
        async for event in events:
            if isinstance(event, Finished | Result | Failed):
                last = event
            else:
                emit(event)
    finally:
        if aclose := getattr(events, "aclose", None):
            await aclose()
    if last is None:
        raise TypeError("its events ended with no Finished, Result or Failed")
    if isinstance(last, Failed):
        raise last.error()
    return last
