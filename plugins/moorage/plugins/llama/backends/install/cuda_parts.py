"""Puts a CUDA toolkit together from an `nvcc`, and from NVIDIA's wheels for whatever is not beside it.

A wheel has no `libcublas.so` to link against, only `libcublas.so.13`, and none has the driver's stub.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from moorage.sdk import MoorageError
from moorage.sdk.packages import engine_cache

_LIBRARY_FOLDERS = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu", "lib/x64")
_STUB = "int cuDeviceGet(void) { return 34; }"
"""The linker only has to record the driver's name, and does so if it takes one symbol from it."""


def wheel_roots(major: str = "*") -> list[Path]:
    """Where NVIDIA's wheels for CUDA 13 and later lie in this Python environment."""
    return [root for folder in sys.path for root in sorted(Path(folder).glob(f"nvidia/cu{major}"))]


def link_definitions(root: Path, others: Sequence[Path]) -> tuple[dict[str, str], list[Path]]:
    """What CMake must be told of libraries that it would not find, and those libraries."""
    definitions, unlinked = {}, []
    for name in ("cudart", "cublas", "cublasLt"):
        if not _find([root], f"lib{name}.so") and (found := _find([root, *others], f"lib{name}.so.*")):
            definitions[f"CUDA_{name}_LIBRARY"] = str(found)
            unlinked.append(found)
    if "CUDA_cudart_LIBRARY" in definitions:
        definitions["CUDA_CUDART"] = definitions["CUDA_cudart_LIBRARY"]
    if unlinked and not _find([root], "stubs/libcuda.so"):
        definitions["CUDA_cuda_driver_LIBRARY"] = str(_driver_stub())
    flags = [f"-L{root / 'lib'}"] if unlinked and not (root / "lib64").exists() else []
    flags += [word for other in others for word in ("-isystem", str(other / "include"))]
    if flags:
        definitions["CMAKE_CUDA_FLAGS"] = f"{shlex.join(flags)} {os.environ.get('CUDAFLAGS', '')}".strip()
    return definitions, unlinked


def _find(roots: Sequence[Path], pattern: str) -> Path | None:
    places = (root.glob(f"{folder}/{pattern}") for root in roots for folder in _LIBRARY_FOLDERS)
    return next((path for place in places for path in sorted(place)), None)


def _driver_stub() -> Path:
    stub = engine_cache() / "stubs" / "libcuda.so"
    if not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        draft = stub.with_suffix(f".{os.getpid()}")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", str(draft)]
        done = subprocess.run([*compiler, *options], input=_STUB, capture_output=True, text=True)
        if done.returncode:
            raise MoorageError(f"{compiler[0]} cannot make a library: {done.stderr}", "Install it again.")
        draft.replace(stub)
    return stub
