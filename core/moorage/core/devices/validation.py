"""Validates every backend on every device that it claims or shows, and knows when a result is out of date."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct, structs

from moorage.core.devices.discovery import Discovered
from moorage.core.devices.matching import claim_id, environment_for, identity, same
from moorage.core.devices.probes import TIMEOUT_REMEDY, Timeouts, run_probe
from moorage.core.devices.proof import OPENING, prove
from moorage.core.errors import ChildCrashedError, ChildTimeoutError, MoorageError, Problem
from moorage.core.process.child import with_log_tail
from moorage.core.scheduler import backoff_seconds
from moorage.core.types.engine import EngineDevice
from moorage.core.types.hardware import Backend, Device, Discovery, Symptom, has_fault
from moorage.core.types.settings import Config
from moorage.core.types.units import GIB

_LONGEST_BACKOFF = 60
_COMPILING_TIMEOUTS = 30
_LARGEST_CONTEXT = GIB  # more than this was taken by some other program
_REMEDIES = {
    "wrong_result": "The device, driver or build is faulty. Undo any overclocking; update the driver.",
    "device_not_shown": "The backend may need a newer driver than the one installed.",
}


class ValidationResult(Struct, frozen=True):
    """How one backend fared on one device, or (with no device) at being opened."""

    backend: str
    device: str | None
    problem: Problem | None = None
    shown: tuple[EngineDevice, ...] = ()
    fingerprint: object = None
    """The backend and the device as they were when tried."""
    tried_at: float = 0
    failures: int = 0
    """How many tries in a row have failed, or shown no device."""
    context_bytes: int = 0


class Validator:
    def __init__(self, ids: dict[str, str], clock: Callable[[], float] = time.monotonic) -> None:
        self._ids = ids
        self._clock = clock
        self._results: dict[tuple[str, str], ValidationResult] = {}
        self._used: set[tuple[str, str]] = set()
        self._timeouts = Timeouts(clock)
        self._probes = asyncio.Semaphore(max(4, os.cpu_count() or 1))
        self._turns: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        """One probe at a time on a device, or each would count the other's context as its own."""

    def forget(self, backends: Collection[str]) -> None:
        self._results = {key: each for key, each in self._results.items() if each.backend not in backends}

    async def validate_all(self, config: Config, found: Discovered) -> list[ValidationResult]:
        """Devices that only an engine shows are added to `found`."""
        self._used.clear()
        results = await asyncio.gather(*(self._validate_backend(config, found, b) for b in found.backends))
        # A device or a backend that goes and comes back must prove itself again.
        self._results = {key: self._results[key] for key in self._used}
        return [result for of_backend in results for result in of_backend]

    async def _validate_backend(
        self, config: Config, found: Discovered, backend: Backend
    ) -> list[ValidationResult]:
        devices = [device for device in found.devices if device.id in backend.devices]
        if fault := next((problem for problem in backend.problems if problem.severity == "fault"), None):
            return [ValidationResult(backend.name, d.id, fault) for d in devices if worth_trying(d)]
        if not backend.devices:
            if found.finder_problems(backend):
                return []  # its own provider has said why it has no devices, and must not be gone around
            listing = await self._validate(config, found, backend, None)
            if listing.problem:
                return [listing]
            devices = self._adopt(found, listing.shown)
        tries = (self._validate(config, found, backend, d) for d in devices if worth_trying(d))
        return list(await asyncio.gather(*tries))

    async def _validate(
        self, config: Config, found: Discovered, backend: Backend, device: Device | None
    ) -> ValidationResult:
        device_id = device.id if device else None
        if device_id in backend.refusals:
            return ValidationResult(backend.name, device_id, backend.refusals[device_id])
        key = backend.name, identity(device) if device else ""
        files = (backend.engine, backend.path, backend.fingerprint, backend.details)
        fingerprint = files, device and (device.architecture, device.details)
        self._used.add(key)
        last = self._results.get(key)
        if last is None or last.fingerprint != fingerprint:
            last = None
            self._timeouts.record(key, timed_out=False)
        elif self._still_holds(last, found):
            return last

        patience = _COMPILING_TIMEOUTS if device_id in backend.compiles_for else 1
        seconds = self._timeouts.seconds(key, patience * config.backends.probe_timeout)
        environment = environment_for([device], found.devices) if device else {}
        shown, problem = [], None
        try:
            async with self._turns[device_id or backend.name], self._probes:
                shown = await run_probe(config, prove, (backend, device), lambda _: seconds, environment)
        except MoorageError as error:
            provider = found.by_plugin.get(device.provider if device else "", Discovery())
            problem = explain(error, backend, device, provider.symptoms)
        self._timeouts.record(key, timed_out=problem is not None and problem.code == "probe_timeout")
        failures = 0 if shown else 1 + (last.failures if last else 0)
        context = _context_bytes(device, shown[0]) if device and shown else 0
        self._results[key] = ValidationResult(
            backend.name, device_id, problem, tuple(shown), fingerprint, self._clock(), failures, context
        )
        return self._results[key]

    def _still_holds(self, result: ValidationResult, found: Discovered) -> bool:
        if result.problem and result.problem.code == "probe_timeout":
            return False  # a timeout says nothing about the device
        if result.failures:
            return self._clock() - result.tried_at < backoff_seconds(result.failures, _LONGEST_BACKOFF)
        # Only the engine can say what is free on a device that has no provider, so it is asked each time.
        return bool(result.device) or all(any(same(s, d) for d in found.provided) for s in result.shown)

    def _adopt(self, found: Discovered, shown_devices: Sequence[EngineDevice]) -> list[Device]:
        """The discovered devices among those shown, and a new one for each that nobody has seen."""
        adopted: dict[str, Device] = {}
        for shown in (shown for shown in shown_devices if (shown.pci or "").lower() not in found.hidden):
            device = next((known for known in found.devices if same(shown, known)), None)
            if device is None:
                shared = ("name", "kind", "total_bytes", "free_bytes", "uuid", "handle", "working_set")
                facts = {name: getattr(shown, name) for name in shared}
                device = Device(id=f"{shown.family or 'gpu'}:0", pci=shown.pci and shown.pci.lower(), **facts)
                device = structs.replace(device, id=claim_id(device, self._ids))
                found.unprovided.append(device)
            adopted[device.id] = device
        return list(adopted.values())


