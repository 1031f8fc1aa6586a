"""Shares one download among everyone who asks for the same model."""

import asyncio
from collections.abc import AsyncIterator, Callable

from moorage.core.errors import MoorageError
from moorage.core.types.models import Progress


class _Fetch:
    """Keeps the latest report of each step, so that a late or slow reader misses none of them."""

    def __init__(self, source: AsyncIterator[Progress]) -> None:
        self.readers = 0
        self.failure: MoorageError | None = None
        self._steps: dict[str, Progress] = {}
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._follow(source))
        self.task.add_done_callback(lambda _: self._changed.set())

    async def read(self) -> AsyncIterator[Progress]:
        seen: dict[str, Progress] = {}
        while True:
            changed, finished = self._changed, self.task.done()
            for step, progress in list(self._steps.items()):
                if seen.get(step) is not progress:
                    seen[step] = progress
                    yield progress
            if finished:
                if self.failure:
                    raise self.failure
                self.task.result()
                return
            await changed.wait()

    async def _follow(self, source: AsyncIterator[Progress]) -> None:
        async for progress in source:
            self._steps[progress.digest or progress.status] = progress
            self._changed.set()
            self._changed = asyncio.Event()


class Fetches:
    def __init__(self) -> None:
        self._running: dict[str, _Fetch] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._running

    def fail(self, error: MoorageError) -> None:
        """Stop every fetch, and tell its readers why. What it has downloaded is kept for the next."""
        for fetch in self._running.values():
            if fetch.task.cancel():
                fetch.failure = error

    async def join(self, key: str, start: Callable[[], AsyncIterator[Progress]]) -> AsyncIterator[Progress]:
        """Follow the fetch of `key`, starting it if need be. It stops when its last reader leaves."""
        fetch = self._running.get(key) or self._running.setdefault(key, _Fetch(start()))
        fetch.readers += 1
        try:
            async for progress in fetch.read():
                yield progress
        finally:
            fetch.readers -= 1
            if not fetch.readers:
                del self._running[key]
                fetch.task.cancel()
                await asyncio.wait([fetch.task])
