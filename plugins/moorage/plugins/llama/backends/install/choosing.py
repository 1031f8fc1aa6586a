"""Which prebuilt wheels suit this machine."""

import sys
from collections.abc import Iterator
from ctypes.util import find_library

from moorage.plugins.llama.backends.install.installing import devices_for
from moorage.plugins.llama.backends.install.prebuilt import rocm_libraries
from moorage.plugins.llama.backends.wheels import WHEELS, Wheel, command_for, platform_fault, suitable_wheels
from moorage.sdk import BadRequestError, Device, Inventory, MoorageError

_VULKAN = f"Use Vulkan: {command_for('vulkan')}."
_HIPBLAS = "libhipblas.so.3"
"""Its name in ROCm 7. The wheel cannot use the `.so.2` of ROCm 6."""


def choose_kinds(inventory: Inventory) -> dict[str, str]:
    """The kinds that would put idle GPUs to work, each with the reason."""
    gpus = [device for device in inventory.devices if device.kind in ("discrete", "integrated")]
    if any(gpu.wanted for gpu in gpus):
        return dict(_kinds_for_idle_cards(inventory))
    if faults := [problem for problem in inventory.problems if problem.severity == "fault"]:
        raise MoorageError(faults[0].message, faults[0].remedy)
    return {"vulkan": "no NVIDIA or AMD card was found, and Vulkan drives most others"}


def choose_wheels(kind: str, flavour: str | None, inventory: Inventory) -> list[Wheel]:
    """Those worth trying, best first. A flavour that is named is left for validation to judge."""
    if sys.platform == "darwin":
        raise MoorageError("On a Mac the engine has Metal built in.", "There is nothing to install.")
    cards = devices_for(kind, inventory)
    if kind != "vulkan" and not cards:
        causes = [f"{p.message} {p.remedy}" for p in inventory.problems if p.severity == "fault"]
        remedy = " ".join(causes) or "`moorage doctor` lists what this machine has."
        raise MoorageError(f"No {kind} card was found to validate the backend on.", remedy)
    if flavour:
        known = {wheel.flavour: wheel for wheel in WHEELS if wheel.kind == kind}
        if flavour not in known:
            raise BadRequestError(f'"{flavour}" is no flavour of {kind}.', f"There are: {', '.join(known)}.")
        return [known[flavour]]
    if fault := platform_fault(kind):
        raise MoorageError(f"Nothing can be installed on this system: {fault}.", f"Run {command_for(kind)}.")
    if wheels := _suitable(kind, cards):
        if kind == "rocm" and not _has_rocm():
            raise MoorageError(
                f"The prebuilt wheel needs ROCm 7, and {_HIPBLAS} is not in {rocm_libraries()}.",
                f"{_VULKAN} Or set ROCM_PATH, or compile for another ROCm: `moorage backend build rocm`.",
            )
        return wheels
    listed = ", ".join(f"{card.id} ({card.name}, {card.architecture})" for card in cards)
    raise MoorageError(
        f"No prebuilt {kind} wheel covers {listed} with this driver.",
        f"{_VULKAN} Or compile for these cards: `moorage backend build {kind}`.",
    )


def _kinds_for_idle_cards(inventory: Inventory) -> Iterator[tuple[str, str]]:
    for kind in ("cuda", "rocm"):
        cards = devices_for(kind, inventory)
        if not (idle := ", ".join(f"{card.id} ({card.name})" for card in cards if not card.usable)):
            continue
        if fault := platform_fault(kind):
            yield (kind, "") if platform_fault("vulkan") else ("vulkan", fault)
        elif not _suitable(kind, cards):
            yield "vulkan", f"no prebuilt {kind} wheel covers {idle}"
        elif kind == "rocm" and not _has_rocm():
            yield "vulkan", f"it drives {idle} without ROCm 7, which is not installed"
        else:
            yield kind, f"it drives {idle}"


def _has_rocm() -> bool:
    return (rocm_libraries() / _HIPBLAS).exists() or find_library("hipblas") == _HIPBLAS


def _suitable(kind: str, cards: list[Device]) -> list[Wheel]:
    driver = next((card.details.get("CUDA", "") for card in cards), "")
    return suitable_wheels(kind, [card.architecture for card in cards], driver)
