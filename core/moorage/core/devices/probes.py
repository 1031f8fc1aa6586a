"""Runs probes against a deadline, so that a driver that crashes or hangs costs no other its devices."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from moorage.core.devices.discovery import DISCOVER, Discovered, discover_all
from moorage.core.devices.matching import identity
from moorage.core.errors import ChildTimeoutError, MoorageError, Problem
from moorage.core.process.child import Child, with_log_tail
from moorage.core.process.context import ChildContext
from moorage.core.types.hardware import Discovery
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

_A = TypeVar("_A")
_R = TypeVar("_R")

TIMEOUT_REMEDY = (
    "It is tried again before each load. If the driver is only slow, raise `probe_timeout` under [backends]; "
    "if it is stuck, reboot."
)

_START_SECONDS = 60  # for Python to start on a busy machine, which is no fault of any driver
_SHORT_SECONDS = 5
_FULL_TRY_EVERY = 300


class Timeouts:
    """What hangs is always tried again, but must not hold up every load for the whole timeout.

    After two timeouts in a row it gets only a short try, and a full one every few minutes.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._in_a_row: Counter[Hashable] = Counter()
        self._last_full_try: dict[Hashable, float] = {}

    def seconds(self, subject: Hashable, full: float) -> float:
        return min(full, _SHORT_SECONDS) if self._is_short(subject) else full

    def record(self, subject: Hashable, *, timed_out: bool) -> None:
        if not self._is_short(subject):
            self._last_full_try[subject] = self._clock()
        self._in_a_row[subject] = self._in_a_row[subject] + 1 if timed_out else 0

    def _is_short(self, subject: Hashable) -> bool:
        return self._in_a_row[subject] >= 2 and self._clock() - self._last_full_try[subject] < _FULL_TRY_EVERY


async def run_probe(
    config: Config,
    function: Callable[[ChildContext, _A], _R],
    argument: _A,
    timeout_for: Callable[[str], float],
    environment: Mapping[str, str] | None = None,
) -> _R:
    """Call `function` in a child that must finish each step it reports within `timeout_for(step)` seconds.

    A deadline for each step is fair to a driver that compiles its kernels on first use, and still ends a
    hang. Any `MoorageError` gains the details `step`, which is empty if the first had not begun, and `log`:
    a runtime that cannot start says why only there, and then shows no devices.
    """
    step, seconds = "", float(_START_SECONDS)
    deadline = asyncio.timeout(seconds)

    def next_step(progress: Progress) -> None:
        nonlocal step, seconds
        if not deadline.expired():
            step, seconds = progress.status, timeout_for(progress.status)
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    child = await Child.spawn(config)
    try:
        async with deadline:
            return await child.call(function, argument, environment=environment, on_progress=next_step)
    except TimeoutError:
        failure: MoorageError = ChildTimeoutError(f"It gave no answer in {seconds:g} s.")
    except MoorageError as error:
        failure = error
    finally:
        await child.close()  # which also reads its log to the end
    failure.details.update(step=step, log=child.log_tail)
    raise failure


async def run_discovery(
    config: Config, ids: dict[str, str], timeouts: Timeouts, environment: Mapping[str, str] | None = None
) -> Discovered:
    """One probe asks every plugin. If one brings it down, the next asks all but that one. Adds to `ids`."""
    failures: dict[str, MoorageError] = {}
    begun: set[str] = set()

    def timeout_for(step: str) -> float:
        begun.add(step)
        return timeouts.seconds(step, config.backends.probe_timeout)

    while True:
        try:
            found = await run_probe(config, discover_all, ([*failures], ids), timeout_for, environment)
            break
        except MoorageError as error:
            step = str(error.details["step"])
            if not step or step in failures:
                return Discovered(problems=[_problem("The probe that lists devices", error)])
            failures[step] = error

    ids.update((identity(device), device.id) for device in found.devices)
    for step in begun:
        timeouts.record(step, timed_out=isinstance(failures.get(step), ChildTimeoutError))
    for step, failure in failures.items():
        hook, plugin = step.split(" ", 1)
        if hook == DISCOVER:
            problem = _problem(f'The search for devices by plugin "{plugin}"', failure)
            found.by_plugin[plugin] = Discovery(problems=(problem,))
        else:
            found.problems.append(_problem(f'The search for backends by plugin "{plugin}"', failure))
    return found


def _problem(subject: str, error: MoorageError) -> Problem:
    if isinstance(error, ChildTimeoutError):
        message = f"{subject} timed out, so what it would find is unknown. {error.cause}"
        return Problem(code="probe_timeout", message=message, remedy=TIMEOUT_REMEDY)
    remedy = "Reinstall the driver that it loads, or switch the plugin off with `disable` under [plugins]."
    return Problem(code="probe_crashed", message=f"{subject} crashed. {with_log_tail(error)}", remedy=remedy)
