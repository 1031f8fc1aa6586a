"""Shows how a download or a build is going, on standard error."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from rich import progress
from rich.console import Console

from moorage.plugins.llama.backends.install.compiling import Step
from moorage.sdk import Progress, Report, reporting
from moorage.sdk.packages import engine_source
from moorage.sdk.terminal import show_progress

_T = TypeVar("_T")


async def shown(work: Callable[[Report], Awaitable[_T]]) -> _T:
    """The result of `work`, whose progress is shown meanwhile."""
    results = []

    async def keep(report: Report) -> None:
        results.append(await work(report))

    await show_progress(reporting(keep))
    return results[0]


async def fetch_source() -> Path:
    """Fetch the engine's source on a thread, and follow it here."""
    loop = asyncio.get_running_loop()
    steps: asyncio.Queue[Progress | None] = asyncio.Queue()

    def report(step: Progress) -> None:
        if fetching.cancelled():
            raise asyncio.CancelledError  # or Ctrl-C would wait for the whole download
        loop.call_soon_threadsafe(steps.put_nowait, step)

    async def watch() -> AsyncIterator[Progress]:
        while step := await steps.get():
            yield step

    fetching: asyncio.Task[Path] = asyncio.create_task(asyncio.to_thread(engine_source, report=report))
    fetching.add_done_callback(lambda _: steps.put_nowait(None))
    await show_progress(watch())
    return await fetching


async def show_build(steps: AsyncIterator[Step]) -> None:
    """A bar on a terminal; elsewhere, a line for each tenth."""
    if not sys.stderr.isatty():
        await show_progress(Progress(status=f"{s.stage}: {s.percent // 10 * 10}%") async for s in steps)
        return
    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True)) as display:
        bar = display.add_task("", total=100)
        async for step in steps:
            display.update(bar, description=step.stage, completed=step.percent)
