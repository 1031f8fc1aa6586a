"""Terminal output that commands share."""

import re
import shlex
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar

import msgspec

from moorage.core.logs import set_log_level
from moorage.sdk import Kernel, Progress, format_bytes

__all__ = [
    "agrees",
    "confirm",
    "describe_kernels",
    "format_table",
    "print_json",
    "print_table",
    "printable",
    "set_log_level",
    "shell_command",
    "show_progress",
]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ask: ContextVar[Callable[[str], bool] | None] = ContextVar("ask", default=None)


def printable(text: str) -> str:
    """Text that a model or a stranger wrote, without the control characters that would drive a terminal."""
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))


def shell_command(*words: str) -> str:
    """A command as it must be typed on this system. Windows knows no single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def print_json(value: object) -> None:
    """Print a value as indented JSON, as `--json` does."""
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Plain aligned columns, never wrapped or cut, so that a name can be copied or piped."""
    print(*format_table([headings, *rows]), sep="\n")


def format_table(rows: Sequence[Sequence[str]], gap: int = 3) -> list[str]:
    """The lines of a table whose columns are aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(" " * gap).join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_kernels(kernels: Sequence[Kernel]) -> list[str]:
    """A line for each group, as in `Moorage's (avx2): Q4_K, Q6_K`."""
    groups: dict[str, list[str]] = {}
    for kernel in kernels:
        owner = "Moorage's" if kernel.by == "moorage" else "the engine's"
        groups.setdefault(f"{owner} ({kernel.detail})", []).append(kernel.work)
    return [f"{group}: {', '.join(work)}" for group, work in groups.items()]


def agrees(question: str) -> bool:
    """Ask for a yes or a no. It blocks the event loop until there is an answer. Ctrl-C keeps its meaning."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print(question, end=" [y/N] ", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, handler)
        signal.raise_signal(signal.SIGINT)
        return False
    finally:
        signal.signal(signal.SIGINT, handler)


def confirm(question: str) -> bool:
    """Whether a long task may go on, as the person says who follows it with `show_progress` in this process.

    It is true where there is nobody to ask, as in a server or a script. Added in 0.3.
    """
    ask = _ask.get()
    return ask is None or ask(question)


async def show_progress(steps: AsyncIterator[Progress]) -> None:
    """Follow a long task on standard error: bars on a terminal, and a line for each step elsewhere."""
    await (_show_bars if sys.stderr.isatty() else _show_lines)(steps)


async def _show_lines(steps: AsyncIterator[Progress]) -> None:
    seen = set()
    async for step in steps:
        if (step.status, step.digest) not in seen:
            seen.add((step.status, step.digest))
            print(step.status + (f" ({format_bytes(step.total)})" if step.total else ""), file=sys.stderr)


async def _show_bars(steps: AsyncIterator[Progress]) -> None:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bars: dict[str, progress.TaskID] = {}
    display = progress.Progress(*columns, console=Console(stderr=True))

    def ask(question: str) -> bool:
        display.stop()
        try:
            return agrees(question)
        finally:
            display.start()

    asking = _ask.set(ask if sys.stdin.isatty() else None)
    try:
        with display:
            async for step in steps:
                key = step.digest or step.status
                if key not in bars:
                    bars[key] = display.add_task(step.status, total=step.total, visible=bool(step.total))
                    if not step.total:
                        display.console.print(step.status, markup=False, highlight=False)
                display.update(bars[key], description=step.status, completed=step.completed, total=step.total)
    finally:
        _ask.reset(asking)
