"""Turns the topology into devices, and says why any of them cannot be used."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from moorage.plugins.llama.backends.rocm import builds, variables
from moorage.plugins.llama.backends.rocm.topology import VENDOR, Node, read_nodes
from moorage.plugins.llama.backends.sysfs import graphics_cards
from moorage.plugins.llama.backends.wheels import command_for
from moorage.sdk import GIB, POSITION, Device, Discovery, Problem, format_bytes

# Two compute units, there to drive a monitor. However much RAM they map, the CPU beside them is faster.
_DISPLAY_ONLY = ("gfx1036", "gfx1037")

_CONTAINER = "In a container, pass `--device /dev/kfd --device /dev/dri`"


def discover(root: Path, environment: Mapping[str, str]) -> Discovery | None:
    nodes = read_nodes(root)
    if not nodes:
        hardware = graphics_cards(root, VENDOR)
        return Discovery(problems=(_no_topology(hardware),)) if hardware else None
    shown = variables.visible(nodes, environment)
    hidden = [node for node in nodes if node not in shown]
    return Discovery(
        devices=tuple(
            _describe(root, node, number, nodes.index(node), environment) for number, node in enumerate(shown)
        ),
        problems=(_hiding(hidden, environment),) if hidden else (),
        hidden=tuple(node.pci for node in hidden),
        symptoms=builds.SYMPTOMS,
    )


def _describe(root: Path, node: Node, number: int, index: int, environment: Mapping[str, str]) -> Device:
    target = variables.effective_target(node, environment)
    architecture = target if isinstance(target, str) else node.target
    details = {"VRAM": format_bytes(node.vram.total), "GTT": format_bytes(node.gtt.total)}
    if architecture != node.target:
        details["overridden from"] = node.target
    device = Device(
        id=f"rocm:{number}",
        name=node.name,
        kind="integrated" if node.integrated else "discrete",
        total_bytes=node.memory.total,
        free_bytes=node.memory.free,
        uuid=node.uuid,
        pci=node.pci,
        architecture=architecture,
        # HIP's variable is set too, or it would obey the one that hides NVIDIA's cards.
        visibility={variables.ROCR: node.uuid or str(index), variables.HIP: POSITION},
        details=details,
    )
    device = builds.advised(device)
    if node.integrated and (node.memory.total <= GIB or node.target in _DISPLAY_ONLY):
        return structs.replace(device, wanted=False, problems=(_too_small(device, node),))
    if closed := _access(device, root / "dev/dri" / node.render, "cannot be used"):
        return structs.replace(device, problems=(closed,))
    # These stop ROCm but not Vulkan, so they are faults only of a ROCm backend.
    obstacles = (_access(device, root / "dev/kfd", "cannot be used with ROCm"), target)
    notices = (structs.replace(each, severity="notice") for each in obstacles if isinstance(each, Problem))
    return structs.replace(device, problems=tuple(notices))


def _access(device: Device, path: Path, outcome: str) -> Problem | None:
    if os.access(path, os.R_OK | os.W_OK):
        return None
    try:
        group = path.stat().st_gid
    except OSError:
        cause, remedy = f"{path} is missing", f"Load the amdgpu kernel driver. {_CONTAINER}."
    else:
        cause = f"user {os.getuid()} may not open {path}"
        remedy = (
            f"Add the user to its group, usually render or video (`sudo usermod -aG {group} USER`), and "
            f"log in again. {_CONTAINER} and `--group-add {group}`; SELinux needs container_use_devices."
        )
    message = f"{device.id} ({device.name}) {outcome}: {cause}."
    return Problem(code="driver_unusable", message=message, remedy=remedy)


def _too_small(device: Device, node: Node) -> Problem:
    return Problem(
        code="device_too_small",
        message=f"{device.id} ({device.name}) is an integrated GPU with {format_bytes(node.vram.total)} "
        "of VRAM, too small to be worth using.",
        remedy="None is needed.",
        severity="notice",
    )


def _hiding(hidden: Sequence[Node], environment: Mapping[str, str]) -> Problem:
    settings = " with ".join(f'{name}="{value}"' for name, value in variables.filters(environment).items())
    return Problem(
        code="device_hidden",
        message=f"{settings} hides " + ", ".join(f"{node.name} at {node.pci}" for node in hidden) + ".",
        remedy=f"If that is not meant, unset it. ROCm obeys {variables.CUDA} unless {variables.HIP} is set.",
        severity="notice",
    )


def _no_topology(hardware: Sequence[str]) -> Problem:
    """Only a notice: most such hardware is too old for ROCm, and without the topology there is no telling."""
    return Problem(
        code="driver_unusable",
        message=f"There is AMD hardware at {', '.join(hardware)}, but the kernel offers ROCm no GPU.",
        remedy=f"Load the amdgpu kernel driver. {_CONTAINER}. For a card that ROCm does not support, run "
        f"{command_for('vulkan')}.",
        severity="notice",
    )
