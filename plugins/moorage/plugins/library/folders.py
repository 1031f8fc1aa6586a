"""Folders of GGUF files, served in place. A model is named after its file."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from moorage.sdk import Model, MoorageError
from moorage.sdk.gguf import Shard, describe, shards_of, summarize, unusable
from moorage.sdk.store.names import DEFAULT_HOST, DEFAULT_OWNER, DEFAULT_TAG, Name, as_part

_DEPTH = 4  # enough for publisher/repository/quantisation/file
_NOT_THE_MODELS_NAME = re.compile(
    r"mmproj|\.gguf$|(?<![a-z0-9])(ud-)?(i?q[1-8](_\w+)?|b?f(16|32))(?![a-z0-9])|[\W_]"
)


class Folders:
    def __init__(self, roots: Sequence[str], home: str) -> None:
        self._home = home
        visited: set[str] = set()
        files = [path for root in roots for path in _scan(root, _DEPTH, visited)]
        self._projectors = [path for path in files if "mmproj" in path.name.lower()]
        self._weights = list(
            dict.fromkeys(shards_of(path)[0] for path in files if path not in self._projectors)
        )

    def models(self) -> list[Model]:
        """A model is listed only when all its shards are there."""
        whole = [(name, path) for name, path in self._named() if all(map(Path.exists, shards_of(path)))]
        return [model for name, path in whole if (model := self._model(name, path))]

    def find(self, name: Name) -> Model | None:
        return next((self._model(found, path) for found, path in self._named() if found.same_as(name)), None)

    def _named(self) -> Iterator[tuple[Name, Path]]:
        """Files with one name are told apart by their folders, and after that by a number."""
        stems = [as_part(shard.stem if (shard := Shard.parse(p.name)) else p.stem) for p in self._weights]
        uses, seen = Counter(stem.lower() for stem in stems), Counter[str]()
        for stem, path in zip(stems, self._weights, strict=True):
            owner = DEFAULT_OWNER if uses[stem.lower()] == 1 else as_part(path.parent.name)
            seen[key := f"{owner}/{stem}".lower()] += 1
            yield Name(DEFAULT_HOST, owner, stem, DEFAULT_TAG if seen[key] == 1 else str(seen[key])), path

    def _model(self, name: Name, path: Path) -> Model | None:
        try:
            if summarize(path, self._home).role != "model":
                return None
            return describe(str(name), shards_of(path), projector=self._projector(path), home=self._home)
        except MoorageError as error:
            return unusable(str(name), path, error)

    def _projector(self, path: Path) -> Path | None:
        """One that is named after the model; or any, in a folder that holds this model alone."""
        beside = [projector for projector in self._projectors if projector.parent == path.parent]
        for projector in beside:
            if _core_name(projector) == _core_name(path):
                return projector
        if not beside:
            return None
        names = {_core_name(other) for other in self._weights if other.parent == path.parent}
        return beside[0] if len(names) == 1 else None


def _core_name(path: Path) -> str:
    """What is left of a file's name without its quantisation, role, shard number and punctuation."""
    shard = Shard.parse(path.name)
    return _NOT_THE_MODELS_NAME.sub("", (shard.stem if shard else path.name).lower())


def _scan(folder: str, depth: int, visited: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.path, entry.is_dir()) for entry in scan)
    for name, path, is_folder in entries:
        if name.startswith("."):  # among them the ._ files that macOS leaves on other disks
            continue
        if is_folder and depth > 1:
            yield from _scan(path, depth - 1, visited)
        elif not is_folder and name.lower().endswith(".gguf"):
            yield Path(path)
