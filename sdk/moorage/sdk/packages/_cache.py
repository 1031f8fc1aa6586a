"""The folder in which downloads and builds are kept."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from platformdirs import user_cache_path

from moorage.sdk import Progress, Report
from moorage.sdk._locks import holding


def engine_cache() -> Path:
    """Where sources, packages and build folders are kept. Deleting it loses nothing but time."""
    return user_cache_path("moorage") / "engine"


async def make_once(name: str, make: Callable[[Path], Awaitable[Path]], report: Report) -> Path:
    """The cache's folder `name`. It appears only when whole, and only one process at a time makes it.

    If it is missing, `make` is given an empty scratch folder, and returns the folder to keep from within it.
    """
    folder, scratch = engine_cache() / name, engine_cache() / f"{name}.partial"
    folder.parent.mkdir(parents=True, exist_ok=True)
    waiting = Progress(status=f"waiting for another process to make {folder}")
    async with holding(Path(f"{folder}.lock"), lambda: report(waiting)):
        if not folder.is_dir():
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)  # left by a killed process
            scratch.mkdir()
            try:
                (await make(scratch)).rename(folder)
            finally:
                await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
    return folder
