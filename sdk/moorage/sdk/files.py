"""Files that another process may be reading, and that a crash must not leave half written."""

import os
from pathlib import Path

from moorage.core.files import check_not_exhausted, move_durably, write_atomically

__all__ = ["Stamp", "check_not_exhausted", "move_durably", "stamp_of", "write_atomically"]

Stamp = tuple[int, int, int, int]
"""Differs whenever a file has been written or replaced."""


def stamp_of(path: str | Path) -> Stamp:
    stat = os.stat(path)  # noqa: PTH116 - listing does this for every file, and a Path costs more than the call
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
