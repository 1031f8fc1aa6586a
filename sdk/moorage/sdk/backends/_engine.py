"""What can be known of the installed engine without importing it."""

import functools
import importlib.util
import os
import re
import sys
from importlib import metadata
from pathlib import Path

from moorage.sdk import MoorageError

ENGINE = "llama"
"""The value of `Backend.engine` for every backend found here."""

ENGINE_PACKAGE = "llama-cpp-python"
"""The distribution that installs the engine."""

_MODULE = re.compile(r"(?:lib)?ggml-([a-z0-9]+)\.(?:so|dylib|dll)")
_NOT_GPUS = frozenset({"base", "cpu", "blas", "zendnn"})
_GGML_NAMES = {"rocm": "hip"}
_KINDS = {name: kind for kind, name in _GGML_NAMES.items()}


@functools.cache
def engine_version() -> str:
    """The installed version, without the local part that a prebuilt wheel may add."""
    try:
        return metadata.version(ENGINE_PACKAGE).partition("+")[0]
    except metadata.PackageNotFoundError as error:
        raise MoorageError(f"{ENGINE_PACKAGE} is not installed.", "Install Moorage again.") from error


def engine_libraries() -> Path | None:
    """The folder from which the engine will load its libraries."""
    if chosen := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(chosen)
    spec = importlib.util.find_spec("llama_cpp")
    return Path(spec.origin).with_name("lib") if spec and spec.origin else None


def linked_kinds() -> dict[str, Path]:
    """The backends that are linked into the engine, as in a prebuilt GPU wheel, and their libraries."""
    folder = engine_libraries()
    files = sorted(folder.glob("*ggml-*")) if folder else []
    return {kind: file for file in files if (kind := kind_of_module(file.name))}


def kind_of_module(file_name: str) -> str | None:
    """`rocm` for `libggml-hip.so`; None for a file that drives no device but the CPU."""
    found = _MODULE.fullmatch(file_name)
    return _KINDS.get(found[1], found[1]) if found and found[1] not in _NOT_GPUS else None


def module_name(kind: str) -> str:
    """The name that ggml's build gives to a module on this platform."""
    name = _GGML_NAMES.get(kind, kind)
    return f"ggml-{name}.dll" if sys.platform == "win32" else f"libggml-{name}.so"
