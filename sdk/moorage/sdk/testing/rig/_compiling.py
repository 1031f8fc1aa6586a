"""Compiles the stand-in libraries, once for each version of their source and of the engine."""

import asyncio
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from moorage.sdk import MoorageError
from moorage.sdk.backends import engine_version
from moorage.sdk.backends._engine import engine_libraries
from moorage.sdk.packages import engine_cache, engine_source

DRIVER = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
MODULE = "libggml-cuda.so"
NEEDY_MODULE = "needy-module.so"
"""The module again, linked against `ABSENT_LIBRARY`."""
ABSENT_LIBRARY = "libcublas.so.99"
LINKED_REGISTRY = "libggml.so.1"

_NATIVE = Path(__file__).with_name("native")


@functools.cache
def stand_ins() -> Path:
    """The folder that holds `DRIVER`, `NVML`, `MODULE` and `NEEDY_MODULE`."""
    return _cached("stand-ins", _compile_stand_ins)


@functools.cache
def linked_registry() -> Path:
    """The engine's own list of backends, compiled as for a CUDA wheel: it links `MODULE` and registers it."""
    return _cached("registry", _compile_registry) / LINKED_REGISTRY


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    sources = [Path(__file__), *sorted(_NATIVE.iterdir())]
    key = hashlib.sha256(engine_version().encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = engine_cache() / f"rig-{name}-{key[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(prefix=".rig-", dir=folder.parent) as scratch:
                made = Path(scratch, name)
                made.mkdir()
                make(made)
                made.rename(folder)
    return folder


def _compile_stand_ins(folder: Path) -> None:
    common = ["-O1", "-Wall", "-D_GNU_SOURCE", "-fvisibility=hidden", str(_NATIVE / "machine.c")]
    module = [*common, str(_NATIVE / "module.c"), *_ggml_options()]
    _compile("CC", folder / DRIVER, *common, _NATIVE / "driver.c")
    _compile("CC", folder / NVML, *common, _NATIVE / "nvml.c")
    _compile("CC", folder / MODULE, *module)
    _compile("CC", folder / ABSENT_LIBRARY, *common)
    _compile("CC", folder / NEEDY_MODULE, *module, "-Wl,--no-as-needed", folder / ABSENT_LIBRARY)


def _compile_registry(folder: Path) -> None:
    source = _source() / "ggml" / "src"
    options = ["-std=c++17", "-DGGML_USE_CPU", "-DGGML_USE_CUDA", "-Wl,-rpath,$ORIGIN", *_ggml_options()]
    files = [source / "ggml-backend-reg.cpp", source / "ggml-backend-dl.cpp"]
    _compile("CXX", folder / LINKED_REGISTRY, *files, stand_ins() / MODULE, *options)


def _ggml_options() -> list[str]:
    ggml = _source() / "ggml"
    return [f"-I{ggml}/include", f"-I{ggml}/src", f"-L{engine_libraries()}", "-lggml-base", "-lggml-cpu"]


def _compile(variable: str, library: Path, *arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get(variable) or {"CC": "cc", "CXX": "c++"}[variable])
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    try:
        done = subprocess.run([*compiler, *options, *map(str, arguments)], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise MoorageError(
            f"Simulated GPUs need {compiler[0]}.", f"Install it, or set {variable}."
        ) from error
    if done.returncode:
        raise MoorageError(f"The stand-in {library.name} did not compile:\n{done.stderr}")


def _source() -> Path:
    with ThreadPoolExecutor(1) as thread:  # the test's own thread may be running an event loop
        return thread.submit(lambda: asyncio.run(engine_source())).result()
