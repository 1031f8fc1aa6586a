"""Getting the models and the other servers, where they were not given."""

import asyncio
import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.peers.client import BenchmarkError
from moorage.plugins.llama.backends.install.compiling import default_jobs
from moorage.sdk.packages import engine_source
from moorage.sdk.testing import run_cli

CACHE = user_cache_path("moorage-benchmarks")
_PULL_SECONDS = 4 * 3600
_BUILD_REMEDY = "Install CMake and a C++ compiler, or give --llama-server."


def find_model(reference: str) -> Path:
    return find_files(reference)[0]


def find_files(reference: str) -> list[Path]:
    """A GGUF file as it is, or anything that `moorage pull` takes. Its projector follows, if it has one."""
    if Path(reference).is_file():
        return [Path(reference).resolve()]
    home = CACHE / "home"
    if (
        run_cli("show", reference, home=home).returncode
        and (pull := run_cli("pull", reference, home=home, seconds=_PULL_SECONDS)).returncode
    ):
        raise BenchmarkError(pull.stderr.strip())
    shown = json.loads(run_cli("show", reference, "--json", home=home).stdout)
    return [Path(file) for file in (shown["files"][0], shown["projector"]) if file]


def build_llama_server() -> Path:
    """From the source of the installed engine. `CMAKE_ARGS` adds a GPU, as it does for the engine itself."""
    source = asyncio.run(engine_source())
    folder = CACHE / f"llama-server-{source.parent.parent.name}"
    configure_llama_server(source, folder)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or default_jobs()
    _run(["cmake", "--build", folder, "--target", "llama-server", "-j", jobs], _BUILD_REMEDY)
    return folder / "bin" / "llama-server"


def configure_llama_server(source: Path, folder: Path) -> None:
    off = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "OPENSSL", "BUILD_UI", "USE_PREBUILT_UI")
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in off)]
    options += os.environ.get("CMAKE_ARGS", "").split()
    _run(["cmake", "-S", source, "-B", folder, *options], _BUILD_REMEDY)


def find_ollama() -> Path:
    """The one on the path, or else conda-forge's."""
    prefix = CACHE / "ollama"
    if found := shutil.which("ollama") or shutil.which("ollama", path=prefix / "bin"):
        return Path(found)
    command = ["micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", "ollama"]
    _run(command, "Install micromamba, or give --ollama.")
    return prefix / "bin" / "ollama"


def _run(command: Sequence[str | Path | object], remedy: str) -> None:
    try:
        subprocess.run(list(map(str, command)), check=True, stdout=2)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"{command[0]} failed: {error}. {remedy}") from error