def _context_bytes(device: Device, proved: EngineDevice) -> int:
    """What the proof's process held when it had finished. An engine's own figure already allows for that."""
    if device.kind != "discrete" or not device.provider or not proved.total_bytes:
        return 0
    return min(max(device.free_bytes - proved.free_bytes, 0), _LARGEST_CONTEXT)


def worth_trying(device: Device) -> bool:
    """Whether its provider knows of nothing against it."""
    return device.wanted and not has_fault(device.problems)


def explain(
    error: MoorageError, backend: Backend, device: Device | None, symptoms: Sequence[Symptom]
) -> Problem:
    """Turn a failed proof into a cause and a remedy."""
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
        message = f"{subject} while {step}. {with_log_tail(error)}"
        return Problem(code="probe_crashed", message=message, remedy=rebuild)

    code = str(error.details.get("problem", "backend_failed"))
    if step == OPENING:  # no device is to blame, so all of them share one problem
        subject = f'Backend "{backend.name}" cannot be opened'
    remedy = error.remedy or backend.remedies.get(code) or f"{_REMEDIES.get(code, '')} {rebuild}".strip()
    cause = with_log_tail(error) if code == "device_not_shown" else error.cause
    if device and device.kind == "remote" and code in ("device_not_shown", "driver_unusable"):
        cause, remedy = error.cause, "Check that its machine is reachable, and read the log there."
    return Problem(code=code, message=f"{subject}. {cause}", remedy=remedy)
