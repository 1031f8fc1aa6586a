"""Which copy of the driver's library this process has, and which others are installed."""

import ctypes
import os
import re
import sys
from pathlib import Path

from moorage.plugins.llama.backends.sysfs import read
from moorage.sdk import Problem

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_FOLDERS = ("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu", "usr/lib/wsl/lib", "usr/local/nvidia/lib64")
_VERSION = re.compile(r"\d{3,}\.\d+(?:\.\d+)?")


def load() -> str | None:
    """Open the library as the bindings will, which are slow to import. Returns why it failed."""
    try:
        ctypes.CDLL(LIBRARY)
    except OSError as error:
        return str(error)
    return None


def loaded_path() -> Path | None:
    for line in read(Path("/proc/self/maps")).splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith("libcuda.so"):
            return path
    return None


def kernel_version(root: Path) -> str:
    found = _VERSION.search(read(root / "proc/driver/nvidia/version"))
    return found[0] if found else ""


def holder(root: Path, address: str) -> str:
    """The kernel driver that has a card, such as `nvidia`, `nouveau` or `vfio-pci`; empty for none."""
    try:
        return (root / "sys/bus/pci/devices" / address / "driver").readlink().name
    except OSError:
        return ""


def other_copies(root: Path, loaded: Path) -> list[Path]:
    """The libraries of other driver versions. Copies that name none, such as WSL's, belong to the one."""
    folders = [loaded.parent, *map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))]
    folders += [folder for pattern in _FOLDERS for folder in root.glob(pattern)]
    folders = [folder for folder in folders if os.access(folder, os.X_OK)]  # or `glob` may raise
    files = {path.resolve() for folder in folders for path in folder.glob("libcuda.so.*") if path.is_file()}
    return sorted(path for path in files if _VERSION.search(path.name) and path.name != loaded.name)


def duplicates(root: Path, loaded: Path | None) -> list[Problem]:
    others = other_copies(root, loaded) if loaded else []
    if not others:
        return []
    message = f"The NVIDIA driver's library is installed more than once. {loaded} was loaded, not "
    return [
        Problem(
            code="driver_duplicated",
            message=message + " or ".join(map(str, others)) + ".",
            remedy="Keep the version that `nvidia-smi` shows, remove the rest, and run `sudo ldconfig`.",
            severity="notice",
        )
    ]
