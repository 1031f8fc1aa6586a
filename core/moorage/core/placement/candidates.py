"""Which backends, on which devices, a model's settings allow."""

from collections.abc import Iterable, Sequence

from moorage.core.devices.matching import is_named
from moorage.core.errors import Problem, UnavailableError
from moorage.core.types.hardware import CPU, Backend, Device, Inventory
from moorage.core.types.models import Model
from moorage.core.types.settings import ModelSettings

Candidate = tuple[Backend, tuple[Device, ...]]
"""A backend with the CPU, and with the GPUs that validated with it and may be used."""


def candidates(model: Model, inventory: Inventory) -> list[Candidate]:
    """Raises `UnavailableError` where the config names a backend or a device that cannot be used."""
    settings, allowed = model.settings, allowed_gpus(model, inventory)
    cpu = [device for device in inventory.devices if device.id == CPU]
    found = []
    for backend in inventory.backends:
        gpus = [device for device in allowed if backend.name in device.backends]
        proved_on_cpu = any(backend.name in device.backends for device in cpu)
        on_cpu = proved_on_cpu and (backend.kind == "cpu" or backend.name == settings.backend)
        if cpu and (gpus or on_cpu) and settings.backend in (None, backend.name):
            found.append((backend, (*cpu, *gpus)))
    if settings.backend and not any(has_gpus(d) or b.kind == "cpu" or wants_cpu(settings) for b, d in found):
        raise _backend_refusal(model, inventory)
    kinds = [{device.kind for device in offered} for _, offered in found]
    if settings.devices or not any("discrete" in each for each in kinds):
        return found
    # An integrated GPU would win by its size, and lose by far in speed.
    return [each for each, has in zip(found, kinds, strict=True) if has != {"cpu", "integrated"}]


def allowed_gpus(model: Model, inventory: Inventory, *, proved: bool = True) -> list[Device]:
    """Raises `UnavailableError` for a named device that is absent, or (if they must be `proved`) unusable."""
    settings, named = model.settings, set[str]()
    for name in settings.devices:
        matches = [device for device in inventory.devices if is_named(device, name)]
        subject = f'Model "{model.name}" is pinned to device "{name}"'
        if not matches:
            present = ", ".join(device.id for device in inventory.devices)
            remedy = " ".join([*unusable_gpus(inventory), f"Change `devices`; this machine has {present}."])
            raise UnavailableError(f"{subject}, which is not present.", remedy)
        if proved and not any(device.usable for device in matches):
            raise UnavailableError(f"{subject}, which cannot be used.", _explain(matches[0].problems))
        named |= {device.id for device in matches}
    gpus = [device for device in inventory.devices if device.id != CPU and not wants_cpu(settings)]
    return [d for d in gpus if (d.id in named if named else d.kind != "software" or settings.backend)]


def has_gpus(devices: Iterable[Device]) -> bool:
    return any(device.id != CPU for device in devices)


def wants_cpu(settings: ModelSettings) -> bool:
    """Whether the config keeps the model off GPUs, so that the CPU is no fallback."""
    named = {name.lower() for name in settings.devices}
    return settings.placement == "cpu" or settings.gpu_layers == 0 or named == {CPU}


def unusable_gpus(inventory: Inventory) -> list[str]:
    """Why some GPU of this machine is not on offer."""
    idle = [d for d in inventory.devices if d.id != CPU and d.wanted and not d.usable]
    problems = [*inventory.problems, *(problem for device in idle for problem in device.problems)]
    if idle:
        problems += [problem for backend in inventory.backends for problem in backend.problems]
    return [_explain([problem]) for problem in dict.fromkeys(problems) if problem.severity == "fault"]


def _backend_refusal(model: Model, inventory: Inventory) -> UnavailableError:
    subject = f'Model "{model.name}" must use backend "{model.settings.backend}"'
    backend = next((each for each in inventory.backends if each.name == model.settings.backend), None)
    if backend is None:
        remedy = f"Change `backend`; there is: {', '.join(b.name for b in inventory.backends) or 'none'}."
        return UnavailableError(f"{subject}, which is not installed.", remedy)
    claimed = [problem for d in inventory.devices if d.id in backend.devices for problem in d.problems]
    cause = f"{subject}, which passed validation on no device that the model may use."
    return UnavailableError(cause, _explain([*backend.problems, *claimed]))


def _explain(problems: Sequence[Problem]) -> str:
    told = dict.fromkeys(f"{problem.message} {problem.remedy} [{problem.code}]" for problem in problems)
    return " ".join(told) or "Run `moorage doctor` to see why."
