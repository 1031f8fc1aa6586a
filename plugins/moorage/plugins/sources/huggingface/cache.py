"""GGUF files that other programs have put in Hugging Face's cache. It is never written."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.settings import HubSettings
from moorage.plugins.sources.huggingface.variants import Variant, choose, is_draft_head, projector, variants
from moorage.sdk import Config, Model, MoorageError, NotFoundError
from moorage.sdk.files import check_not_exhausted
from moorage.sdk.gguf import read_header, unusable
from moorage.sdk.store import HUB_HOST, Name


class HubCache:
    def __init__(self, config: Config) -> None:
        self._root, self._home = HubSettings.of(config).cache_folder(), config.home

    def models(self) -> list[Model]:
        found = []
        for name, folder in self._repositories():
            files = _files(folder)
            found += [self._model(name._replace(tag=each.tag), each, files) for each in _whole(files)]
        return found

    def find(self, name: Name) -> Model | None:
        for repository, folder in self._repositories(name):
            files = _files(folder)
            try:
                variant = choose(name, choices) if (choices := _whole(files)) else None
            except NotFoundError:
                return None  # the hub may have it
            if variant:
                return self._model(repository._replace(tag=variant.tag), variant, files)
        return None

    def copies(self, name: Name, sha256: str) -> tuple[Path, ...]:
        """Where the cache would hold this file of the repository."""
        return tuple(folder / "blobs" / sha256 for _, folder in self._repositories(name))

    def _repositories(self, only: Name | None = None) -> Iterator[tuple[Name, Path]]:
        for folder in sorted(self._root.glob("models--*--*")) if self._root else ():
            name = Name.parse("/".join([HUB_HOST, *folder.name.split("--")[1:]]))
            if name and (only is None or name._replace(tag=only.tag).same_as(only)):
                yield name, folder

    def _model(self, name: Name, variant: Variant, files: dict[str, Path]) -> Model:
        paths, sight = [files[file] for file in variant.files], projector(files, variant.files[0])
        try:
            return describe(str(name), paths, projector=files[sight] if sight else None, home=self._home)
        except MoorageError as error:
            return unusable(str(name), paths[0], error)


def _whole(files: dict[str, Path]) -> list[Variant]:
    whole = [variant for variant in variants(files) if all(file in files for file in variant.files)]
    return [
        each
        for each in whole
        if not (each.may_be_draft_head and _is_draft_head(files[each.files[0]].resolve()))
    ]


@cache
def _is_draft_head(blob: Path) -> bool:
    try:
        return is_draft_head(read_header(blob))
    except MoorageError:
        return False  # it is listed, as damaged


def _files(repository: Path) -> dict[str, Path]:
    """Each GGUF, by its path in the repository. Of two revisions of a file, the later download wins."""
    files = {}
    try:
        for snapshot in sorted((repository / "snapshots").iterdir(), key=os.path.getmtime):
            for path in snapshot.rglob("*.gguf"):
                if path.is_file():
                    files[path.relative_to(snapshot).as_posix()] = path
    except OSError as error:
        check_not_exhausted(error)
        return {}
    return files
