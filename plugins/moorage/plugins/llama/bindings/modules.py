"""Opening a ggml backend module, and saying exactly why one will not open."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from moorage.plugins.llama.bindings import engine_log, ggml
from moorage.plugins.llama.bindings.failures import first_error
from moorage.plugins.llama.bindings.linking import declared_size, needs
from moorage.sdk import BackendError
from moorage.sdk.backends import BuildRecord, kind_of_module

_MISSING = re.compile(r"(\S+): cannot open shared object file|Library not loaded: (\S+)")
_REBUILD = "Replace it with `moorage backend install` or `moorage backend build`."
_PROVIDERS = (
    (r"libcuda\.|nvcuda", "NVIDIA's driver"),
    (r"vulkan", "the Vulkan loader (package libvulkan1 or vulkan-loader) and the card's Vulkan driver"),
    (r"hip|roc|hsa", "the version of ROCm that provides it, with hipBLAS"),
)
_ENTRY_POINTS = {"rocm": "ggml_backend_cuda_reg", "vulkan": "ggml_backend_vk_reg"}
"""Of a backend that was built to be linked in, where the name is not its kind's."""
_VERDICTS = (
    (r"incompatible API version|undefined symbol: (_Z\w*)?ggml", "backend_stale", _REBUILD),
    (
        r"undefined symbol|version `.*' not found",
        "dependency_missing",
        "Update that library, or rebuild here.",
    ),
    (r"ggml_backend_init returned NULL", "driver_unusable", "Check the driver, then run `moorage doctor`."),
    (r"Operation not permitted|failed to map segment", "backend_unreadable", "Move it off the noexec mount."),
)


def open_module(path: Path) -> int:
    """Register the module with the engine, and return its registry entry. Raises `BackendError`."""
    libraries = [*(path.parent / name for name in BuildRecord.read(path.parent).preload), path]
    for library in libraries:
        _check_whole(library)
    *_, module = map(_open_library, libraries)
    kind = kind_of_module(path.name) or ""
    entry_point = getattr(module, _ENTRY_POINTS.get(kind, f"ggml_backend_{kind}_reg"), None)
    if entry_point is not None and not hasattr(module, "ggml_backend_init"):
        entry_point.restype = ctypes.c_void_p
        return _register(path, entry_point())
    with engine_log.capture() as log:
        registry = ggml.backend_load(os.fsencode(path))
    if registry is not None:
        return registry
    if "is not supported on this system" in log.text:
        cause = f"{path} was built for another processor."
        raise BackendError(cause, _REBUILD, problem="architecture_unsupported")
    raise _refusal(path, first_error(log))


def first_missing(library: Path) -> str | None:
    """A library that this one needs and that will not open. Windows does not say which it was."""
    with suppress(ValueError):
        for name in needs(library):
            beside = library.with_name(name)
            try:
                ctypes.CDLL(str(beside) if beside.exists() else name)
            except OSError:
                return first_missing(beside) if beside.exists() else name
    return None


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        named = _MISSING.search(str(error))
        missing = first_missing(path) if sys.platform == "win32" else named and (named[1] or named[2])
        if not missing:
            raise _refusal(path, str(error)) from error
        provider = next((name for sign, name in _PROVIDERS if re.search(sign, missing)), "its package")
        search_path = "" if sys.platform == "win32" else ", or add its folder to LD_LIBRARY_PATH"
        raise BackendError(
            f"{path} needs {missing}, which cannot be found.",
            f"Install {provider}{search_path}.",
            problem="dependency_missing",
        ) from error


def _register(path: Path, registry: int | None) -> int:
    """As `ggml_backend_load` would. A registry starts with the version of the API that it was built for."""
    if registry is None:
        raise _refusal(path, "ggml_backend_init returned NULL")
    theirs, ours = (ctypes.c_int.from_address(each).value for each in (registry, ggml.registry_at(0)))
    if theirs != ours:
        raise _refusal(path, f"incompatible API version (backend: {theirs}, current: {ours})")
    ggml.backend_register(registry)
    return registry


def _refusal(path: Path, reason: str) -> BackendError:
    problem, remedy = next(
        ((problem, remedy) for sign, problem, remedy in _VERDICTS if re.search(sign, reason)),
        ("backend_incomplete", _REBUILD),
    )
    return BackendError(f"{path} cannot be loaded: {reason}.", remedy, problem=problem)


def _check_whole(path: Path) -> None:
    """The system's loader maps a file that is cut short without complaint, and then dies reading it."""
    try:
        size, needed = path.stat().st_size, declared_size(path)
    except FileNotFoundError as error:
        raise BackendError(f"{path} is gone.", _REBUILD, problem="backend_incomplete") from error
    except OSError as error:
        remedy = "Let the user that runs Moorage read it."
        raise BackendError(
            f"{path} cannot be read: {error.strerror}.", remedy, problem="backend_unreadable"
        ) from error
    if size < needed:
        cause = f"{path} is cut short, at {size:,} of {needed:,} bytes."
        raise BackendError(cause, "Copy it again, or rebuild it.", problem="backend_incomplete")
