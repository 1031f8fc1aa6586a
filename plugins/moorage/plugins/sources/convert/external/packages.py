"""The converter's packages. They go in a folder of their own, so that torch never enters the server's."""

import asyncio
import hashlib
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from moorage.sdk import GIB, MIB, MoorageError, Progress, Report, format_bytes
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import Client, SourceError
from moorage.sdk.packages import engine_cache, install_packages, make_once
from moorage.sdk.store import DiskError
from moorage.sdk.terminal import confirm

# The engine's own list pins a `transformers` that cannot read the tokenizers of current models.
REQUIREMENTS = ("torch==2.13.0", "transformers==5.27.1", "sentencepiece", "protobuf", "requests")


async def python_command(settings: StoreSettings, source: Path, report: Report) -> list[str]:
    """What runs a script with the converter's packages, which are installed on first need."""
    if settings.converter_python:
        return [settings.converter_python, "-I"]
    identity = f"{sys.implementation.cache_tag} {sysconfig.get_platform()} {REQUIREMENTS}"
    name = f"converter-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    folder = await make_once(name, lambda scratch: _install(settings, source, scratch, report), report)
    start = "import runpy, site, sys; site.addsitedir(sys.argv.pop(1)); del sys.argv[0]"
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"{start}; runpy.run_path(sys.argv[0], None, '__main__')",
        str(folder),
    ]


async def _install(settings: StoreSettings, source: Path, scratch: Path, report: Report) -> Path:
    folder, torch_index = engine_cache(), await _torch_index(settings, source)
    if (free := shutil.disk_usage(folder).free) < 2 * GIB:
        cause = f"The converter needs 2 GiB in {folder}, and only {format_bytes(free)} is free."
        raise DiskError(cause, "Free some space, or pull a GGUF repository of the model.")
    may_bring_cuda = sys.platform == "linux" and not torch_index
    size = "about 300 MB" + (", or 3 GB if its torch is built for CUDA" if may_bring_cuda else "")
    origin = "your package index" + (f" and {torch_index}" if torch_index else "")
    what = f"{', '.join(REQUIREMENTS)} from {origin} ({size}) into {folder}"
    need = "model needs llama.cpp's converter, which is installed once"
    if not confirm(f"This {need}. Download {what}?"):
        raise MoorageError(
            "This model needs llama.cpp's converter, and you chose not to install it.",
            "Pull a GGUF repository of it instead: its name often ends in -GGUF.",
        )
    report(Progress(status=f"this {need}: downloading {what}"))
    remedy = "Check the network, set `converter_python` to a Python that has those packages, or pull a GGUF."
    return await install_packages(REQUIREMENTS, scratch, remedy, torch_index)


async def _torch_index(settings: StoreSettings, source: Path) -> str:
    """Where Linux can get torch without CUDA. The engine names the place, which may be out of reach."""
    if settings.torch_index is not None or sys.platform != "linux":
        return settings.torch_index or ""
    listed = await asyncio.to_thread((source / "requirements/requirements-convert_hf_to_gguf.txt").read_text)
    index: str = re.findall(r"--extra-index-url (\S+)", listed)[0]
    try:
        async with asyncio.timeout(10), Client(index, settings) as client:
            await client.read(f"{index}/torch/", 16 * MIB)
    except (SourceError, TimeoutError):
        return ""
    return index
