"""Anthropic's Messages API."""

from collections.abc import Sequence

from moorage.sdk import Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.apis.anthropic.routes import routes

    return routes(host)
