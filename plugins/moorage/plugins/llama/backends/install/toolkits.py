"""Build tools from wheels, unpacked into the cache, for a machine that has none installed."""

import asyncio
import hashlib
import sys
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from moorage.plugins.llama.backends.architectures import parse_version
from moorage.plugins.llama.backends.install.build_config import (
    CUDA_TOOLS,
    BuildConfig,
    MissingToolsError,
    make_build_config,
)
from moorage.plugins.llama.backends.install.display import shown
from moorage.plugins.llama.backends.wheels import command_for, platform_fault
from moorage.sdk import MoorageError, Progress, Report
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages import download_packages, make_once

_FIRST_NVCC_WHEEL = (13, 0)
_OLDEST_CARD = (7, 5)


async def find_tools(
    kind: str, architectures: Sequence[str], toolkit: Path | None, driver: str, settings: StoreSettings
) -> BuildConfig:
    """A build configuration from the tools that are here, with wheels in place of those that are not."""
    try:
        return make_build_config(kind, architectures, toolkit)
    except MissingToolsError as error:
        lacking = set(str(error.details["names"]).split()) - {"cmake", "make"}
        may_fetch = kind == "cuda" and not toolkit and sys.platform == "linux" and lacking <= CUDA_TOOLS
        cuda = cuda_requirement(architectures, driver) if lacking and may_fetch else None
        if lacking and not cuda:
            has_wheel = kind != "rpc" and not platform_fault(kind)
            prebuilt = f" {command_for(kind)} needs no tools." if has_wheel else ""
            raise MoorageError(error.cause, error.remedy + prebuilt) from error
    if cuda:
        toolkit = await shown(partial(_unpacked, cuda, settings)) / "nvidia" / "cu13"
    programs: list[Path] = []
    for name in ("cmake", "ninja"):  # both, as an older CMake may not know this CUDA
        folder = await shown(partial(_unpacked, name, settings))
        programs += (*folder.glob("*/data/bin"), *folder.glob("*.data/scripts"), folder / "bin")
    return make_build_config(kind, architectures, toolkit, programs)


def cuda_requirement(architectures: Sequence[str], driver: str) -> str | None:
    """NVIDIA's compiler wheels, no newer than the driver if there is one; None if they will not do."""
    major, minor = parse_version(driver) or _FIRST_NVCC_WHEEL
    oldest = min(filter(None, map(parse_version, architectures)), default=_OLDEST_CARD)
    if (major, minor) < _FIRST_NVCC_WHEEL or oldest < _OLDEST_CARD:
        return None
    return f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart,cublas,nvml]>=13,<13.{minor + 1 if major == 13 else 99}"


async def _unpacked(requirement: str, settings: StoreSettings, report: Report) -> Path:
    """A folder laid out like `site-packages`. Once it is there, it needs no network."""

    async def fetch(scratch: Path) -> Path:
        report(Progress(status=f"finding {requirement}"))
        archives = await download_packages(requirement, settings, report)
        return await asyncio.to_thread(_unpack, archives, scratch / "unpacked")

    return await make_once(f"tools-{hashlib.sha256(requirement.encode()).hexdigest()[:12]}", fetch, report)


def _unpack(archives: Sequence[Path], folder: Path) -> Path:
    for path in archives:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                Path(archive.extract(member, folder)).chmod(0o755 if _runs(member) else 0o644)
    for path in archives:
        path.unlink()
    return folder


def _runs(member: zipfile.ZipInfo) -> bool:
    return member.is_dir() or bool(member.external_attr >> 16 & 0o111)
