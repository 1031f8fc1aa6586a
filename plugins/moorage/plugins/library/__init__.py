"""The models on this machine: the store, Ollama's store, folders and single files; and their upkeep."""

from collections.abc import Sequence

from moorage.sdk import Command, Config, Host, Manifest, Model, Route, hookimpl
from moorage.sdk.store.settings import StoreSettings

manifest = Manifest(settings=StoreSettings)


@hookimpl
def moorage_resolve_model(config: Config, reference: str, allow_paths: bool) -> Model | None:
    from moorage.plugins.library.finding import resolve

    return resolve(config, reference, allow_paths=allow_paths)


@hookimpl
def moorage_list_models(config: Config) -> Sequence[Model]:
    from moorage.plugins.library.finding import list_models

    return list_models(config)


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.library.routes import routes

    return routes(host)


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.library.commands import COMMANDS

    return COMMANDS
