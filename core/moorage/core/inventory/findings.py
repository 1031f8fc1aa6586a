"""Turns outcomes into an inventory in which everything unused has a cause and a remedy. No I/O."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import structs

from moorage.core.errors import Problem
from moorage.core.inventory.examination import Outcome, is_fit
from moorage.core.inventory.search import Survey
from moorage.core.types.hardware import CPU, Backend, Device, Inventory, has_fault

Recall = Callable[[Device], str]


def compile_inventory(
    survey: Survey, devices: Sequence[Device], outcomes: Sequence[Outcome], recall: Recall
) -> Inventory:
    """A failure is a fault where it costs a device that is worth using, and a notice where it does not."""
    outcomes = _with_twins_compared(outcomes, devices)
    working = {outcome.device for outcome in outcomes if outcome.problem is None}
    has_better = any(device.kind == "discrete" and device.id in working for device in devices)
    spare = {d.id for d in devices if d.kind == "software" or (d.kind == "integrated" and has_better)}
    costly = {o.problem for o in outcomes if o.device not in working | spare}
    harmless = {o.problem for o in outcomes if o.problem} - costly
    outcomes = [
        structs.replace(o, problem=_notice(o.problem)) if o.problem and o.problem in harmless else o
        for o in outcomes
    ]
    judged = [
        _judge_device(device, [o for o in outcomes if o.device == device.id], recall, device.id in spare)
        for device in _within_ram(devices)
    ]
    backends = [
        _judge_backend(backend, [o for o in outcomes if o.backend == backend.name], harmless, survey)
        for backend in survey.backends
    ]
    problems = [*(p for found in survey.discoveries.values() for p in found.problems), *survey.problems]
    return Inventory(
        devices=tuple(sorted(judged, key=_order)), backends=tuple(backends), problems=tuple(problems)
    )


def as_lost(device: Device, causes: Iterable[Problem]) -> Device:
    """A device that was there, and is not now. Its old memory figure must not be planned from."""
    faults = _distinct(problem for problem in causes if problem.severity == "fault")
    why = " ".join(fault.message for fault in faults) or "It is no longer listed."
    remedy = " ".join(dict.fromkeys(fault.remedy for fault in faults)) or "Check that it is still connected."
    problem = Problem(
        code="device_lost",
        message=f"{device.id} ({device.name}) is lost. {why}",
        remedy=f"{remedy} It is taken back as soon as it passes again.",
    )
    return structs.replace(device, free_bytes=0, backends=(), usable=False, problems=(problem,))


def _with_twins_compared(outcomes: Sequence[Outcome], devices: Sequence[Device]) -> list[Outcome]:
    """Where a backend fails on one device and passes on another like it, building it again will not help."""
    designs: dict[str | None, str] = {d.id: d.architecture for d in devices if d.architecture}
    proved = {
        (o.backend, designs[o.device]): o.device for o in outcomes if o.device in designs and not o.problem
    }

    def compared(outcome: Outcome) -> Outcome:
        twin = proved.get((outcome.backend, designs.get(outcome.device, "")))
        if not (twin and outcome.problem and outcome.problem.code in ("probe_crashed", "wrong_result")):
            return outcome
        remedy = (
            f"The backend passes on {twin}, of the same architecture, so suspect the device: undo any "
            "overclocking, check its power and its seating, and read the system's log."
        )
        return structs.replace(outcome, problem=structs.replace(outcome.problem, remedy=remedy))

    return list(map(compared, outcomes))


def _within_ram(devices: Sequence[Device]) -> list[Device]:
    """An integrated device can have no more than the host has free, whatever its driver offers."""
    ram = min((device.free_bytes for device in devices if device.id == CPU), default=0)
    return [
        structs.replace(device, free_bytes=min(device.free_bytes, ram))
        if device.kind == "integrated"
        else device
        for device in devices
    ]


def _judge_device(device: Device, outcomes: Sequence[Outcome], recall: Recall, spare: bool) -> Device:
    passed = [outcome for outcome in outcomes if outcome.problem is None]
    problems = [*device.problems, *(outcome.problem for outcome in outcomes if outcome.problem)]
    if passed:
        problems += _unused_features(device, passed)
    elif is_fit(device) and all(o.problem and o.problem.code == "backend_missing" for o in outcomes):
        problems.append(_missing(device, recall(device)))
    elif device.wanted and device.kind != "remote" and (before := recall(device)):
        problems.append(_worked_before(device, before))
    if spare:
        problems = [_notice(problem) for problem in problems]
    backends = tuple(outcome.backend for outcome in passed)
    return structs.replace(device, backends=backends, usable=bool(passed), problems=_distinct(problems))


def _judge_backend(
    backend: Backend, outcomes: Sequence[Outcome], harmless: set[Problem], survey: Survey
) -> Backend:
    problems = [_notice(problem) if problem in harmless else problem for problem in backend.problems]
    problems += [outcome.problem for outcome in outcomes if outcome.problem]
    if not outcomes and not has_fault([*problems, *survey.finders_problems(backend)]):
        problems.append(_idle(backend))
    devices = dict.fromkeys([*backend.devices, *(outcome.device for outcome in outcomes if outcome.device)])
    return structs.replace(backend, devices=tuple(devices), problems=_distinct(problems), refusals={})


def _unused_features(device: Device, passed: Sequence[Outcome]) -> list[Problem]:
    problems = []
    for outcome in passed:
        if outcome.features is not None and (
            unused := [f for f in device.features if f not in outcome.features]
        ):
            message = (
                f'Backend "{outcome.backend}" was built without {", ".join(unused).upper()}, '
                f"which {device.id} has, so it is slower than it could be."
            )
            problems.append(
                Problem(code="instructions_unused", message=message, remedy=device.setup, severity="notice")
            )
    return problems


def _missing(device: Device, before: str) -> Problem:
    return Problem(
        code="backend_missing",
        message=f"No backend can drive {device.id} ({device.name}). {before}".strip(),
        remedy=device.setup or "Install a backend for it.",
    )


def _worked_before(device: Device, before: str) -> Problem:
    return Problem(
        code="worked_before",
        message=f"{device.id} ({device.name}) cannot be used now. {before}",
        remedy="Look at what has changed since: the driver, the backend's files, or an upgrade.",
        severity="notice",
    )


def _idle(backend: Backend) -> Problem:
    return Problem(
        code="backend_idle",
        message=f'Backend "{backend.name}" has no device to drive here, so it is unproved.',
        remedy="If a device should be there, check its driver. If not, the backend can be removed.",
        severity="notice",
    )


def _notice(problem: Problem) -> Problem:
    return structs.replace(problem, severity="notice")


def _distinct(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Of two that differ only in severity, the later stands."""
    return tuple({_notice(problem): problem for problem in problems}.values())


def _order(device: Device) -> tuple[bool, str, int, str]:
    family, _, number = device.id.partition(":")
    return device.id != CPU, family, len(number), number
