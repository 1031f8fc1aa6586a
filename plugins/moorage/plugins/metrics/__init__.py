"""Prometheus metrics at `/metrics`."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from moorage.sdk import Host, Observation, Route, hookimpl

if TYPE_CHECKING:
    from moorage.plugins.metrics.exporter import Exporter


@hookimpl
async def moorage_lifespan(host: Host, serving: bool) -> "AsyncIterator[Exporter | None]":
    if not serving:  # nobody could scrape what a command counted
        yield None
        return
    from moorage.plugins.metrics.exporter import Exporter

    yield Exporter(host)


@hookimpl
def moorage_register_routes(state: "Exporter | None") -> Sequence[Route]:
    return [Route(path="/metrics", handler=state.scrape, scope="metrics")] if state else []


@hookimpl
def moorage_observe(event: Observation, state: "Exporter | None") -> None:
    if state:
        state.record(event)
