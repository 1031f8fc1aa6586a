"""The events of one reply, buffered so that a slow reader holds up nobody else."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from moorage.core.errors import Failed, MoorageError, UnavailableError
from moorage.core.logs import log
from moorage.core.registry import unexpected
from moorage.core.types.events import Event, Finished, Heartbeat

HEARTBEAT_SECONDS = 10.0


class ReplyStream:
    """Runs `produce`, which emits the reply's events and returns the last."""

    def __init__(self, produce: Callable[[Callable[[Event], None]], Awaitable[Finished]]) -> None:
        self._events: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._quiet = True
        self._heart = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self._task = asyncio.ensure_future(produce(self._put))
        self._task.add_done_callback(self._end)
        self._ended = False

    def __aiter__(self) -> "ReplyStream":
        return self

    async def __anext__(self) -> Event:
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

    def _put(self, event: Event) -> None:
        self._events.append(event)
        self._arrived.set()
        self._quiet = False

    def _beat(self) -> None:
        if self._quiet:
            self._put(Heartbeat())
        self._quiet = True
        self._heart = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

    def _end(self, task: asyncio.Future[Finished]) -> None:
        self._heart.cancel()
        self._put(_terminal(task))
        self._ended = True


def _terminal(task: asyncio.Future[Finished]) -> Finished | Failed:
    if task.cancelled():
        return UnavailableError("The request was cancelled.").event()
    error = task.exception()
    if error is None:
        return task.result()
    if isinstance(error, MoorageError):
        return error.event()
    log.error("request_raised", exc_info=error)
    return unexpected(error).event()
