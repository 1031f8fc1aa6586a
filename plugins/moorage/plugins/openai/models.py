"""/v1/models."""

from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import Host, Model
from moorage.sdk.web import caller_of, json_response


async def list_all(host: Host, _request: Request) -> Response:
    return json_response({"object": "list", "data": [_describe(model) for model in await host.models()]})


async def retrieve(host: Host, request: Request) -> Response:
    return json_response(_describe(await host.resolve(request.path_params["name"], caller_of(request))))


def _describe(model: Model) -> dict[str, object]:
    created = int(model.modified.timestamp())
    return {"id": model.name, "object": "model", "created": created, "owned_by": "moorage"}
