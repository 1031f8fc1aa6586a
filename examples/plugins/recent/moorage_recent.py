"""An observer and a route: `GET /recent` lists what the server last did."""

from collections import deque

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.1")

_events: deque[sdk.Observation] = deque(maxlen=100)


@sdk.hookimpl
def moorage_observe(event: sdk.Observation) -> None:
    _events.append(event)


@sdk.hookimpl
def moorage_register_routes() -> list[sdk.Route]:
    from starlette.requests import Request
    from starlette.responses import Response

    from moorage.sdk.web import json_response

    async def recent(_: Request) -> Response:
        return json_response({"events": list(_events)})

    return [sdk.Route(path="/recent", handler=recent, access="admin")]
