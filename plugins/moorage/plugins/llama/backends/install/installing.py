"""Installs a backend: stage it, validate it, swap it in. Wherever this stops, the old one still works."""

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import AsyncFileLock
from msgspec.structs import replace

from moorage.plugins.llama.backends.architectures import cards_to_compile_for
from moorage.sdk import (
    CPU,
    Backend,
    BadRequestError,
    Config,
    Device,
    Host,
    Inventory,
    MoorageError,
    NotFoundError,
    Problem,
)
from moorage.sdk.backends import (
    BuildRecord,
    all_backends,
    engine_version,
    install_folder,
    read_folder,
    retired_folder,
)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_UNCHANGED = "Nothing was changed."


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name == CPU or name.endswith("-builtin"):
        raise BadRequestError(
            f'"{name}" cannot be the name of an installed backend.',
            'Choose another with --name: letters, digits, ".", "_" and "-", such as cuda-12.',
        )


def devices_for(kind: str, inventory: Inventory) -> list[Device]:
    """The local cards that a backend of this kind is meant to drive."""
    return [d for d in inventory.devices if d.id.startswith(f"{kind}:") and d.kind != "remote" and d.wanted]


async def install(host: Host, name: str, fill: Callable[[Path], None]) -> Inventory:
    """Install what `fill` puts in an empty folder, if it passes. Returns what validation found."""
    target = install_folder(host.config) / name
    staged = target.with_name(".staged")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        async with _lock(host.config):
            _delete(staged)  # what an install that was killed left behind
            staged.mkdir()
            try:
                fill(staged)
                _open_to_all(staged)
                trial = await _validate(host, read_folder(staged, name), target)
                _swap(staged, target)
            finally:
                _delete(staged)
    except OSError as error:
        raise MoorageError(
            f'Backend "{name}" could not be installed: {error}.',
            f"Check the free space and the permissions of {target.parent}. {_UNCHANGED}",
        ) from error
    return trial


async def uninstall(config: Config, name: str) -> Path:
    """Delete an installed backend. One that lies anywhere else is not Moorage's to delete."""
    found = {backend.name: backend for backend in all_backends(config)}
    if name not in found and name != CPU:
        raise NotFoundError(f'There is no backend "{name}".', f"There are: {', '.join([CPU, *found])}.")
    path = found[name].path if name in found else None
    if path is None:
        raise MoorageError(f'Backend "{name}" is part of the engine.', "It cannot be removed alone.")
    folder = Path(path)
    if folder.parent != install_folder(config):
        raise MoorageError(
            f'Backend "{name}" is in {folder}, which Moorage did not install.',
            "Delete that folder yourself, or take its parent out of [backends] paths.",
        )
    try:
        async with _lock(config):
            _withdraw(folder)
    except OSError as error:
        raise MoorageError(f"{folder} could not be deleted: {error}.", "Check its permissions.") from error
    return folder


def copy_backend(source: Path, backend: Backend, staged: Path) -> None:
    """Copy a folder, with the libraries bundled in it. Gives it a record if it has none."""
    for entry in source.iterdir():
        if entry.is_symlink() and entry.resolve().parent == source.resolve():
            (staged / entry.name).symlink_to(entry.resolve().name)  # a library's other names
        elif entry.is_dir():
            shutil.copytree(entry, staged / entry.name)
        else:
            shutil.copyfile(entry, staged / entry.name)
    if not (staged / BuildRecord.FILE_NAME).exists():
        # It is kept only if it works with this engine. With that on record, an upgrade makes it stale.
        BuildRecord(kind=backend.kind, engine_version=engine_version()).write(staged)


def refusal(name: str, problems: Sequence[Problem]) -> MoorageError:
    causes = " ".join(dict.fromkeys(f"{problem.message} [{problem.code}]" for problem in problems))
    remedies = dict.fromkeys([*(problem.remedy for problem in problems), _UNCHANGED])
    return MoorageError(f'Backend "{name}" was not installed. {causes}', " ".join(remedies))


async def _validate(host: Host, backend: Backend, target: Path) -> Inventory:
    if backend.problems:
        raise refusal(backend.name, backend.problems)
    before = await host.inventory()
    cards = devices_for(backend.kind, before)
    slow = cards_to_compile_for(backend, cards)
    if slow:
        print(
            f"The driver must first compile the kernels for {', '.join(slow)}, which can take minutes.",
            file=sys.stderr,
        )
    trial = await host.validate(replace(backend.claiming(cards), compiles_for=slow))
    proved = {device.id for device in trial.devices if device.usable and device.id != CPU}
    problems = replace(trial, problems=()).all_problems()  # what providers met is not this backend's fault
    if backend.kind == "rpc":
        # It drives no device of this machine, and workers are validated as they come: it need only open.
        if faults := [problem for problem in problems if problem.severity == "fault"]:
            raise refusal(backend.name, faults)
        return replace(trial, backends=())
    if not proved:
        raise refusal(backend.name, problems)
    old = {other.name for other in before.backends if other.path == str(target)}
    if stranded := [d.id for d in before.devices if old & set(d.backends) and d.id not in proved]:
        raise MoorageError(
            f'The installed backend "{backend.name}" drives {", ".join(stranded)}, and the new one does not.',
            f"Install it beside the old one with --name, or remove the old one first. {_UNCHANGED}",
        )
    return trial


def _swap(staged: Path, target: Path) -> None:
    """Between the two renames the retired folder stands in, so there is no moment without a backend."""
    retired = retired_folder(target)
    if target.exists() or target.is_symlink():
        _delete(retired)
        target.rename(retired)
    staged.rename(target)
    _delete(retired)


def _withdraw(folder: Path) -> None:
    """Hide it first, so that no server meets half of it."""
    hidden = folder.with_name(".removed")
    _delete(hidden)
    _delete(retired_folder(folder))  # or that would come back into use
    _delete(folder.rename(hidden))


def _open_to_all(folder: Path) -> None:
    """The server often runs as another user than the one who installs, whatever that one's umask."""
    for path in (folder.parent, folder, *folder.rglob("*")):
        wanted = 0o755 if path.is_dir() else 0o644
        if path.stat().st_mode & wanted != wanted:
            path.chmod(path.stat().st_mode | wanted)


def _lock(config: Config) -> AsyncFileLock:
    return AsyncFileLock(install_folder(config) / ".lock")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
