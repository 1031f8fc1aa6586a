"""Runs a plugin's coroutine in a task of its own, so that a plugin that hangs costs only its request."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from moorage.core.errors import Failed, MoorageError, describe
from moorage.core.logs import log
from moorage.core.serving.streams import Emit, Outcome, wait_for_room
from moorage.core.types.events import Event, Finished, Result

_T = TypeVar("_T")
_PluginEvents = AsyncIterator[Event | Result]

_CLEANUP_SECONDS = 1
"""How long a request waits for a plugin to clean up. After that, the clean-up goes on by itself."""
_LONGEST_CLEANUP_SECONDS = 60

_abandoned: set[asyncio.Future[Any]] = set()


class StalledError(Exception):
    """A plugin has made no progress in the time that it was given."""


async def run_contained(work: Awaitable[_T], seconds: float) -> _T:
    task = asyncio.ensure_future(work)
    try:
        await _wait([task], seconds, lambda: False)
        return task.result()
    finally:
        await _cancel(task)
        del task  # its exception's traceback has this frame, and that would make a cycle


class Relay:
    """Emits a plugin's events, at the pace of their reader."""

    def __init__(self, emit: Emit, seconds: float, is_excused: Callable[[], bool] = lambda: False) -> None:
        """The plugin may be silent for `seconds`, not counting the time while it `is_excused`."""
        self._emit, self._seconds, self._is_excused = emit, seconds, is_excused
        self._last: Outcome | Failed | None = None
        self._emitted = self._blocked = False
        self._over: asyncio.Future[None] = asyncio.Future()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, answer: _PluginEvents | Awaitable[_PluginEvents | None]) -> Outcome | None:
        """Return the last event, or None if an awaited `answer` has none to give."""
        task = asyncio.ensure_future(self._follow(answer))
        try:
            await _wait([task, self._over], self._seconds, self._has_progressed)
            if task.done() and not task.result():
                return None
        finally:
            if self._timer:
                self._timer.cancel()
            if isinstance(self._last, Outcome):
                _abandon(task)
            else:
                await _cancel(task)
            del task  # as above
        if self._last is None:
            raise TypeError("its events ended with no Finished, Result or Failed")
        if isinstance(self._last, Failed):
            raise self._last.error()
        return self._last

    def stop(self, error: MoorageError) -> None:
        """Have `run` raise `error`, unless the reply is complete."""
        if not isinstance(self._last, Outcome):
            self._last = error.event()
        self._end()

    def _end(self) -> None:
        if not self._over.done():
            self._over.set_result(None)

    async def _follow(self, answer: _PluginEvents | Awaitable[_PluginEvents | None]) -> bool:
        events = await answer if inspect.isawaitable(answer) else answer
        if events is None:
            return False
        try:
            async for event in events:
                if self._over.done():
                    break
                if isinstance(event, Finished | Result):
                    self._last = event
                    self._timer = asyncio.get_running_loop().call_later(_CLEANUP_SECONDS, self._end)
                elif isinstance(event, Failed):
                    self._last = event
                else:
                    self._emit(event)
                    self._emitted = self._blocked = True
                    await wait_for_room()
                    self._blocked = False
        finally:
            if aclose := getattr(events, "aclose", None):
                await aclose()
        return True

    def _has_progressed(self) -> bool:
        emitted, self._emitted = self._emitted, False
        return emitted or self._blocked or self._is_excused()


async def _wait(
    futures: list[asyncio.Future[Any]], seconds: float, has_progressed: Callable[[], bool]
) -> None:
    """Wait for the first. It counts intervals, so that a pause of the server is not blamed on a plugin."""
    interval, silent = None if math.isinf(seconds) else min(1.0, seconds / 10), 0.0
    while not (await asyncio.wait(futures, timeout=interval, return_when=asyncio.FIRST_COMPLETED))[0]:
        silent = 0 if has_progressed() else silent + (interval or 0)
        if silent >= seconds:
            raise StalledError(f"it made no progress for {seconds:g} s (`stall_timeout`).")


async def _cancel(task: asyncio.Future[Any]) -> None:
    if task.cancel():
        _abandon(task)
        await asyncio.wait([task], timeout=_CLEANUP_SECONDS)


def _abandon(task: asyncio.Future[Any]) -> None:
    """Leave a task to end by itself. One that takes too long is cancelled."""
    if task.done():
        return

    def forget(task: asyncio.Future[Any]) -> None:
        timer.cancel()
        _abandoned.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("cleanup_failed", error=describe(error))

    timer = asyncio.get_running_loop().call_later(_LONGEST_CLEANUP_SECONDS, task.cancel)
    _abandoned.add(task)
    task.add_done_callback(forget)
