"""The engine's prebuilt wheels, and the cards that each covers."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from packaging.tags import platform_tags

from moorage.plugins.llama.backends.architectures import has_machine_code, parse_version
from moorage.sdk import Device

_UBUNTU_22, _MANYLINUX_2014, _WINDOWS = "manylinux_2_35_x86_64", "manylinux_2_17_x86_64", "win_amd64"


class Wheel(NamedTuple):
    """One flavour, as the workflows in the engine's source archive build it."""

    kind: str
    flavour: str
    toolkit: str = ""
    architectures: tuple[str, ...] = ()
    """Those with machine code. Empty where the driver compiles for any card."""
    ptx: str = ""
    """From this compute capability on, NVIDIA's driver can compile the kernels itself."""
    runtime: str = ""
    """The requirement that brings the libraries which the wheel leaves out."""
    platforms: tuple[str, ...] = (_UBUNTU_22, _WINDOWS)
    """The tags of the systems that it is built for."""

    @property
    def runs_here(self) -> bool:
        return not set(self.platforms).isdisjoint(platform_tags())

    def covers(self, architecture: str) -> bool:
        if self.kind != "cuda":
            return not self.architectures or architecture in self.architectures
        card, ptx = parse_version(architecture), parse_version(self.ptx)
        return has_machine_code(self.architectures, architecture) or bool(card and ptx and ptx <= card)


def _cuda(toolkit: str, architectures: str, ptx: str = "9.0") -> Wheel:
    flavour, runtime = f"cu{toolkit.replace('.', '')}", f"cuda-toolkit[cudart,cublas]=={toolkit}.*"
    return Wheel("cuda", flavour, f"CUDA {toolkit}", tuple(architectures.split()), ptx, runtime)


_RADEON = ("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201")

WHEELS = (
    *(_cuda(f"13.{minor}", "7.5 8.0 8.6 8.9 9.0") for minor in (2, 0)),
    *(_cuda(f"12.{minor}", "6.0 6.1 7.0 7.5 8.0 8.6 8.9 9.0") for minor in (5, 4, 3, 2, 1)),
    _cuda("11.8", "6.0 6.1 7.0 7.5 8.0 8.6 8.9", ptx=""),
    Wheel("rocm", "rocm72", "ROCm 7.2", ("gfx908", "gfx90a", "gfx942", *_RADEON), platforms=(_UBUNTU_22,)),
    Wheel("vulkan", "vulkan", platforms=(_MANYLINUX_2014, _WINDOWS)),
)
"""Of each kind, the newest first."""


def suitable_wheels(kind: str, architectures: Sequence[str], driver: str = "") -> list[Wheel]:
    """Those that cover every card, best first. `driver` is the newest CUDA that NVIDIA's driver can run."""
    newest = parse_version(driver) or (0, 0)
    return [
        wheel
        for wheel in WHEELS
        if wheel.kind == kind
        and wheel.runs_here
        and (kind != "cuda" or (parse_version(wheel.toolkit) or newest) <= newest)
        and all(map(wheel.covers, architectures))
    ]


def platform_fault(kind: str) -> str:
    """Why this system can run no wheel of `kind`, as a clause; empty if it can run one."""
    wheels = [wheel for wheel in WHEELS if wheel.kind == kind]
    if not wheels or any(wheel.runs_here for wheel in wheels):
        return ""
    linux, *others = wheels[0].platforms
    glibc = ".".join(linux.split("_")[1:3])
    systems = f"Linux with glibc {glibc} or later" + (", or Windows" if others else "")
    return f"the prebuilt {kind} wheels need x86-64 and {systems}"


def command_for(kind: str) -> str:
    """The command that gets a backend of `kind` on this system, in backquotes."""
    return f"`moorage backend {'build' if platform_fault(kind) else 'install'} {kind}`"


def with_setup(card: Device, kind: str, rest: str) -> Device:
    """The card, with a remedy that starts by installing a prebuilt backend: of `kind`, or whichever suits."""
    command = ("backend", "install", *kind.split())
    return replace(card, setup=f"Run `moorage {' '.join(command)}`{rest}", setup_command=command)


def with_build(card: Device, kind: str) -> Device:
    """The card, on a system that can run no wheel of its `kind`."""
    vulkan = "" if platform_fault("vulkan") else f" Or use Vulkan, with no compiler: {command_for('vulkan')}."
    return replace(card, setup=f"Run {command_for(kind)}, as {platform_fault(kind)}.{vulkan}")
