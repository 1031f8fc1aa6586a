"""Prometheus metrics at `/metrics`."""

from collections.abc import Callable, Sequence

from moorage.sdk import Host, Observation, Route, hookimpl

_recorders: list[Callable[[Observation], None]] = []
"""Empty on the command line, where nobody could scrape what was counted."""


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.metrics.exporter import Exporter

    exporter = Exporter(host)
    _recorders[:] = [exporter.record]
    return [Route(path="/metrics", handler=exporter.scrape)]


@hookimpl
def moorage_observe(event: Observation) -> None:
    for record in _recorders:
        record(event)
