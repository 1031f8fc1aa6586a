"""Files that another process may be reading, and that a crash must not leave half written."""

import os
import secrets
import sys
from pathlib import Path

from moorage.core.errors import exhaustion


def check_not_exhausted(error: OSError) -> None:
    """Call it before taking a file that cannot be opened for an absent one: the fault may be the server's."""
    if overloaded := exhaustion(error):
        raise overloaded from error


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Readers see the old content or the new. If `durable`, so does the machine after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(data)
        if durable:
            move_durably(temporary, path)
        else:
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def move_durably(source: Path, target: Path) -> None:
    """Rename a file, after its content is on the disk and before anything that is written next."""
    _sync(source, os.O_RDWR)
    source.replace(target)
    if sys.platform != "win32":
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
