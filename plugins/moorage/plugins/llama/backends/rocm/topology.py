"""Reads the GPUs out of /sys/class/kfd."""

import os
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.backends.sysfs import read, read_number, read_table
from moorage.sdk import GIB

VENDOR = 0x1002

# The graphics of AMD's processors, which have no memory of their own.
_APUS = {
    *("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037"),
    *("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}


class Pool(NamedTuple):
    total: int
    free: int


class Node(NamedTuple):
    number: int
    name: str
    target: str
    uuid: str | None
    pci: str
    render: str
    """Its file in /dev/dri."""
    vram: Pool
    gtt: Pool
    """Host RAM that the GPU may map."""
    integrated: bool

    @property
    def memory(self) -> Pool:
        """What the runtime allocates from: on an integrated GPU the kernel gives it the larger pool."""
        return max(self.vram, self.gtt) if self.integrated else self.vram


def read_nodes(root: Path) -> list[Node]:
    """In the runtime's order. A card that the device cgroup denies cannot be read, here or by the runtime."""
    folders = [path for path in root.glob("sys/class/kfd/kfd/topology/nodes/*") if path.name.isdecimal()]
    nodes = []
    for folder in sorted(folders, key=lambda path: int(path.name)):
        properties = read_table(folder / "properties")
        if properties.get("simd_count") and properties.get("vendor_id", VENDOR) == VENDOR:
            nodes.append(_node(root, int(folder.name), properties))
    # The runtime gives no number to a card that has no device file, as in a container given only some.
    return sorted(nodes, key=lambda node: not os.access(root / "dev/dri" / node.render, os.F_OK))


def target_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _node(root: Path, number: int, properties: dict[str, int]) -> Node:
    version, location = properties.get("gfx_target_version", 0), properties.get("location_id", 0)
    target = target_name(version // 10000, version // 100 % 100, version % 100)
    render = f"renderD{properties.get('drm_render_minor', 0)}"
    folder = root / "sys/class/drm" / render / "device"
    vram, gtt = _pool(folder, "vram"), _pool(folder, "gtt")
    unique = properties.get("unique_id")
    return Node(
        number=number,
        name=read(folder / "product_name") or f"AMD Radeon {target}",
        target=target,
        uuid=f"GPU-{unique:016x}" if unique else None,
        pci=f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}",
        render=render,
        vram=vram,
        gtt=gtt,
        integrated=_shares_ram(folder, target, vram.total, gtt.total),
    )


def _pool(folder: Path, name: str) -> Pool:
    total = read_number(folder / f"mem_info_{name}_total") or 0
    return Pool(total, max(total - (read_number(folder / f"mem_info_{name}_used") or 0), 0))


def _shares_ram(folder: Path, target: str, vram: int, gtt: int) -> bool:
    if target in _APUS:
        # RAM that the firmware sets aside is not the host's, so a large share of it acts as a card's own.
        return vram <= max(gtt, 4 * GIB)
    if any((folder / mark).exists() for mark in ("mem_info_vram_vendor", "board_info")):
        return False
    return vram <= 4 * GIB and gtt >= max(8 * GIB, 4 * vram)
