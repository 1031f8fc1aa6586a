"""How much RAM a new model could take without being killed or pushing out a running one.

File cache counts as free, or reading a model would seem to use up the room to load it. Pages that some
process has mapped do not, as the weights of running models are among them.
"""

from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.backends.cpu import cgroups
from moorage.plugins.llama.backends.sysfs import read_number, read_table
from moorage.sdk import KIB, MoorageError


class Room(NamedTuple):
    total: int
    free: int
    limited: bool = False
    """Whether a control group sets the total."""


def measure(root: Path) -> Room:
    host = _host(root / "proc/meminfo")
    groups = [room for folder in cgroups.folders(root, "memory") if (room := _group(folder))]
    tightest = min([host, *groups], key=lambda room: room.total)
    return tightest._replace(free=min(room.free for room in [host, *groups]))


def _host(path: Path) -> Room:
    sizes = {name: size * KIB for name, size in read_table(path).items()}
    if "MemTotal" not in sizes:
        raise MoorageError(f"{path} does not give the size of memory.", "Mount /proc, or set `root`.")
    available = sizes.get("MemAvailable", sizes.get("MemFree", 0))
    return Room(sizes["MemTotal"], max(available - _mapped_files(sizes, "Mapped", "Shmem"), 0))


def _group(folder: Path) -> Room | None:
    stat = read_table(folder / "memory.stat")
    if (used := read_number(folder / "memory.usage_in_bytes")) is not None:
        limits = [read_number(folder / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
        cache = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        mapped = _mapped_files(stat, "total_mapped_file", "total_shmem")
    else:
        used = read_number(folder / "memory.current") or 0
        limits = [read_number(folder / "memory.max"), read_number(folder / "memory.high")]
        cache = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        mapped = _mapped_files(stat, "file_mapped", "shmem")
    limit = min((limit for limit in limits if limit is not None), default=None)
    if limit is None:
        return None
    free = limit - used + max(cache - mapped, 0)
    return Room(limit, min(max(free, 0), limit), limited=True)


def _mapped_files(sizes: dict[str, int], mapped: str, shared: str) -> int:
    """The kernel counts shared memory as mapped, but never as cache that it could drop."""
    return max(sizes.get(mapped, 0) - sizes.get(shared, 0), 0)
