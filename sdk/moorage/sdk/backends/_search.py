"""Finds every backend on the machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from moorage.sdk import Backend, Config, Device
from moorage.sdk.backends._cuda import has_machine_code
from moorage.sdk.backends._engine import ENGINE, linked_kinds
from moorage.sdk.backends._folders import REMEDIES, UNKNOWN_KIND, fingerprint, read_folder, unreadable

_RETIRED = ".retired-"
_JOIN = "+"


def find_backends(config: Config, kind: str, devices: Sequence[Device]) -> list[Backend]:
    """The backends of one kind, each claiming all of `devices`. Validation decides which claims hold."""
    return [claim(backend, devices) for backend in all_backends(config) if backend.kind == kind]


def all_backends(config: Config) -> list[Backend]:
    """Those linked into the engine, those installed, then those in `[backends] paths`. Names are unique."""
    found = [
        Backend(
            name=f"{kind}-builtin",
            engine=ENGINE,
            kind=kind,
            fingerprint=fingerprint([library]),
            remedies=REMEDIES.get(kind, {}),
        )
        for kind, library in linked_kinds().items()
    ]
    roots = [install_folder(config), *map(Path, config.backends.paths)]
    for root in {os.path.realpath(root): root for root in roots}.values():
        for backend in _search(root):
            # The CPU's backend is not found here, but it has a name too.
            taken = {"cpu", *(other.name for other in found)}
            found.append(replace(backend, name=_free_name(backend.name, taken)))
    return found


def claim(backend: Backend, devices: Sequence[Device]) -> Backend:
    return replace(backend, devices=tuple(device.id for device in devices))


def cards_to_compile_for(backend: Backend, cards: Sequence[Device]) -> tuple[str, ...]:
    """The NVIDIA cards for which a prebuilt backend has only PTX, which the driver compiles on first use."""
    if backend.kind != "cuda" or "flavour" not in backend.details:
        return ()
    built_for = backend.details.get("architectures", "").split()
    return tuple(card.id for card in cards if not has_machine_code(built_for, card.architecture))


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


def install_folder(config: Config) -> Path:
    """Where the `moorage backend` commands put backends."""
    return Path(config.home, "backends")


def retired_folder(folder: Path) -> Path:
    """Where a backend waits while it is being replaced. It stays in use until its successor is in place."""
    return folder.with_name(_RETIRED + folder.name)


def _search(root: Path) -> Iterator[Backend]:
    try:
        with os.scandir(root) as entries:
            names = {entry.name for entry in entries if entry.is_symlink() or entry.is_dir()}
    except FileNotFoundError:
        return
    except OSError as error:
        problems = (unreadable(root, root, error),)
        yield Backend(name=root.name, engine=ENGINE, kind=UNKNOWN_KIND, path=str(root), problems=problems)
        return
    for name in sorted({name.removeprefix(_RETIRED) for name in names}):
        folder = root / name if name in names else retired_folder(root / name)
        if not name.startswith(".") and name != "lost+found" and not os.path.isfile(folder):  # noqa: PTH113
            yield read_folder(folder, name)


def _free_name(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}~{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
