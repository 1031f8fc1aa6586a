"""Writes the files by which Linux would show the simulated cards."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from moorage.sdk.testing.rig._cards import Card

_NODES = "sys/class/kfd/kfd/topology/nodes"
_AMD, _NVIDIA = 0x1002, 0x10DE
_DISPLAY_CONTROLLER = 0x030000


def write_tree(root: Path, cards: Sequence[Card]) -> None:
    """Replace `sys/` and `dev/` under `root`. The memory figures are fixed: they ignore the ledger."""
    for folder in ("sys", "dev"):
        shutil.rmtree(root / folder, ignore_errors=True)
    for card in cards:
        vendor = _AMD if card.amd else _NVIDIA
        files = {"vendor": f"{vendor:#06x}", "class": f"{_DISPLAY_CONTROLLER:#08x}"}
        _write(root / "sys/bus/pci/devices" / card.pci, files)
    if amd_cards := [card for card in cards if card.amd]:
        _write(root / "dev", {"kfd": ""})
        _write(root / _NODES / "0", {"properties": _properties(cpu_cores_count=8, simd_count=0), "gpu_id": 0})
        for node, card in enumerate(amd_cards, start=1):
            _write_amd_card(root, node, card)


def _write_amd_card(root: Path, node: int, card: Card) -> None:
    minor = 127 + node
    domain, bus, slot, function = (int(part, 16) for part in card.pci.replace(".", ":").split(":"))
    target = card.architecture.removeprefix("gfx")
    properties = _properties(
        cpu_cores_count=0,
        simd_count=192,
        gfx_target_version=int(target[:-2]) * 10_000 + int(target[-2], 16) * 100 + int(target[-1], 16),
        vendor_id=_AMD,
        device_id=0x744C,
        location_id=bus << 8 | slot << 3 | function,
        domain=domain,
        drm_render_minor=minor,
        unique_id=0 if card.uuid == "GPU-XX" else int(card.uuid.removeprefix("GPU-"), 16),
        local_mem_size=0,
    )
    _write(root / _NODES / str(node), {"properties": properties, "gpu_id": 1000 + node})
    device: dict[str, object] = {
        "product_name": card.name,
        "mem_info_vram_total": card.total,
        "mem_info_vram_used": card.total - card.free_bytes,
        "mem_info_gtt_total": card.gtt,
        "mem_info_gtt_used": 0,
    }
    if not card.integrated:
        device["mem_info_vram_vendor"] = "simulated"
    _write(root / f"sys/class/drm/renderD{minor}/device", device)
    _write(root / "dev/dri", {f"renderD{minor}": ""})


def _properties(**values: int) -> str:
    return "\n".join(f"{name} {value}" for name, value in values.items())


def _write(folder: Path, files: Mapping[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")
