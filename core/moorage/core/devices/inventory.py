"""Turns validation's results into an inventory in which everything unused has a cause and a remedy."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import structs

from moorage.core.devices.discovery import Discovered
from moorage.core.devices.matching import is_named
from moorage.core.devices.validation import ValidationResult, worth_trying
from moorage.core.errors import Problem, notice
from moorage.core.types.hardware import CPU, Backend, Device, Inventory, has_fault
from moorage.core.types.settings import Config

_Results = Sequence[ValidationResult]


def build_inventory(
    config: Config,
    found: Discovered,
    devices: Sequence[Device],
    results: _Results,
    last_pass: Callable[[Device], str],
) -> Inventory:
    """A failure is a fault where it costs a device that is worth using, and a notice where it does not."""
    results = [_compared_with_twins(result, results, devices) for result in results]
    working = {result.device for result in results if result.problem is None}
    spare = _spare_devices(config, devices, working)
    costly = {r.problem for r in results if r.device not in working | spare}
    harmless = {r.problem for r in results if r.problem} - costly
    ram = min((device.free_bytes for device in devices if device.id == CPU), default=0)

    def graded(problems: Iterable[Problem], *, spare: bool = False) -> tuple[Problem, ...]:
        """Of two that differ only in severity, the later stands."""
        return tuple({_mild(p): _mild(p) if spare or p in harmless else p for p in problems}.values())

    def finish_device(device: Device) -> Device:
        own = [result for result in results if result.device == device.id]
        backends = tuple(result.backend for result in own if result.problem is None)
        problems = graded(_device_problems(device, own, last_pass(device)), spare=device.id in spare)
        # An integrated device can have no more than the host has free, whatever its driver offers.
        free = min(device.free_bytes, ram) if device.bounded_by_ram else device.free_bytes
        context = max((result.context_bytes for result in own), default=0)
        return structs.replace(
            device,
            free_bytes=free,
            context_bytes=context,
            backends=backends,
            usable=bool(backends),
            problems=problems,
        )

    def finish_backend(backend: Backend) -> Backend:
        own = [result for result in results if result.backend == backend.name]
        problems = graded([*backend.problems, *(result.problem for result in own if result.problem)])
        if not own and not has_fault([*problems, *found.finder_problems(backend)]):
            message = f'Backend "{backend.name}" has no device to drive here, so it is unproved.'
            remedy = "If a device should be there, check its driver. If not, the backend is not needed."
            problems += (notice("backend_idle", message, remedy),)
        ids = dict.fromkeys([*backend.devices, *(result.device for result in own if result.device)])
        return structs.replace(backend, devices=tuple(ids), problems=problems, refusals={})

    return Inventory(
        devices=tuple(sorted(map(finish_device, devices), key=_order)),
        backends=tuple(map(finish_backend, found.backends)),
        problems=(*(p for each in found.by_plugin.values() for p in each.problems), *found.problems),
    )


def _spare_devices(config: Config, devices: Sequence[Device], working: set[str | None]) -> set[str]:
    """Those that are used only where the config names them, and that it does not name."""
    has_better = any(device.kind == "discrete" and device.id in working for device in devices)
    names = {name for settings in (config.defaults, *config.models.values()) for name in settings.devices}
    optional = (d for d in devices if d.kind == "software" or (d.kind == "integrated" and has_better))
    return {device.id for device in optional if not any(is_named(device, name) for name in names)}


def as_lost(device: Device, causes: Iterable[Problem]) -> Device:
    """A device that was there, and is not now. Its old memory figure must not be planned from."""
    faults = dict.fromkeys(problem for problem in causes if problem.severity == "fault")
    why = " ".join(fault.message for fault in faults) or "It is no longer listed."
    remedy = " ".join(dict.fromkeys(fault.remedy for fault in faults)) or "Check that it is still connected."
    problem = Problem(
        code="device_lost",
        message=f"{device.id} ({device.name}) is lost. {why}",
        remedy=f"{remedy} It is taken back as soon as it passes again.",
    )
    return structs.replace(device, free_bytes=0, backends=(), usable=False, problems=(problem,))


def _compared_with_twins(
    result: ValidationResult, results: _Results, devices: Sequence[Device]
) -> ValidationResult:
    """Where a backend fails on one device and passes on another like it, building it again will not help."""
    designs: dict[str | None, str] = {d.id: d.architecture for d in devices if d.architecture}
    passed = (r.device for r in results if r.backend == result.backend and not r.problem)
    twin = next((d for d in passed if designs.get(d) == designs.get(result.device, "")), None)
    if not (twin and result.problem and result.problem.code in ("probe_crashed", "wrong_result")):
        return result
    remedy = (
        f"The backend passes on {twin}, of the same architecture, so suspect the device: undo any "
        "overclocking, check its power and its seating, and read the system's log."
    )
    return structs.replace(result, problem=structs.replace(result.problem, remedy=remedy))


def _device_problems(device: Device, results: _Results, last_pass: str) -> Iterable[Problem]:
    yield from device.problems
    yield from (result.problem for result in results if result.problem)
    passed = [result for result in results if result.problem is None]
    for result in passed:
        used = result.shown[0].features
        if used is not None and (unused := [each for each in device.features if each not in used]):
            message = (
                f'Backend "{result.backend}" was built without {", ".join(unused).upper()}, '
                f"which {device.id} has, so it is slower than it could be."
            )
            yield notice("instructions_unused", message, device.setup)
    if passed:
        return
    if worth_trying(device) and all(r.problem and r.problem.code == "backend_missing" for r in results):
        message = f"No backend can drive {device.id} ({device.name}). {last_pass}".strip()
        remedy = device.setup or "Install a backend for it."
        yield Problem(code="backend_missing", message=message, remedy=remedy)
    elif device.wanted and device.kind != "remote" and last_pass:
        remedy = "Look at what has changed since: the driver, the backend, or an environment variable."
        yield notice("worked_before", f"{device.id} ({device.name}) cannot be used now. {last_pass}", remedy)


def _mild(problem: Problem) -> Problem:
    return structs.replace(problem, severity="notice")


def _order(device: Device) -> tuple[bool, str, int, str]:
    family, _, number = device.id.partition(":")
    return device.id != CPU, family, len(number), number
