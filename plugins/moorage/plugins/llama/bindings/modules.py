"""Opening a ggml backend module, and saying exactly why one will not open."""

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path

from moorage.plugins.llama.bindings import ggml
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
"""The entry point of a backend that was built to be linked in, where it is not named after its kind."""
_PROBLEMS = (
    (r"undefined symbol: (_Z\w*)?ggml", "backend_stale", _REBUILD),
    (
        r"undefined symbol|version `.*' not found",
        "dependency_missing",
        "Update that library, or rebuild here.",
    ),
    (r"Operation not permitted|failed to map segment", "backend_unreadable", "Move it off the noexec mount."),
)


def open_module(path: Path) -> int:
    """Register the module with the engine, and return its registry entry. Raises `BackendError`."""
    libraries = [*(path.parent / name for name in BuildRecord.read(path.parent).preload), path]
    for library in libraries:
        _check_whole(library)
    *_, module = map(_open_library, libraries)
    kind = kind_of_module(path.name) or ""
    # These are the steps of `ggml_backend_load`, which would tell which one failed only in the log.
    if hasattr(module, "ggml_backend_score") and not module.ggml_backend_score():
        cause = f"{path} was built for another processor."
        raise BackendError(cause, _REBUILD, problem="architecture_unsupported")
    for name in ("ggml_backend_init", _ENTRY_POINTS.get(kind, f"ggml_backend_{kind}_reg")):
        if (entry_point := getattr(module, name, None)) is not None:
            entry_point.restype = ctypes.c_void_p
            return _register(path, entry_point())
    raise _refusal(path, "failed to find ggml_backend_init in it")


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
    """Register a backend after checking its API version, which is the first field of its registry."""
    if registry is None:
        cause = f"{path} cannot be loaded: ggml_backend_init returned NULL."
        raise BackendError(cause, "Check the driver, then run `moorage doctor`.", problem="driver_unusable")
    theirs, ours = (ctypes.c_int.from_address(each).value for each in (registry, ggml.registry_at(0)))
    if theirs != ours:
        cause = f"{path} cannot be loaded: incompatible API version (backend: {theirs}, current: {ours})."
        raise BackendError(cause, _REBUILD, problem="backend_stale")
    ggml.backend_register(registry)
    return registry


def _refusal(path: Path, reason: str) -> BackendError:
    """Choose the problem and the remedy from what the system's loader said."""
    problem, remedy = next(
        ((problem, remedy) for sign, problem, remedy in _PROBLEMS if re.search(sign, reason)),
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
