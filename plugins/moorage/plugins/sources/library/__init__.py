"""The models on this machine: the store, Ollama's store, folders and single files; and their upkeep."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from moorage.sdk import Command, Config, Host, Manifest, Model, Progress, Route, hookimpl
from moorage.sdk.config import StoreSettings

manifest = Manifest(settings=StoreSettings)


@hookimpl
def moorage_resolve_model(config: Config, reference: str, allow_paths: bool) -> Model | None:
    from moorage.plugins.sources.library.finding import resolve

    return resolve(config, reference, allow_paths=allow_paths)


@hookimpl
def moorage_list_models(config: Config) -> Sequence[Model]:
    from moorage.plugins.sources.library.finding import list_models

    return list_models(config)


@hookimpl
def moorage_prepare_model(
    host: Host, model: Model, report: Callable[[Progress], None], folder: str | None
) -> Awaitable[Model] | None:
    # A file that the config adds has been through no check, and so has left no notice.
    is_marked = any(problem.code == "layout_translated" for problem in model.problems)
    translates = is_marked or model.settings.projector or model.draft
    converts = any(not adapter.path.endswith(".gguf") for adapter in model.settings.adapters)
    if model.details.format != "gguf" or not (translates or converts):
        return None
    from moorage.plugins.sources.convert.adapters import with_folders_converted
    from moorage.plugins.sources.translation.copies import loadable, outlined

    async def prepared() -> Model:
        translated = await (outlined(model, Path(folder)) if folder else loadable(host, model, report))
        return await with_folders_converted(host, translated)

    return prepared()


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.sources.library.routes import routes

    return routes(host)


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.sources.library.commands import COMMANDS

    return COMMANDS
