"""Shows how a download or a build is going, on standard error."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from rich import progress
from rich.console import Console

from moorage.plugins.llama.backends.install.compiling import Step
from moorage.sdk import Progress, Report, reporting
from moorage.sdk.terminal import show_progress

_T = TypeVar("_T")


async def shown(work: Callable[[Report], Awaitable[_T]]) -> _T:
    """The result of `work`, whose progress is shown meanwhile."""
    results = []

    async def keep(report: Report) -> None:
        results.append(await work(report))

    await show_progress(reporting(keep))
    return results[0]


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
