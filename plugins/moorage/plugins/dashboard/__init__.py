"""A page at `/` for browsers. It holds no data: its script asks the routes under `/moorage/`."""

from collections.abc import Sequence

from moorage.sdk import Route, hookimpl


@hookimpl
def moorage_register_routes() -> Sequence[Route]:
    from moorage.plugins.dashboard.routes import routes

    return routes()
