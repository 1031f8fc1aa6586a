"""Where a name is looked for, in order: the store, the configured folders, then Ollama's stores."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from moorage.plugins.sources.descriptions import Reader, describe
from moorage.plugins.sources.library.folders import Folders
from moorage.sdk import BadRequestError, Config, Model, log
from moorage.sdk.config import StoreSettings
from moorage.sdk.gguf import shards_of
from moorage.sdk.store import HUB_HOST, Name


def resolve(config: Config, reference: str, *, allow_paths: bool) -> Model | None:
    if allow_paths and looks_like_path(reference):
        return _at_path(config, reference)
    if name := Name.parse(reference):
        for place in _places(config):
            if model := place.find(name):
                return model
    return _at_path(config, reference) if allow_paths and os.path.isfile(reference) else None  # noqa: PTH113


def list_models(config: Config) -> list[Model]:
    for folder, reason in unreadable_folders(config).items():
        _warn_once(folder, reason)
    return [model for place in _places(config) for model in place.models()]


def unreadable_folders(config: Config) -> dict[str, str | None]:
    """Why each cannot be read. Ollama's usual places need not exist."""
    settings, reasons = StoreSettings.of(config), {}
    named = (*settings.folders, *(settings.ollama_stores or ()))
    for folder in (*named, *map(str, settings.foreign_stores())):
        try:
            os.scandir(folder).close()
        except OSError as error:
            if folder in named or isinstance(error, PermissionError):
                reasons[folder] = error.strerror
    return reasons


def looks_like_path(reference: str) -> bool:
    name = Name.parse(reference)
    if "://" in reference or (name and name.host == HUB_HOST):
        return False
    is_rooted = reference.startswith((".", "~", "/", "\\")) or Path(reference).is_absolute()
    return is_rooted or reference.lower().endswith(".gguf")


def _places(config: Config) -> Iterator[Reader | Folders]:
    """One at a time, so that a request for a model in the store never waits for a scan of the folders."""
    yield Reader.own(config)
    settings = StoreSettings.of(config)
    yield Folders(settings.folders, config.home)
    yield from (Reader(root, config.home) for root in settings.foreign_stores())


def _at_path(config: Config, reference: str) -> Model:
    path = Path(os.path.expanduser(reference)).absolute()  # noqa: PTH111 - Path raises for an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - Path raises for a name that is too long
        raise BadRequestError(
            f"{path} is a folder.",
            "Name a GGUF file in it, or import it with `moorage create` and a FROM line.",
        )
    return describe(str(path), shards_of(path), home=config.home)


@cache
def _warn_once(folder: str, reason: str | None) -> None:
    log.warning("models_folder_unreadable", folder=folder, reason=reason)
