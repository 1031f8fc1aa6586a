"""`/openapi.json`: every route that is being served, with the type that its body is read as."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import VERSION, Route
from moorage.sdk.web import json_response

_PARAMETER = re.compile(r"{(\w+)(?::\w+)?}")
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


async def describe(request: Request) -> Response:
    by_path: Mapping[str, Sequence[Route]] = request.state.routes
    routes = [route for sharing in by_path.values() for route in sharing if route.when is None]
    kinds = list(dict.fromkeys(route.body for route in routes if route.body))
    references, components = msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"description": "Any value."}, ref_template="#/components/schemas/{name}"
    )
    bodies: dict[type | None, object] = dict(zip(kinds, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operations = paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})
        operations |= {method.lower(): _operation(route, bodies.get(route.body)) for method in route.methods}
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "Moorage", "version": VERSION},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": _KEYS},
        }
    )


def _operation(route: Route, body: object) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "security": [] if route.access == "open" else [{name: []} for name in _KEYS],
        "responses": {"default": {"description": "The answer or the error, in the form of the route's API."}},
    }
    if route.access == "admin":
        operation["description"] = "It needs an admin key."
    if body:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return operation
