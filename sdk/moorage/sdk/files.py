"""Files that another process may be reading, and that a crash must not leave half written."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import msgspec

from moorage.core.config.text import decode_text
from moorage.core.files import check_not_exhausted, move_durably, write_atomically

__all__ = [
    "FileCache",
    "Stamp",
    "check_not_exhausted",
    "decode_text",
    "extend_sparsely",
    "move_durably",
    "stamp_of",
    "write_atomically",
]

_T = TypeVar("_T")
_FSCTL_SET_SPARSE = 0x900C4

Stamp = tuple[int, int, int, int]
"""Differs whenever a file has been written or replaced."""


def stamp_of(path: str | Path) -> Stamp | None:
    """The file's stamp, or None if it cannot be found."""
    try:
        stat = os.stat(path)  # noqa: PTH116 - listing does this for every file, and a Path costs more than the call
    except (OSError, ValueError):
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class _Entry(msgspec.Struct):
    version: int
    stamp: Stamp
    value: msgspec.Raw


class FileCache(Generic[_T]):
    """Remembers what `read` learns from a file, until the file or `version` changes."""

    def __init__(self, name: str, version: int, kind: type[_T], read: Callable[[Path], _T]) -> None:
        self._name, self._version, self._kind, self._read = name, version, kind, read
        self._in_memory = lru_cache(maxsize=4096)(self._on_disk)

    def get(self, path: Path, home: str | None = None) -> _T:
        """Given Moorage's `home`, the answer also outlives this process."""
        stamp = stamp_of(path)
        return self._in_memory(path, stamp, home) if stamp else self._read(path)

    def _on_disk(self, path: Path, stamp: Stamp, home: str | None) -> _T:
        if home is None:
            return self._read(path)
        file = Path(home, "cache", self._name, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            entry = msgspec.json.decode(file.read_bytes(), type=_Entry)
            if (entry.version, entry.stamp) == (self._version, stamp):
                return msgspec.json.decode(entry.value, type=self._kind)
        value = self._read(path)
        entry = _Entry(self._version, stamp, msgspec.Raw(msgspec.json.encode(value)))
        with contextlib.suppress(OSError):  # a full or read-only disk costs only time
            write_atomically(file, msgspec.json.encode(entry), durable=False)
        return value


def extend_sparsely(file: BinaryIO, size: int) -> None:
    """Lengthen a file to `size` with a hole, which takes no disk. On Windows `truncate` would write zeros."""
    if file.seek(0, os.SEEK_END) < size:
        _allow_holes(file)
        file.seek(size - 1)
        file.write(b"\0")


def _allow_holes(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        control = ctypes.WinDLL("kernel32", use_last_error=True).DeviceIoControl
        if not control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None):
            raise ctypes.WinError(ctypes.get_last_error())
