"""Devices, the backends that may drive them, and what validation found."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from moorage.core.errors import Problem

CPU = "cpu"
"""The id of the device that stands for the host's processors and RAM."""

POSITION = "#"
"""As a value of `Device.visibility`: the device's place, from 0, among those that a process is shown."""

DeviceKind = Literal["cpu", "discrete", "integrated", "software", "remote"]
"""The kinds of device. `Device.kind` says how they differ."""


def has_fault(problems: Iterable[Problem]) -> bool:
    """Whether any of the problems is more than a notice."""
    return any(problem.severity == "fault" for problem in problems)


class Device(Struct, frozen=True, kw_only=True):
    """A device as its provider discovered it."""

    id: str
    """`cpu`, or the provider's prefix and a number: `cuda:0`."""
    name: str
    kind: DeviceKind
    """An `integrated` device shares host RAM. A `software` one is used only where the config names it."""
    total_bytes: int
    free_bytes: int
    uuid: str | None = None
    pci: str | None = None
    """Lower case, as in `0000:01:00.0`."""
    architecture: str = ""
    """What a build must cover, such as `8.6` or `gfx1100`."""
    bandwidth: float = 0
    """Memory bandwidth in bytes a second, or 0 where unknown. It ranks devices by speed."""
    threads: int = 0
    """How many threads are worth running; for the CPU only."""
    visibility: dict[str, str] = {}
    """Environment variables that show this device to a process. Core joins the values with commas."""
    details: dict[str, str] = {}
    """Facts for `doctor` to show, such as the driver's version. A change has it validated again."""
    features: tuple[str, ...] = ()
    """Instruction sets that are worth using. Core reports those that a backend's build leaves unused."""
    setup: str = ""
    """The remedy for having no backend that suits it: how to get one."""
    setup_command: tuple[str, ...] = ()
    """The arguments of a `moorage` command that downloads such a backend. `moorage run` offers to run it."""
    problems: tuple[Problem, ...] = ()
    """A provider's fault here keeps the device from being tried."""
    wanted: bool = True
    """False for one that is not worth trying. A notice in `problems` says why."""
    working_set: bool = False
    """True where `free_bytes` is what the system allows GPUs and makes room for, whatever RAM is free."""
    context_bytes: int = 0
    """What the driver takes on it for each process that computes there, as validation measured it."""
    handle: str = ""
    """The engine's name for one that no provider claims. Core fills this and the rest, whatever is given."""
    provider: str = ""
    backends: tuple[str, ...] = ()
    """The backends that computed a right answer on it."""
    usable: bool = False

    @property
    def bounded_by_ram(self) -> bool:
        """Whether what it holds must fit in the host's free RAM."""
        return self.kind == "integrated" and not self.working_set


class Symptom(Struct, frozen=True, kw_only=True):
    """What it means when `text` is among the last words of a failed validation."""

    text: str
    code: str
    meaning: str
    remedy: str = ""
    """Left empty, it is the device's `setup`."""


class Discovery(Struct, frozen=True, kw_only=True):
    """What one provider found, and the problems that belong to no single device."""

    devices: tuple[Device, ...] = ()
    problems: tuple[Problem, ...] = ()
    hidden: tuple[str, ...] = ()
    """The PCI addresses of cards that the user has hidden. They stay out under every backend."""
    symptoms: tuple[Symptom, ...] = ()
    harmless: bool = False
    """Promises that discovery loads no driver and cannot hang, so that the server may repeat it itself."""


class Backend(Struct, frozen=True, kw_only=True):
    """A candidate way to compute. One that arrives with a fault is reported and never loaded."""

    name: str
    engine: str
    """Lets the plugin that can open it know it, in `moorage_load_backend`."""
    kind: str
    """The family of devices that it drives, such as `cpu` or `cuda`."""
    devices: tuple[str, ...] = ()
    """The ids of the discovered devices that it claims."""
    path: str | None = None
    """Its folder; None for one that is built into the engine."""
    fingerprint: str = ""
    """Changes whenever its files do, so that it is validated again."""
    details: dict[str, str] = {}
    problems: tuple[Problem, ...] = ()
    refusals: dict[str, Problem] = {}
    """By id, the claimed devices that it is known not to suit. They are not tried."""
    compiles_for: tuple[str, ...] = ()
    """The ids of those for which the driver must first compile its kernels. They are given longer."""
    remedies: dict[str, str] = {}
    """By problem code, what to advise when it fails validation, in place of the general advice."""

    def claiming(self, devices: Iterable[Device]) -> "Backend":
        """This backend, claiming those devices and no others."""
        return structs.replace(self, devices=tuple(device.id for device in devices))


class Kernel(Struct, frozen=True, kw_only=True):
    """Whose code does one kind of work on the CPU."""

    work: str
    """A type of weights, such as `Q4_K`, or attention over a type of cache, such as `F16 attention`."""
    by: Literal["moorage", "engine"] = "engine"
    detail: str = ""
    """The instruction set of Moorage's kernel, or why the engine's is used."""
    problem: Problem | None = None
    """Set where Moorage's kernel failed its proof, or was asked for and cannot run."""


class Inventory(Struct, frozen=True, kw_only=True):
    """The machine, after validation."""

    devices: tuple[Device, ...] = ()
    backends: tuple[Backend, ...] = ()
    problems: tuple[Problem, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    """Empty unless they were asked for."""

    def including(self, problems: Iterable[Problem]) -> "Inventory":
        """This inventory, with those of `problems` that it does not hold already."""
        known = self.all_problems()
        return structs.replace(self, problems=(*self.problems, *(p for p in problems if p not in known)))

    def all_problems(self) -> list[Problem]:
        holders: list[Inventory | Device | Backend] = [self, *self.devices, *self.backends]
        problems = [problem for holder in holders for problem in holder.problems]
        return list(
            dict.fromkeys([*problems, *(kernel.problem for kernel in self.kernels if kernel.problem)])
        )
