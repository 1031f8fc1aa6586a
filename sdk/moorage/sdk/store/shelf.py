"""Reading a store. Nothing here writes to it or locks it, so it may be another program's."""

import hashlib
import os
import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from msgspec import structs

from moorage.sdk import Config, Model, MoorageError
from moorage.sdk.files import Stamp, stamp_of
from moorage.sdk.gguf import unusable
from moorage.sdk.gguf.header import unreadable
from moorage.sdk.store.contents import layer_path, read_model
from moorage.sdk.store.manifest import MAX_TEXT_BYTES, Manifest, blob_name
from moorage.sdk.store.names import Name, canonical_host


class Shelf:
    """`home` is Moorage's, where summaries of headers are remembered."""

    def __init__(self, root: Path, home: str | None = None) -> None:
        self.root, self.home = root, home
        self.manifests, self.blobs = root / "manifests", root / "blobs"

    @staticmethod
    def own(config: Config) -> "Shelf":
        return Shelf(Path(config.home, "models"), config.home)

    def identity(self) -> str:
        """Equal for two processes that have the same store, on the same machine."""
        return hashlib.sha256(os.fsencode(f"{platform.node()} {self.root.resolve()}")).hexdigest()

    def blob(self, digest: str) -> Path:
        return self.blobs / blob_name(digest)

    def holds(self, digest: str, size: int | None = None) -> bool:
        path = self.blob(digest)
        try:
            return path.is_file() and size in (None, path.stat().st_size)
        except OSError:
            return False

    def entries(self) -> Iterator[tuple[Name, str]]:
        """Every name, with the path of its manifest."""
        return _named(_walk(str(self.manifests), (None, None, None, None)))

    def locate(self, name: Name) -> tuple[Name, str] | None:
        """The name as the store spells it, and the path of its manifest. Case is ignored."""
        found = _named(_walk(str(self.manifests), (None, name.owner, name.model, name.tag)))
        return next((entry for entry in found if entry[0].host == name.host), None)

    def models(self) -> list[Model]:
        """Every model. One that cannot be served is there too, with its problem."""
        return [model for entry in self.entries() if (model := self._model(*entry))]

    def find(self, name: Name) -> Model | None:
        entry = self.locate(name)
        return self._model(*entry) if entry else None

    def _model(self, name: Name, path: str) -> Model | None:
        if (stamp := stamp_if_there(path)) is None:
            return None  # removed just now
        parts = tuple(map(stamp_if_there, _parts(path, stamp, self.blobs)))
        return _load(str(name), path, (stamp, *parts), self.blobs, self.home)


def read_manifest(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(MAX_TEXT_BYTES)


# In the two caches below, the stamps are there only to be part of the key.


@lru_cache(maxsize=4096)
def _parts(path: str, stamp: Stamp, blobs: Path) -> tuple[str, ...]:
    try:
        layers = Manifest.parse(read_manifest(path), path).everything()
    except (OSError, MoorageError):
        return ()
    return tuple(str(layer_path(blobs, layer)) for layer in layers)


@lru_cache(maxsize=4096)
def _load(name: str, path: str, stamps: tuple[Stamp | None, ...], blobs: Path, home: str | None) -> Model:
    try:
        data, modified = read_manifest(path), Path(path).stat().st_mtime
        model = read_model(name, Manifest.parse(data, name), blobs, home)
    except OSError as error:
        return unusable(name, Path(path), unreadable(error.filename or path, error))
    except MoorageError as error:
        return unusable(name, Path(path), error)
    digest = hashlib.sha256(data).hexdigest()
    return structs.replace(model, digest=digest, modified=datetime.fromtimestamp(modified, UTC))


def stamp_if_there(path: str | Path) -> Stamp | None:
    try:
        return stamp_of(path)
    except (OSError, ValueError):
        return None


def _walk(folder: str, wanted: tuple[str | None, ...]) -> Iterator[str]:
    """The files `len(wanted)` levels down. At each level, None takes every entry."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not wanted[0] or entry.name.lower() == wanted[0].lower()]
    except OSError:
        return
    for entry in sorted(entries, key=lambda entry: entry.name):
        if len(wanted) > 1:
            yield from _walk(entry.path, wanted[1:])
        elif _is_file(entry):
            yield entry.path


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a link that loops, or that leads where this user may not look
        return False


def _named(paths: Iterator[str]) -> Iterator[tuple[Name, str]]:
    return ((name, path) for path in paths if (name := _name_at(path)))


@lru_cache(maxsize=4096)
def _name_at(path: str) -> Name | None:
    host, owner, model, tag = path.rsplit(os.sep, 4)[1:]
    return Name.parse(f"{canonical_host(host)}/{owner}/{model}:{tag}")
