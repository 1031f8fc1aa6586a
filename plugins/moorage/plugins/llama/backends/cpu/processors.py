"""What the processor is, and how many threads are worth running on it."""

import os
from pathlib import Path

from moorage.plugins.llama.backends.cpu import cgroups
from moorage.plugins.llama.backends.sysfs import parse_number, read, read_number

_MOST_CPUS = 8192  # the kernel's own limit

# The kernel's name for each instruction set that speeds up inference, and the engine's.
_FEATURES = {
    "avx": "avx",
    "avx2": "avx2",
    "fma": "fma",
    "f16c": "f16c",
    "avx512f": "avx512",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "avx_vnni": "avx_vnni",
    "amx_int8": "amx_int8",
    "asimddp": "dotprod",
    "i8mm": "matmul_int8",
    "sve": "sve",
}


def identify(root: Path) -> tuple[str, tuple[str, ...]]:
    """The processor's name and its useful instruction sets."""
    fields = _fields(root / "proc/cpuinfo")
    flags = set((fields.get("flags") or fields.get("Features", "")).split())
    return fields.get("model name", ""), tuple(name for flag, name in _FEATURES.items() if flag in flags)


def threads(root: Path) -> tuple[int, str]:
    """One for each fast physical core that this process may use, within its quota; and the reason.

    Threads meet at a barrier after every operation, so one that is throttled, shares a core or sits on an
    efficiency core holds up all the others.
    """
    allowed = _allowed(root)
    fast = allowed & parse_cpu_list(read(root / "sys/devices/cpu_core/cpus")) or allowed
    topology = root / "sys/devices/system/cpu"
    cores = len({read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in fast})
    quota = _quota(root)
    if quota is not None and quota < cores:
        return max(int(quota), 1), f"the control group allows {quota:g} CPUs"
    why = f"one for each {'physical' if fast == allowed else 'performance'} core"
    online = parse_cpu_list(read(topology / "online"))
    if len(allowed) < len(online):
        why += f"; affinity or a cpuset allows {len(allowed)} of {len(online)} CPUs"
    return cores, why


def parse_cpu_list(text: str) -> set[int]:
    """`0-3,8` as numbers. What is not a number or a range is passed over."""
    cpus: set[int] = set()
    for item in text.split(","):
        start, _, end = item.strip().partition("-")
        first, last = parse_number(start), parse_number(end or start)
        if first is not None and last is not None:
            cpus.update(range(first, min(last + 1, _MOST_CPUS)))
    return cpus


def _allowed(root: Path) -> set[int]:
    listed = _fields(root / "proc/self/status").get("Cpus_allowed_list", "")
    allowed = parse_cpu_list(listed) or set(range(os.cpu_count() or 1))
    # The list may name slots for processors that are not plugged in.
    return allowed & parse_cpu_list(read(root / "sys/devices/system/cpu/online")) or allowed


def _quota(root: Path) -> float | None:
    """The CPUs' worth of time that the tightest control group allows."""
    quotas = []
    for folder in cgroups.folders(root, "cpu"):
        if both := read(folder / "cpu.max"):
            time, period = map(parse_number, both.partition(" ")[::2])
        else:
            time, period = read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us")
        if time and period:
            quotas.append(time / period)
    return min(quotas, default=None)


def _fields(path: Path) -> dict[str, str]:
    """The first block of `name: value` lines."""
    rows = (line.partition(":") for line in read(path).partition("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}
