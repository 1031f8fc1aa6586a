"""A reply as an iterator of events, made from a function that emits them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context

from msgspec import msgpack

from moorage.core.errors import Failed, MoorageError, UnavailableError, release_frames, unexpected
from moorage.core.logs import log
from moorage.core.types.events import Event, Finished, Heartbeat, Result
from moorage.core.types.units import MIB, format_bytes

Emit = Callable[[Event], None]
Outcome = Finished | Result
"""How a request ends well. One that does not raises."""

HEARTBEAT_SECONDS = 10.0

_FULL_BYTES = 4 * MIB
"""With this much unread, a producer that can wait does."""
_MOST_BYTES = 64 * MIB
"""A runner cannot wait, since its replies share each step. With this much unread, its reply is ended."""
_EVENT_BYTES = 128
_encode = msgpack.Encoder(enc_hook=lambda _: None).encode

_room: ContextVar[asyncio.Event | None] = ContextVar("room", default=None)
"""In a producer's task: set while its stream can take more."""


async def wait_for_room() -> None:
    """Call it between events, to keep pace with whoever reads what this task emits."""
    if (room := _room.get()) and not room.is_set():
        await room.wait()


class EventStream:
    """Implements `Reply`. It runs `produce` in a task and buffers, so a slow reader holds up nobody else."""

    def __init__(self, produce: Callable[[Emit], Awaitable[Outcome]]) -> None:
        self._events: deque[tuple[Event | Result, int]] = deque()
        self._unread_bytes = 0
        self._arrived, self._room = asyncio.Event(), asyncio.Event()
        self._room.set()
        self._quiet = True
        self._overflowed = False
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        context = copy_context()
        context.run(_room.set, self._room)
        self._task: asyncio.Future[Outcome] | None = context.run(asyncio.ensure_future, produce(self._put))
        self._task.add_done_callback(self._end)

    def __aiter__(self) -> "EventStream":
        return self

    async def __anext__(self) -> Event | Result:
        while not self._events:
            if self._task is None:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        event, size = self._events.popleft()
        self._unread_bytes -= size
        if self._unread_bytes < _FULL_BYTES:
            self._room.set()
        return event

    @property
    def ready(self) -> bool:
        return bool(self._events)

    @property
    def is_producing(self) -> bool:
        """False once it has ended, and while it waits for its reader."""
        return self._task is not None and self._room.is_set()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def aclose(self) -> None:
        self.close()
        if self._task:
            await asyncio.wait([self._task])

    def _put(self, event: Event) -> None:
        if self._task is None or self._overflowed:  # a plugin that was given up on may yet wake
            return
        if self._unread_bytes > _MOST_BYTES:
            self._overflowed = True
            self.close()
            return
        self._append(event, _EVENT_BYTES + len(_encode(event)))
        if self._unread_bytes >= _FULL_BYTES:
            self._room.clear()

    def _append(self, event: Event | Result, size: int = 0) -> None:
        self._events.append((event, size))
        self._unread_bytes += size
        self._arrived.set()
        self._quiet = False

    def _beat(self) -> None:
        if self._quiet and not self._events:
            self._append(Heartbeat())
        self._quiet = True
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

    def _end(self, task: asyncio.Future[Outcome]) -> None:
        self._heartbeat.cancel()
        self._task = None
        if self._overflowed:
            cause = f"The reply was ended, as {format_bytes(_MOST_BYTES)} of it had not been read."
            self._append(UnavailableError(cause, "Read the stream as it comes.").event())
        elif task.cancelled():
            self._append(UnavailableError("The request was cancelled.").event())
        else:
            self._append(_failure(error) if (error := task.exception()) else task.result())
            release_frames(error)


def _failure(error: BaseException) -> Failed:
    if isinstance(error, MoorageError):
        return error.event()
    log.error("request_raised", exc_info=error)
    return unexpected(error).event()
