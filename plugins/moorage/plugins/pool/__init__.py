"""Makes several servers act as one: any of them answers for every model, from where that is soonest."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

from moorage import sdk
from moorage.plugins.pool.settings import PoolSettings

if TYPE_CHECKING:
    from moorage.plugins.pool.pool import Pool

manifest = sdk.Manifest(settings=PoolSettings)


@sdk.hookimpl(trylast=True)
async def moorage_lifespan(host: sdk.Host, serving: bool) -> "AsyncIterator[Pool | None]":
    if not serving or not (settings := PoolSettings.of(host.config)).valkey:
        yield None
        return
    try:
        from moorage.plugins.pool.pool import Pool
    except ModuleNotFoundError as error:
        cause = f"A pool needs the package {error.name}, which is not installed."
        raise sdk.ConfigError(
            cause, 'Install Moorage with its extra, as in `pip install ".[pool]"`.'
        ) from error
    async with Pool(host, settings).running() as pool:
        yield pool


@sdk.hookimpl
def moorage_share_state(state: "Pool | None") -> sdk.SharedState | None:
    return state.store if state else None


@sdk.hookimpl(trylast=True)
def moorage_wrap_request(
    state: "Pool | None",
    request: sdk.Request,
    caller: sdk.Caller,
    call_next: Callable[[sdk.Request], sdk.Events],
) -> AsyncIterator[sdk.Event | sdk.Result] | None:
    return state.router.route(request, caller, call_next) if state else None


@sdk.hookimpl(trylast=True)
def moorage_list_models(state: "Pool | None") -> Sequence[sdk.Model] | None:
    return state.stand_ins() if state else None


@sdk.hookimpl(trylast=True)
def moorage_resolve_model(
    config: sdk.Config, state: "Pool | None", reference: str, allow_paths: bool
) -> sdk.Model | None:
    """What the config names must be on this machine, so another member's model never stands in for it."""
    return state.stand_in(reference) if state and not allow_paths and reference not in config.models else None


@sdk.hookimpl(tryfirst=True)
def moorage_open_model(state: "Pool | None", model: sdk.Model) -> None:
    if state:
        state.refuse_stand_in(model)


@sdk.hookimpl
def moorage_observe(state: "Pool | None", event: sdk.Observation) -> None:
    if state and isinstance(event, sdk.ModelLoaded):
        state.local.note_load(event)
    if state and isinstance(event, sdk.ModelLoaded | sdk.ModelUnloaded):
        state.local.changed.set()


@sdk.hookimpl
def moorage_register_routes(state: "Pool | None") -> Sequence[sdk.Route] | None:
    return state.routes() if state else None


@sdk.hookimpl
def moorage_register_pages(state: "Pool | None") -> Sequence[sdk.Page] | None:
    from importlib.resources import files

    return (
        [sdk.Page(title="Pool", script=(files(__name__) / "page.js").read_text("utf-8"))] if state else None
    )


@sdk.hookimpl
def moorage_register_commands() -> Sequence[sdk.Command]:
    from moorage.plugins.pool.view import COMMAND

    return [COMMAND]
