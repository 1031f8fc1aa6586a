"""Hashing a large file without holding up the event loop."""

import asyncio
import hashlib
from pathlib import Path

from moorage.sdk import MIB


async def hash_file(path: Path) -> str:
    """A file's digest. It is read in steps, so that cancelling need not wait for 40 GB."""
    digest = hashlib.sha256()

    def step(offset: int) -> int:
        with path.open("rb") as file:
            file.seek(offset)
            for _ in range(64):
                digest.update(file.read(MIB))
            return file.tell()

    offset = 0
    while (reached := await asyncio.to_thread(step, offset)) > offset:
        offset = reached
    return f"sha256:{digest.hexdigest()}"
