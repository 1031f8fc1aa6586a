"""Which backends, on which devices, a model's settings allow."""

from collections.abc import Sequence

from msgspec import Struct

from moorage.core.errors import Problem, UnavailableError
from moorage.core.types.hardware import CPU, Backend, Device, Inventory
from moorage.core.types.models import Model
from moorage.core.types.settings import ModelSettings


class Candidate(Struct, frozen=True):
    backend: Backend
    devices: tuple[Device, ...]
    """The CPU, and the GPUs that validated with the backend and may be used."""

    @property
    def has_gpus(self) -> bool:
        return any(device.id != CPU for device in self.devices)


def candidates(model: Model, inventory: Inventory) -> list[Candidate]:
    """Raises `UnavailableError` where the config names a backend or a device that cannot be used."""
    settings = model.settings
    _check_devices(model, inventory)
    cpu = [device for device in inventory.devices if device.id == CPU]
    found = []
    for backend in inventory.backends:
        proved = [device for device in inventory.devices if backend.name in device.backends]
        gpus = [device for device in proved if device.id != CPU and _allowed(device, settings)]
        on_cpu = (backend.kind == "cpu" or backend.name == settings.backend) and any(d in cpu for d in proved)
        if cpu and (gpus or on_cpu) and settings.backend in (None, backend.name):
            found.append(Candidate(backend, (*cpu, *gpus)))
    if settings.backend and not any(
        c.has_gpus or c.backend.kind == "cpu" or wants_cpu(settings) for c in found
    ):
        raise _backend_refusal(model, inventory)
    return found


def wants_cpu(settings: ModelSettings) -> bool:
    """Whether the config keeps the model off GPUs, so that the CPU is no fallback."""
    named = {name.lower() for name in settings.devices}
    return settings.placement == "cpu" or settings.gpu_layers == 0 or named == {CPU}


def hindrances(inventory: Inventory) -> list[str]:
    """Why some GPU of this machine is not on offer."""
    idle = [
        device for device in inventory.devices if device.id != CPU and device.wanted and not device.usable
    ]
    problems = [*inventory.problems, *(problem for device in idle for problem in device.problems)]
    if idle:
        problems += [problem for backend in inventory.backends for problem in backend.problems]
    return [_told(problem) for problem in dict.fromkeys(problems) if problem.severity == "fault"]


def _named(device: Device, name: str) -> bool:
    uuid = (device.uuid or "").lower()
    return name.lower() in (device.id, device.pci) or (
        len(name) > len("GPU-") and uuid.startswith(name.lower())
    )


def _allowed(device: Device, settings: ModelSettings) -> bool:
    if wants_cpu(settings):
        return False
    if settings.devices:
        return any(_named(device, name) for name in settings.devices)
    return device.kind != "software" or settings.backend is not None


def _check_devices(model: Model, inventory: Inventory) -> None:
    for name in model.settings.devices:
        matches = [device for device in inventory.devices if _named(device, name)]
        subject = f'Model "{model.name}" is pinned to device "{name}"'
        if not matches:
            present = ", ".join(device.id for device in inventory.devices)
            remedy = " ".join([*hindrances(inventory), f"Change `devices`; this machine has {present}."])
            raise UnavailableError(f"{subject}, which is not present.", remedy)
        if not any(device.usable for device in matches):
            raise UnavailableError(f"{subject}, which cannot be used.", _explain(matches[0].problems))


def _backend_refusal(model: Model, inventory: Inventory) -> UnavailableError:
    name = model.settings.backend
    subject = f'Model "{model.name}" must use backend "{name}"'
    backend = next((backend for backend in inventory.backends if backend.name == name), None)
    if backend is None:
        present = ", ".join(backend.name for backend in inventory.backends) or "none"
        return UnavailableError(
            f"{subject}, which is not installed.", f"Change `backend`; there is: {present}."
        )
    claimed = [problem for d in inventory.devices if d.id in backend.devices for problem in d.problems]
    return UnavailableError(
        f"{subject}, which passed validation on no device that the model may use.",
        _explain([*backend.problems, *claimed]),
    )


def _explain(problems: Sequence[Problem]) -> str:
    return " ".join(dict.fromkeys(map(_told, problems))) or "Run `moorage doctor` to see why."


def _told(problem: Problem) -> str:
    return f"{problem.message} {problem.remedy} [{problem.code}]"
