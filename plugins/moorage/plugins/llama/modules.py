"""Opening a ggml backend module, and saying exactly why one will not open."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path

from moorage.plugins.llama import engine_log, ggml
from moorage.plugins.llama.failures import first_error
from moorage.sdk import BackendError

_MISSING = re.compile(r"(\S+): cannot open shared object file|Library not loaded: (\S+)")
_REBUILD = "Build it again with `moorage backend build`."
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
_ELF_64_LITTLE = b"\x7fELF\x02\x01"
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_ELF_SEGMENT = struct.Struct("<8xQ16xQ")


def open_module(path: Path) -> int:
    """Register the module with the engine, and return its registry entry. Raises `BackendError`."""
    _check_whole(path)
    with engine_log.capture() as log:
        registry = ggml.backend_load(os.fsencode(path))
    if registry is not None:
        return registry
    reason = first_error(log).removeprefix(f"failed to load {path}: ")
    if missing := _MISSING.search(reason):
        library = missing[1] or missing[2]
        raise BackendError(
            f"{path} needs {library}, which cannot be found.",
            f"Install what provides {library}, or add its folder to LD_LIBRARY_PATH.",
            problem="dependency_missing",
        )
    if "is not supported on this system" in log.text:
        raise BackendError(
            f"{path} was built for another processor.", _REBUILD, problem="architecture_unsupported"
        )
    problem, remedy = next(
        ((problem, remedy) for sign, problem, remedy in _VERDICTS if re.search(sign, reason)),
        ("backend_incomplete", _REBUILD),
    )
    raise BackendError(f"{path} cannot be loaded: {reason}.", remedy, problem=problem)


def _check_whole(path: Path) -> None:
    """The system's loader maps a file that is cut short without complaint, and then dies reading it."""
    try:
        size, needed = path.stat().st_size, _size_needed(path)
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


def _size_needed(path: Path) -> int:
    """Where an ELF file says that it ends; 0 for any other file, which is left to the loader."""
    with path.open("rb") as file:
        header = file.read(_ELF_TABLES.size)
        if not header.startswith(_ELF_64_LITTLE) or len(header) < _ELF_TABLES.size:
            return 0
        segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_TABLES.unpack(header)
        ends: list[int] = [segments_at + segments * segment_size, sections_at + sections * section_size]
        if max(ends) <= os.fstat(file.fileno()).st_size:
            for index in range(segments):
                file.seek(segments_at + index * segment_size)
                with suppress(struct.error):
                    ends.append(sum(_ELF_SEGMENT.unpack(file.read(_ELF_SEGMENT.size))))
        return max(ends)
