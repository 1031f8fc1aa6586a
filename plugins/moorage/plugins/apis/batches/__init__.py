"""OpenAI's files and batches, and Anthropic's message batches: requests that are answered in idle time."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.sdk import Host, Manifest, Route, hookimpl

if TYPE_CHECKING:
    from moorage.plugins.apis.batches.routes import Endpoints

manifest = Manifest(settings=BatchSettings)


@hookimpl
async def moorage_lifespan(host: Host, serving: bool) -> "AsyncIterator[Endpoints | None]":
    if not serving:
        yield None
        return
    from moorage.plugins.apis.batches.routes import Endpoints

    endpoints = Endpoints(host)
    try:
        yield endpoints
    finally:
        await endpoints.close()


@hookimpl
def moorage_register_routes(host: Host, state: "Endpoints | None") -> Sequence[Route]:
    from moorage.plugins.apis.batches.routes import Endpoints

    if state:
        state.resume()  # Only now has every plugin started, those that know the jobs' keys included.
    return (state or Endpoints(host)).routes()
