"""Where a name is looked for, in order: the store, the configured folders, then Ollama's stores."""

import os
from functools import cache
from pathlib import Path

from moorage.plugins.library.folders import Folders
from moorage.sdk import BadRequestError, Config, Model, log
from moorage.sdk.gguf import describe, shards_of
from moorage.sdk.store.names import HUB_HOST, Name
from moorage.sdk.store.settings import StoreSettings
from moorage.sdk.store.shelf import Shelf


def resolve(config: Config, reference: str, *, allow_paths: bool) -> Model | None:
    if allow_paths and looks_like_path(reference):
        return _at_path(config, reference)
    if name := Name.parse(reference):
        for place in _places(config):
            if model := place.find(name):
                return model
    return _at_path(config, reference) if allow_paths and os.path.isfile(reference) else None  # noqa: PTH113


def list_models(config: Config) -> list[Model]:
    settings = StoreSettings.of(config)
    for folder in (*settings.folders, *(settings.ollama_stores or ())):
        _check_readable(folder, expected=True)
    for store in settings.foreign_stores():
        _check_readable(str(store), expected=False)
    return [model for place in _places(config) for model in place.models()]


def looks_like_path(reference: str) -> bool:
    name = Name.parse(reference)
    if "://" in reference or (name and name.host == HUB_HOST):
        return False
    is_rooted = reference.startswith((".", "~", "/", "\\")) or Path(reference).is_absolute()
    return is_rooted or reference.lower().endswith(".gguf")


def _places(config: Config) -> list[Shelf | Folders]:
    settings = StoreSettings.of(config)
    foreign = [Shelf(root, config.home) for root in settings.foreign_stores()]
    return [Shelf.own(config), Folders(settings.folders, config.home), *foreign]


def _at_path(config: Config, reference: str) -> Model:
    path = Path(os.path.expanduser(reference)).absolute()  # noqa: PTH111 - Path raises for an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - Path raises for a name that is too long
        raise BadRequestError(
            f"{path} is a folder.",
            "Name a GGUF file in it, or import it with `moorage create` and a FROM line.",
        )
    return describe(str(path), shards_of(path), home=config.home)


def _check_readable(folder: str, *, expected: bool) -> None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        if expected or isinstance(error, PermissionError):
            _warn_once(folder, error.strerror)


@cache
def _warn_once(folder: str, reason: str | None) -> None:
    log.warning("models_folder_unreadable", folder=folder, reason=reason)
