"""Which builds suit which cards. A target needs kernels both in the backend and in rocBLAS."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from moorage.plugins.llama.backends.rocm.variables import OVERRIDE
from moorage.plugins.llama.backends.wheels import (
    command_for,
    platform_fault,
    suitable_wheels,
    with_build,
    with_setup,
)
from moorage.sdk import Backend, Device, Problem, Symptom

_VULKAN = f"use Vulkan instead: {command_for('vulkan')}."

SYMPTOMS = (
    *(
        Symptom(text=text, code="architecture_unsupported", meaning="it was built for other cards")
        for text in ("invalid device function", "no kernel image is available", "hipErrorNoBinaryForGpu")
    ),
    Symptom(
        text="TensileLibrary",
        code="architecture_unsupported",
        meaning="rocBLAS has no kernels for this card",
        remedy=f"Install a rocBLAS that supports it, or {_VULKAN}",
    ),
    Symptom(
        text="out of memory",
        code="device_full",
        meaning="the card has no room left even for the test",
        remedy="Free some of its memory. It is then tried again.",
    ),
)


def advised(card: Device) -> Device:
    """The card, saying how to get a backend for it."""
    if platform_fault("rocm"):
        return with_build(card, "rocm")
    build = "`moorage backend build rocm`"
    if suitable_wheels("rocm", [card.architecture]):
        what = "which takes ROCm where version 7 is installed, and else Vulkan"
        return with_setup(card, "", f", {what}. For another ROCm than 7.2, run {build}.")
    why = f"as no prebuilt ROCm wheel covers {card.architecture}"
    return with_setup(card, "vulkan", f", {why}. If your ROCm supports it, {build} compiles for it.")


def with_refusals(backend: Backend, cards: Sequence[Device], environment: Mapping[str, str]) -> Backend:
    """Refuse what discovery or the files rule out. All else is left for validation to judge."""
    library, kernels = rocblas_targets(backend, environment)
    built_for = re.findall(r"gfx[\w-]+", backend.details.get("architectures", ""))
    refusals = {}
    for card in cards:
        if obstacle := next((each for each in card.problems if each.code == "driver_unusable"), None):
            refusals[card.id] = structs.replace(obstacle, severity="fault")
            continue
        subject = f'Backend "{backend.name}" cannot drive {card.id} ({card.name})'
        if _lacks(built_for, card.architecture):
            message = f"{subject}: it was built for {', '.join(built_for)}, not {card.architecture}."
            remedy = card.setup + _override_hint(card.architecture, built_for)
        elif _lacks(kernels, card.architecture):
            message = f"{subject}: rocBLAS has no kernels for {card.architecture} in {library}."
            remedy = f"Install a rocBLAS that has, or {_VULKAN}" + _override_hint(card.architecture, kernels)
        else:
            continue
        refusals[card.id] = Problem(code="architecture_unsupported", message=message, remedy=remedy)
    return structs.replace(backend, refusals=refusals)


def rocblas_targets(backend: Backend, environment: Mapping[str, str]) -> tuple[Path | None, list[str]]:
    """The first folder of rocBLAS kernels that the backend would use, and their targets."""
    homes = [backend.path, *environment.get("LD_LIBRARY_PATH", "").split(":")]
    homes.append(f"{environment.get('ROCM_PATH', '/opt/rocm')}/lib")
    folders = [
        environment.get("ROCBLAS_TENSILE_LIBPATH"),
        *(f"{home}/rocblas/library" for home in homes if home),
    ]
    for folder in (Path(folder) for folder in folders if folder and os.access(folder, os.X_OK)):
        names = " ".join(path.name for path in folder.rglob("TensileLibrary*gfx*.dat"))
        if targets := sorted(set(re.findall(r"gfx[0-9a-f]+(?:[-0-9]*generic)?", names))):
            return folder, targets
    return None, []


def _lacks(targets: Collection[str], target: str) -> bool:
    """A generic target covers a whole family, and only the runtime knows which."""
    return bool(targets) and target not in targets and not any("generic" in each for each in targets)


def _override_hint(target: str, available: Collection[str]) -> str:
    """RDNA cards that differ only in their last digit can run one another's kernels."""
    for other in sorted(available):
        if re.fullmatch(r"gfx1[0-9]{3}", other) and other[:-1] == target[:-1]:
            return f" Or have it pass for {other}: set {OVERRIDE}={other[3:5]}.{other[5]}.{other[6]}."
    return ""
