"""Lets a long task be a plain coroutine that reports as it goes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from moorage.core.types.models import Progress

Report = Callable[[Progress], None]
"""The function that a long task calls with each `Progress`."""


async def reporting(work: Callable[[Report], Coroutine[Any, Any, object]]) -> AsyncIterator[Progress]:
    """Run `work`, yield what it reports, and raise what it raises. Closing the iterator cancels it.

    A reader that falls behind gets only the latest report of each step.
    """
    unread: dict[str, Progress] = {}
    changed = asyncio.Event()

    def report(progress: Progress) -> None:
        unread[progress.digest or progress.status] = progress
        changed.set()

    task = asyncio.create_task(work(report))
    task.add_done_callback(lambda _: changed.set())
    try:
        while unread or not task.done():
            await changed.wait()
            changed.clear()
            while unread:
                yield unread.pop(next(iter(unread)))
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)  # its locks and files are let go by now
