"""The converter's packages. They go in a folder of their own, so that torch never enters the server's."""

import asyncio
import hashlib
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import httpx

from moorage.plugins.sources.convert.external.process import run
from moorage.sdk import GIB, MoorageError, Progress, Report, format_bytes
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import holding
from moorage.sdk.packages import engine_cache, find_uv, pip_command
from moorage.sdk.store import DiskError

# The engine's own list pins a `transformers` that cannot read the tokenizers of current models.
REQUIREMENTS = ("torch==2.13.0", "transformers==5.27.1", "sentencepiece", "protobuf", "requests")


async def python_command(settings: StoreSettings, source: Path, report: Report) -> list[str]:
    """What runs a script with the converter's packages, which are installed on first need."""
    if settings.converter_python:
        return [settings.converter_python, "-I"]
    identity = f"{sys.implementation.cache_tag} {sysconfig.get_platform()} {REQUIREMENTS}"
    folder = engine_cache() / f"converter-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    waiting = Progress(status="waiting for another installation of the converter")
    async with holding(Path(f"{folder}.lock"), lambda: report(waiting)):
        if not await asyncio.to_thread(folder.is_dir):
            await _install(folder, await _torch_index(settings, source), report)
    start = "import runpy, site, sys; site.addsitedir(sys.argv.pop(1)); del sys.argv[0]"
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"{start}; runpy.run_path(sys.argv[0], None, '__main__')",
        str(folder),
    ]


async def _install(folder: Path, torch_index: str, report: Report) -> None:
    if (free := shutil.disk_usage(folder.parent).free) < 2 * GIB:
        cause = f"The converter needs 2 GiB in {folder.parent}, and only {format_bytes(free)} is free."
        raise DiskError(cause, "Free some space, or pull a GGUF repository of the model.")
    may_bring_cuda = sys.platform == "linux" and not torch_index
    size = "about 300 MB" + (", or 3 GB if its torch is built for CUDA" if may_bring_cuda else "")
    origin = "your package index" + (f" and {torch_index}" if torch_index else "")
    what = f"downloading {', '.join(REQUIREMENTS)} from {origin} ({size}) into {folder}"
    report(Progress(status=f"this model needs llama.cpp's converter, which is installed once: {what}"))
    scratch, failures = Path(f"{folder}.partial"), []
    for name, command in _installers(torch_index):
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        await asyncio.to_thread(scratch.mkdir)
        try:
            options = ["--quiet", "--only-binary", ":all:", "--target", str(scratch / "packages")]
            if not (fault := await run([*command, *options, *REQUIREMENTS], {"TMPDIR": str(scratch)})):
                await asyncio.to_thread((scratch / "packages").rename, folder)
                return
            failures.append(f"{name}: {fault}")
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
    raise MoorageError(
        f"The converter could not be installed ({'; '.join(failures) or 'there is no pip and no uv'}).",
        "Check the network, set `converter_python` to a Python that has those packages, or pull a GGUF.",
    )


def _installers(torch_index: str) -> Iterator[tuple[str, list[str]]]:
    extra = ["--extra-index-url", torch_index] if torch_index else []
    if pip := pip_command():
        yield "pip", [*pip, "--python", sys.executable, "install", "--no-input", "--no-compile", *extra]
    if uv := find_uv():
        best = ["--index-strategy", "unsafe-best-match"] if extra else []  # as pip does
        yield "uv", [uv, "pip", "install", "--python", sys.executable, *extra, *best]


async def _torch_index(settings: StoreSettings, source: Path) -> str:
    """Where Linux can get torch without CUDA. The engine names the place, which may be out of reach."""
    if settings.torch_index is not None or sys.platform != "linux":
        return settings.torch_index or ""
    listed = await asyncio.to_thread((source / "requirements/requirements-convert_hf_to_gguf.txt").read_text)
    index: str = re.findall(r"--extra-index-url (\S+)", listed)[0]
    try:
        async with httpx.AsyncClient(timeout=5) as client:
            return "" if (await client.head(f"{index}/torch/")).is_error else index
    except httpx.HTTPError:
        return ""
