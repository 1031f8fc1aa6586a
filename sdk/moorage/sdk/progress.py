"""Lets a long task be a plain coroutine that reports as it goes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from moorage.sdk import Progress

Report = Callable[[Progress], None]


async def reporting(work: Callable[[Report], Coroutine[Any, Any, None]]) -> AsyncIterator[Progress]:
    """Run `work`, yield what it reports, and raise what it raises. Closing the iterator cancels it."""
    steps: asyncio.Queue[Progress | None] = asyncio.Queue()
    task = asyncio.create_task(work(steps.put_nowait))
    task.add_done_callback(lambda _: steps.put_nowait(None))
    try:
        while step := await steps.get():
            yield step
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)  # its locks and files are let go by now
