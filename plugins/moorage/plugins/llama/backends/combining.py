"""Backends that open several modules in one process."""

import os
from pathlib import Path

from msgspec.structs import replace

from moorage.sdk import Backend

_JOIN = "+"


def combine(first: Backend, second: Backend) -> Backend:
    """A backend that opens both in one process, so that a model can span their devices."""
    modules = os.pathsep.join(str(module) for part in (first, second) for module in modules_of(part))
    return replace(
        second,
        name=f"{first.name}{_JOIN}{second.name}",
        devices=first.devices + second.devices,
        fingerprint=first.fingerprint + second.fingerprint,
        details={"module": modules, "kinds": f"{first.kind}{_JOIN}{second.kind}"},
        problems=first.problems + second.problems,
        compiles_for=first.compiles_for + second.compiles_for,
    )


def modules_of(backend: Backend) -> list[Path]:
    """The modules that the engine must load. There are none for a backend that is linked into it."""
    return [Path(path) for path in backend.details.get("module", "").split(os.pathsep) if path]


def kinds_of(backend: Backend) -> list[str]:
    """Its kind; or, for a combined backend, the kind of each part."""
    return backend.details.get("kinds", backend.kind).split(_JOIN)
