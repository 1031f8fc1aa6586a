"""Runs each proof in a probe of its own, keeps the verdicts, and knows when one is out of date."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct

from moorage.core.children.pool import Children
from moorage.core.errors import ChildCrashedError, ChildTimeoutError, MoorageError, Problem
from moorage.core.inventory.matching import identity
from moorage.core.inventory.probing import TIMEOUT_REMEDY, Patience, last_words, run_probe
from moorage.core.inventory.proof import OPENING, Attempt, prove
from moorage.core.types.engine import EngineDevice
from moorage.core.types.hardware import Symptom

Key = tuple[str, str]

_LONGEST_PAUSE = 60
_REMEDIES = {
    "wrong_result": "The device, driver or build is faulty. Undo any overclocking; update the driver.",
    "device_not_shown": "The backend may need a newer driver than the one installed.",
}


class Verdict(Struct, frozen=True, kw_only=True):
    problem: Problem | None = None
    shown: tuple[EngineDevice, ...] = ()
    stamp: object
    """The backend and device as they were when tried."""
    reached_at: float
    failures: int = 0
    """How many tries in a row have failed, or shown no device."""


class Verdicts:
    def __init__(self, children: Children, clock: Callable[[], float] = time.monotonic) -> None:
        self._children = children
        self._clock = clock
        self._verdicts: dict[Key, Verdict] = {}
        self._patience = Patience(clock)
        self._room = asyncio.Semaphore(max(4, os.cpu_count() or 1))

    def keep_only(self, keys: Collection[Key]) -> None:
        """Forget the rest, so that a device or backend that comes back must prove itself again."""
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if key in keys}

    def forget(self, backends: Collection[str]) -> None:
        self.keep_only([key for key in self._verdicts if key[0] not in backends])

    def standing(self, attempt: Attempt) -> Verdict | None:
        """The last verdict, unless something has changed or a failure has earned another try."""
        verdict = self._verdicts.get(key_of(attempt))
        if verdict is None or verdict.stamp != _stamp(attempt):
            return None
        if not verdict.failures:
            return verdict
        if verdict.problem and verdict.problem.code == "probe_timeout":
            return None  # a timeout says nothing about the device
        pause = min(2 ** (verdict.failures - 1), _LONGEST_PAUSE)
        return verdict if self._clock() - verdict.reached_at < pause else None

    async def reach(
        self, attempt: Attempt, seconds: float, environment: Mapping[str, str], symptoms: Sequence[Symptom]
    ) -> Verdict:
        key, stamp = key_of(attempt), _stamp(attempt)
        before = self._verdicts.get(key)
        if before is None or before.stamp != stamp:
            before = None
            self._patience.answered(key)
        allowance = self._patience.allowance(key, seconds)
        shown: list[EngineDevice] = []
        problem = None
        try:
            async with self._room:
                shown = await run_probe(self._children, prove, attempt, lambda _: allowance, environment)
        except MoorageError as error:
            problem = explain(error, attempt, symptoms)
        failures = 0 if shown else 1 + (before.failures if before else 0)
        verdict = Verdict(
            problem=problem, shown=tuple(shown), stamp=stamp, reached_at=self._clock(), failures=failures
        )
        if problem and problem.code == "probe_timeout":
            self._patience.timed_out(key)
        else:
            self._patience.answered(key)
        self._verdicts[key] = verdict
        return verdict


def key_of(attempt: Attempt) -> Key:
    return attempt.backend.name, identity(attempt.device) if attempt.device else ""


def explain(error: MoorageError, attempt: Attempt, symptoms: Sequence[Symptom]) -> Problem:
    """Turn a failed proof into a cause and a remedy."""
    backend, device = attempt.backend, attempt.device
    step = error.details.get("step") or "starting its probe"
    rebuild = (device and device.setup) or "Build or install the backend again."
    subject = f'Backend "{backend.name}" failed' + (f" on {device.id} ({device.name})" if device else "")
    if isinstance(error, ChildTimeoutError):
        message = f"{subject} while {step}. {error.cause}"
        return Problem(code="probe_timeout", message=message, remedy=TIMEOUT_REMEDY)
    evidence = f"{error.cause}\n{error.details.get('log', '')}"
    if symptom := next((symptom for symptom in symptoms if symptom.text in evidence), None):
        message = f'{subject}: {symptom.meaning} ("{symptom.text}").'
        return Problem(code=symptom.code, message=message, remedy=symptom.remedy or rebuild)
    if isinstance(error, ChildCrashedError):
        return Problem(
            code="probe_crashed", message=f"{subject} while {step}. {last_words(error)}", remedy=rebuild
        )
    code = str(error.details.get("problem", "backend_failed"))
    if step == OPENING:  # no device is to blame, so all of them share one problem
        subject = f'Backend "{backend.name}" cannot be opened'
    remedy = error.remedy or f"{_REMEDIES.get(code, '')} {rebuild}".strip()
    cause = last_words(error) if code == "device_not_shown" else error.cause
    if device and device.kind == "remote" and code in ("device_not_shown", "driver_unusable"):
        cause, remedy = error.cause, "Check that its machine is reachable, and read the log there."
    return Problem(code=code, message=f"{subject}. {cause}", remedy=remedy)


def _stamp(attempt: Attempt) -> object:
    backend, device = attempt.backend, attempt.device
    files = (backend.engine, backend.path, backend.fingerprint, backend.details)
    return files, device and (device.architecture, device.details)
