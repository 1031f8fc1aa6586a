"""Folders of GGUF files, served in place. A model is named after its file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.sources.descriptions import describe
from moorage.sdk import Model, MoorageError
from moorage.sdk.files import Stamp, check_not_exhausted, stamp_of
from moorage.sdk.gguf import Shard, shards_of, summarize, unusable
from moorage.sdk.store import DEFAULT_HOST, DEFAULT_OWNER, DEFAULT_TAG, Name

_DEPTH = 4  # enough for publisher/repository/quantisation/file
_NOT_THE_MODELS_NAME = re.compile(
    r"mmproj|\.gguf$|(?<![a-z0-9])(ud-)?(i?q[1-8](_\w+)?|b?f(16|32))(?![a-z0-9])|[\W_]"
)


class _Entry(NamedTuple):
    name: Name
    shards: tuple[Path, ...]
    projector: Path | None


class Folders:
    def __init__(self, roots: Sequence[str], home: str) -> None:
        self._home = home
        visited: set[str] = set()
        self._entries = _arrange(tuple(file for root in roots for file in _scan(root, _DEPTH, visited)))

    def models(self) -> list[Model]:
        """A model is listed only when all its shards are there."""
        stamped = ((entry, _stamps(entry)) for entry in self._entries)
        whole = ((entry, stamps) for entry, stamps in stamped if all(stamps[: len(entry.shards)]))
        return [model for entry, stamps in whole if (model := _load(entry, stamps, self._home))]

    def find(self, name: Name) -> Model | None:
        entry = next((entry for entry in self._entries if entry.name.same_as(name)), None)
        return _load(entry, _stamps(entry), self._home) if entry else None


def _stamps(entry: _Entry) -> tuple[Stamp | None, ...]:
    return tuple(stamp_of(path) for path in (*entry.shards, entry.projector) if path)


@lru_cache(maxsize=4096)
def _load(entry: _Entry, stamps: tuple[Stamp | None, ...], home: str) -> Model | None:
    """The stamps are there only to be part of the key."""
    try:
        if summarize(entry.shards[0], home).role != "model":
            return None
        return describe(str(entry.name), entry.shards, projector=entry.projector, home=home)
    except MoorageError as error:
        return unusable(str(entry.name), entry.shards[0], error)


@lru_cache(maxsize=1)
def _arrange(files: tuple[str, ...]) -> tuple[_Entry, ...]:
    paths = [Path(file) for file in files]
    projectors = dict.fromkeys(path for path in paths if "mmproj" in path.name.lower())
    weights = list(dict.fromkeys(shards_of(path)[0] for path in paths if path not in projectors))
    return tuple(
        _Entry(name, tuple(shards_of(path)), _projector(path, weights, projectors))
        for name, path in zip(_names(weights), weights, strict=True)
    )


def _names(weights: Sequence[Path]) -> Iterator[Name]:
    """Files with one name are told apart by their folders, and after that by a number."""
    stems = [Name.as_part(shard.stem if (shard := Shard.parse(path.name)) else path.stem) for path in weights]
    uses, seen = Counter(stem.lower() for stem in stems), Counter[str]()
    for stem, path in zip(stems, weights, strict=True):
        owner = DEFAULT_OWNER if uses[stem.lower()] == 1 else Name.as_part(path.parent.name)
        seen[key := f"{owner}/{stem}".lower()] += 1
        yield Name(DEFAULT_HOST, owner, stem, DEFAULT_TAG if seen[key] == 1 else str(seen[key]))


def _projector(path: Path, weights: Iterable[Path], projectors: Iterable[Path]) -> Path | None:
    """One that is named after the model; or any, in a folder that holds this model alone."""
    beside = [projector for projector in projectors if projector.parent == path.parent]
    for projector in beside:
        if _core_name(projector) == _core_name(path):
            return projector
    if not beside:
        return None
    names = {_core_name(other) for other in weights if other.parent == path.parent}
    return beside[0] if len(names) == 1 else None


def _core_name(path: Path) -> str:
    """What is left of a file's name without its quantisation, role, shard number and punctuation."""
    shard = Shard.parse(path.name)
    return _NOT_THE_MODELS_NAME.sub("", (shard.stem if shard else path.name).lower())


def _scan(folder: str, depth: int, visited: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.path, _is_folder(entry)) for entry in scan)
    except OSError as error:
        check_not_exhausted(error)
        return
    for name, path, is_folder in entries:
        if name.startswith("."):  # among them the ._ files that macOS leaves on other disks
            continue
        if is_folder and depth > 1:
            yield from _scan(path, depth - 1, visited)
        elif not is_folder and name.lower().endswith(".gguf"):
            yield path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # one bad link must not hide the files beside it
        return False
