"""Runs probes against a deadline, and decides how long one that keeps hanging is worth waiting for."""

import asyncio
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from moorage.core.children.context import ProbeContext
from moorage.core.children.pool import Children
from moorage.core.children.process import Child
from moorage.core.errors import ChildTimeoutError, MoorageError
from moorage.core.types.models import Progress

_A = TypeVar("_A")
_R = TypeVar("_R")

TIMEOUT_REMEDY = (
    "It is tried again before each load. If the driver is only slow, raise `probe_timeout` under [backends]; "
    "if it is stuck, reboot."
)

_START_SECONDS = 60  # for Python to start on a busy machine, which is no fault of any driver
_SHORT_SECONDS = 5
_FULL_TRY_EVERY = 300
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 400


async def run_probe(
    children: Children,
    function: Callable[[ProbeContext, _A], _R],
    argument: _A,
    allowance: Callable[[str], float],
    environment: Mapping[str, str] | None = None,
) -> _R:
    """Call `function` in a child that must finish each step within `allowance(step)` seconds.

    A deadline for each step is fair to a driver that compiles its kernels on first use, and still ends a
    hang. Any `MoorageError` gains the details `step`, which is empty if the first had not begun, and `log`:
    a runtime that cannot start says why only there, and then shows no devices.
    """
    step, seconds = "", float(_START_SECONDS)
    deadline = asyncio.timeout(seconds)

    def advance(progress: Progress) -> None:
        nonlocal step, seconds
        if not deadline.expired():
            step, seconds = progress.status, allowance(progress.status)
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    child = await Child.spawn(children.config)
    try:
        async with deadline:
            return await child.call(function, argument, environment=environment, on_progress=advance)
    except TimeoutError:
        failure: MoorageError = ChildTimeoutError(f"It gave no answer in {seconds:g} s.")
    except MoorageError as error:
        failure = error
    finally:
        await child.close()  # which also reads its log to the end
    failure.details.update(step=step, log=child.log_tail)
    raise failure


def last_words(error: MoorageError) -> str:
    """A failure's cause, and the end of the child's log, on one line."""
    lines = [line.strip() for line in str(error.details.get("log", "")).splitlines()]
    news = [line for line in lines if line and line not in error.cause][-_QUOTED_LINES:]
    quoted = f" Its log ends: {' | '.join(news)[-_QUOTED_CHARACTERS:]}" if news else ""
    return " ".join(error.cause.split()) + quoted


class Patience:
    """What hangs is always tried again, but must not hold up every load for the whole deadline.

    After two timeouts in a row it gets only a short try, and a full one every few minutes.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._timeouts: dict[Hashable, int] = {}
        self._last_full_try: dict[Hashable, float] = {}

    def allowance(self, subject: Hashable, full: float) -> float:
        return min(full, _SHORT_SECONDS) if self._is_short(subject) else full

    def timed_out(self, subject: Hashable) -> None:
        if not self._is_short(subject):
            self._last_full_try[subject] = self._clock()
        self._timeouts[subject] = self._timeouts.get(subject, 0) + 1

    def answered(self, subject: Hashable) -> None:
        self._timeouts.pop(subject, None)

    def _is_short(self, subject: Hashable) -> bool:
        repeated = self._timeouts.get(subject, 0) >= 2
        return repeated and self._clock() - self._last_full_try[subject] < _FULL_TRY_EVERY
