"""Reading a store. Nothing here writes to it or locks it, so it may be another program's."""

import contextlib
import hashlib
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from msgspec import structs

from moorage.sdk import Config, Model, MoorageError, OverloadedError
from moorage.sdk.config import StoreSettings
from moorage.sdk.files import Stamp, check_not_exhausted, stamp_of
from moorage.sdk.gguf import describe, unusable
from moorage.sdk.store._contents import layer_path, read_model
from moorage.sdk.store._manifest import MAX_TEXT_BYTES, Manifest, blob_name
from moorage.sdk.store._names import HUB_HOST, Name, canonical_host

_OWN_CONFIG = re.compile(rb'{"model_format":"\w*","model_family":.*\],"file_type":"\w*"}')
_SHADOW = re.compile(r"(llamacpp|ggml|mlx):[0-9a-f]{64}")
"""The names under which Ollama hides the children of a list, so that its older versions keep their blobs."""


class _Known(NamedTuple):
    parts: tuple[str, ...]
    stamps: tuple[Stamp | None, ...]
    """The manifest's, then each part's."""
    model: Model


_KNOWN: defaultdict[tuple[type, Path, str | None], dict[str, _Known]] = defaultdict(dict)
"""For each store, by manifest. It grows with the store, as a listing would miss any smaller cache whole."""


class StoreReader:
    """Reads any store in Ollama's layout. `home` is Moorage's, where summaries of headers are remembered."""

    def __init__(self, root: Path, home: str | None = None) -> None:
        self.root, self.home = root, home
        self.manifests, self.blobs = root / "manifests", root / "blobs"
        self.translations = root / "translations"
        # In Ollama's second layout, a name is a link to a blob, which is a manifest or a list of them.
        self._links = root / "manifests-v2"
        self._layouts: tuple[Path, ...] = (self._links, self.manifests)

    @staticmethod
    def own(config: Config) -> "StoreReader":
        return StoreReader(Path(StoreSettings.of(config).store or Path(config.home, "models")), config.home)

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
        return self._entries((None, None, None, None))

    def locate(self, name: Name) -> tuple[Name, str] | None:
        """The name as the store spells it, and the path of its manifest. Case is ignored."""
        found = self._entries((None, name.owner, name.model, name.tag))
        return next((entry for entry in found if entry[0].host == name.host), None)

    @staticmethod
    def read_manifest(path: str) -> bytes:
        """The bytes of a manifest whose path `entries` or `locate` gave."""
        with Path(path).open("rb") as file:
            return file.read(MAX_TEXT_BYTES)

    def is_pulled(self, name: Name) -> bool:
        """Whether the name is here, and means a model at its source and not one that was made or copied."""
        if (entry := self.locate(name)) is None or local_marker(Path(entry[1])).exists():
            return False
        try:
            config = self.blob(Manifest.parse(self.read_manifest(entry[1]), name).config.digest).read_bytes()
        except (OSError, MoorageError):
            return True
        # Before there were markers, only this told what Moorage had made from what a registry had sent.
        return name.host == HUB_HOST or not _OWN_CONFIG.fullmatch(config)

    def models(self) -> list[Model]:
        """Every model. One that cannot be served is there too, with its problem."""
        entries = list(self.entries())
        known = _KNOWN[type(self), self.root, self.home]
        for path in known.copy().keys() - {path for _, path in entries}:
            known.pop(path, None)
        return [model for entry in entries if (model := self._model(*entry))]

    def find(self, name: Name) -> Model | None:
        entry = self.locate(name)
        return self._model(*entry) if entry else None

    def read(self, name: str, manifest: Manifest) -> Model:
        """The model that a manifest lists. Raises `MoorageError` if a layer is missing or damaged."""
        return read_model(name, manifest, self.blobs, self.home, self.describe)

    def describe(
        self, name: str, files: Sequence[Path], *, projector: Path | None, template: str | None, renderer: str
    ) -> Model:
        """A subclass may know more of the weights, or have a template for the Ollama `renderer` named."""
        return describe(name, files, projector=projector, template=template, home=self.home)

    def _entries(self, wanted: tuple[str | None, ...]) -> Iterator[tuple[Name, str]]:
        """A name in the newer layout hides the copy that is kept in the older."""
        hidden: set[str] = set()
        for folder in self._layouts:
            entries = list(_named(_walk(str(folder), wanted)))
            yield from (entry for entry in entries if not hidden or str(entry[0]).lower() not in hidden)
            hidden |= {str(name).lower() for name, _ in entries}

    def _choices(self, path: str, name: str) -> list[Path | bytes]:
        choices = Manifest.choices(self.read_manifest(path), name)
        return [choice if isinstance(choice, bytes) else self.blob(choice) for choice in choices]

    def _read_choice(self, choice: Path | bytes) -> bytes:
        return choice if isinstance(choice, bytes) else self.read_manifest(str(choice))

    def _parts(self, path: str) -> tuple[str, ...]:
        """The files whose change would change the model."""
        parts = []
        with contextlib.suppress(OSError, MoorageError):
            for choice in self._choices(path, path):
                parts += [choice] if isinstance(choice, Path) else []
                with contextlib.suppress(OSError, MoorageError):
                    layers = Manifest.parse(self._read_choice(choice), path).everything()
                    parts += [layer_path(self.blobs, layer) for layer in layers]
        return tuple(map(str, parts))

    def _model(self, name: Name, path: str) -> Model | None:
        if (stamp := stamp_of(path)) is None:
            return None  # removed just now
        known = _KNOWN[type(self), self.root, self.home]
        last = known.get(path)
        if not last or last.stamps != (stamp, *map(stamp_of, last.parts)):
            parts = self._parts(path)
            last = known[path] = _Known(parts, (stamp, *map(stamp_of, parts)), self._load(str(name), path))
        return last.model

    def _load(self, name: str, path: str) -> Model:
        try:
            modified = Path(path).stat().st_mtime
            model, data = self._first_sound(name, self._choices(path, name))
        except (OSError, MoorageError) as error:
            return unusable(name, Path(path), error)
        digest = hashlib.sha256(data).hexdigest()
        return structs.replace(model, digest=digest, modified=datetime.fromtimestamp(modified, UTC))

    def _first_sound(self, name: str, choices: list[Path | bytes]) -> tuple[Model, bytes]:
        """Ollama downloads only the child of a list that it runs, so the best may not be here."""
        errors = []
        for choice in choices:
            try:
                data = self._read_choice(choice)
                return self.read(name, Manifest.parse(data, name)), data
            except OverloadedError:
                raise
            except (OSError, MoorageError) as error:
                errors.append(error)
        raise errors[0]


def local_marker(manifest: Path) -> Path:
    """An empty file that is beside the manifest of a model which was made or copied here."""
    return manifest.with_name(f".{manifest.name}.local")


def _walk(folder: str, wanted: tuple[str | None, ...]) -> Iterator[str]:
    """The files `len(wanted)` levels down. At each level, None takes every entry."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not wanted[0] or entry.name.lower() == wanted[0].lower()]
    except OSError as error:
        check_not_exhausted(error)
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
    return ((name, path) for path in paths if (name := _name_at(path)) and not _SHADOW.fullmatch(str(name)))


def _name_at(path: str) -> Name | None:
    host, owner, model, tag = path.rsplit(os.sep, 4)[1:]
    return Name.parse(f"{canonical_host(unquote(host))}/{owner}/{model}:{tag}")
