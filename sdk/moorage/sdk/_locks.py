"""Locks that order processes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

_POLL_SECONDS = 0.2


def file_lock(path: Path) -> "BaseFileLock":
    """A lock that ends with its process, and that any thread may release."""
    from filelock import FileLock  # slow to import, and most processes lock nothing

    return FileLock(path, thread_local=False)


@contextlib.asynccontextmanager
async def holding(path: Path, waiting: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """A file's lock, waited for without a thread."""
    lock = file_lock(path)
    while True:
        try:
            lock.acquire(blocking=False)
            break
        except TimeoutError:
            waiting()
            await asyncio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
