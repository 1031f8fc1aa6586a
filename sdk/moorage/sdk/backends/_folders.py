"""Reads one backend folder, and says what is wrong with it."""

import getpass
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import msgspec

from moorage.sdk import Backend, BadRequestError, Problem
from moorage.sdk.backends._engine import (
    ENGINE,
    ENGINE_PACKAGE,
    engine_version,
    kind_of_module,
    linked_kinds,
    module_name,
)
from moorage.sdk.files import decode_text
from moorage.sdk.terminal import shell_command

RECORD_VERSION = 1
UNKNOWN_KIND = "unknown"
"""The kind of a folder that is too damaged to tell."""

REMEDIES = {
    "vulkan": {
        "wrong_result": "Update the Vulkan driver, or set GGML_VK_DISABLE_COOPMAT=1 wherever Moorage runs: "
        "some drivers compute cooperative matrices wrongly. Undo any overclocking."
    }
}
"""Each kind's `Backend.remedies`."""

_BUILDABLE = ("cuda", "rocm", "vulkan", "rpc")


class BuildRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `backend.json`. A folder made by hand may leave out any part, or the file."""

    FILE_NAME: ClassVar[str] = "backend.json"

    version: int = RECORD_VERSION
    kind: str = ""
    engine_version: str = ""
    architectures: tuple[str, ...] = ()
    """As devices spell them: `8.6`, `gfx1100`."""
    toolkit: str = ""
    toolkit_folder: str = ""
    """The `--toolkit` that it was built with. A renewal uses it again, if it is still there."""
    built: str = ""
    files: dict[str, int] = {}
    """The size of each file, by which a partial copy is known."""
    flavour: str = ""
    """The prebuilt wheel that it was taken from, such as `cu124`."""
    preload: tuple[str, ...] = ()
    """Libraries to open before the module, in order, so that it binds to these whatever the search path."""

    @staticmethod
    def read(folder: Path) -> "BuildRecord":
        """An empty one if the folder has none."""
        file = folder / BuildRecord.FILE_NAME
        if not file.is_file():
            return BuildRecord()
        return msgspec.json.decode(decode_text(file.read_bytes()), type=BuildRecord)

    def write(self, folder: Path) -> None:
        (folder / BuildRecord.FILE_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def read_folder(folder: Path, name: str) -> Backend:
    """The backend in `folder`, claiming no device yet. Whatever is amiss is among its problems."""
    backend = Backend(name=name, engine=ENGINE, kind=_kind_by_name(name), path=str(folder))
    try:
        files = sorted(folder.iterdir())
        modules = {file: kind for file in files if (kind := kind_of_module(file.name))}
        backend = msgspec.structs.replace(backend, kind=next(iter(modules.values()), backend.kind))
        return _describe(backend, folder, files, list(modules))
    except FileNotFoundError as error:
        fault = _incomplete(backend, f"{error.filename} is missing, or is a link to nothing")
    except OSError as error:
        fault = unreadable(Path(error.filename or folder), folder, error)
    except (msgspec.DecodeError, BadRequestError, ValueError, RecursionError) as error:
        fault = _incomplete(backend, f"its {BuildRecord.FILE_NAME} is damaged ({error})")
    return msgspec.structs.replace(backend, problems=(fault,))


def fingerprint(files: Iterable[Path]) -> str:
    """Changes when a file is replaced, rewritten or given other permissions, or the engine is upgraded."""
    states = [(file.name, file.stat()) for file in files if file.exists()]
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ino, s.st_mode) for name, s in states]
    return hashlib.sha256(repr((engine_version(), facts)).encode()).hexdigest()[:16]


def unreadable(path: Path, folder: Path, error: OSError) -> Problem:
    return Problem(
        code="backend_unreadable",
        message=f'User "{_user()}" cannot read {path}: {error.strerror}.',
        remedy=f"Run `{shell_command('chmod', '-R', 'a+rX', str(folder))}`, and check the folders above it.",
    )


def rebuild_remedy(backend: Backend) -> str:
    if backend.kind not in _BUILDABLE:
        return f"Replace it with `moorage backend add DIR`, or delete {backend.path}."
    name = () if backend.name == backend.kind else ("--name", backend.name)
    verb = "build" if backend.kind == "rpc" else "install"
    return (
        f"Run `{shell_command('moorage', 'backend', verb, backend.kind, *name)}`, or delete {backend.path}."
    )


def _describe(backend: Backend, folder: Path, files: list[Path], modules: list[Path]) -> Backend:
    record = BuildRecord.read(folder)
    if not modules and record.kind:
        backend = msgspec.structs.replace(backend, kind=record.kind)
    for module in modules:
        module.open("rb").close()  # only an attempt tells the truth under ACLs and security modules
    details = {
        "module": str(modules[0]) if modules else "",
        "architectures": " ".join(record.architectures),
        "toolkit": record.toolkit,
        "built": record.built,
        "flavour": record.flavour,
    }
    fault = _stale(backend, record) or _damage(backend, folder, record, modules) or _conflict(backend)
    return msgspec.structs.replace(
        backend,
        fingerprint=fingerprint(files),
        details={key: value for key, value in details.items() if value},
        problems=(fault,) if fault else (),
        remedies=REMEDIES.get(backend.kind, {}),
    )


def _stale(backend: Backend, record: BuildRecord) -> Problem | None:
    if record.version > RECORD_VERSION:
        origin = f"was made by a newer Moorage (its {BuildRecord.FILE_NAME} has version {record.version})"
    elif record.engine_version not in ("", engine_version()):
        origin = f"was built for {ENGINE_PACKAGE} {record.engine_version}, not {engine_version()}"
    else:
        return None
    message = f'Backend "{backend.name}" {origin}.'
    remedy = rebuild_remedy(backend)
    if record.built and record.kind in _BUILDABLE:
        remedy = "Run `moorage backend renew`."
    return Problem(code="backend_stale", message=message, remedy=remedy)


def _damage(backend: Backend, folder: Path, record: BuildRecord, modules: list[Path]) -> Problem | None:
    if not modules:
        wanted = "ggml module" if backend.kind == UNKNOWN_KIND else module_name(backend.kind)
        return _incomplete(backend, f"{folder} has no {wanted}")
    if len(modules) > 1:
        return Problem(
            code="backend_conflict",
            message=f"{folder} holds several modules: {', '.join(module.name for module in modules)}.",
            remedy="Give each module a folder of its own.",
        )
    if modules[0].stat().st_size == 0:
        return _incomplete(backend, f"{modules[0]} is empty")
    for name, expected in record.files.items():
        if (size := (folder / name).stat().st_size) != expected:
            return _incomplete(backend, f"{folder / name} has {size:,} bytes, not {expected:,}")
    return None


def _conflict(backend: Backend) -> Problem | None:
    """Two builds of one kind in a process would offer every device twice."""
    if backend.kind not in linked_kinds():
        return None
    return Problem(
        code="backend_conflict",
        message=f'Backend "{backend.name}" cannot be loaded: the engine has {backend.kind} built in.',
        remedy=f"Delete {backend.path}, or install {ENGINE_PACKAGE} without {backend.kind}.",
    )


def _incomplete(backend: Backend, cause: str) -> Problem:
    message = f'Backend "{backend.name}" is incomplete: {cause}.'
    return Problem(code="backend_incomplete", message=message, remedy=rebuild_remedy(backend))


def _kind_by_name(name: str) -> str:
    """A guess, for a folder that cannot say: `cuda-12` and `cuda_v13` are `cuda`."""
    word = re.split(r"[^a-z]", name.lower())[0]
    word = "rocm" if word == "hip" else word
    return word if word in _BUILDABLE else UNKNOWN_KIND


def _user() -> str:
    if os.name != "posix":
        return getpass.getuser()
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name  # the environment may still name whoever ran sudo
    except KeyError:
        return str(os.geteuid())
