"""Finds every backend on the machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from moorage.sdk import Backend, Config, Device
from moorage.sdk.backends._engine import ENGINE, linked_kinds
from moorage.sdk.backends._folders import REMEDIES, UNKNOWN_KIND, fingerprint, read_folder, unreadable

_RETIRED = ".retired-"


def find_backends(config: Config, kind: str, devices: Sequence[Device]) -> list[Backend]:
    """The backends of one kind, each claiming all of `devices`. Validation decides which claims hold."""
    return [backend.claiming(devices) for backend in all_backends(config) if backend.kind == kind]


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
