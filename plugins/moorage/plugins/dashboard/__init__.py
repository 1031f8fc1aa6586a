"""Pages at `/` for browsers. They hold no data: their scripts ask the routes under `/moorage/`."""

from collections.abc import Sequence

from moorage.sdk import Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.dashboard.routes import routes

    return routes(host)
