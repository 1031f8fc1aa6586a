"""`/openapi.json`: every route that is being served, with the type that its body is read as."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import VERSION, Host, Route
from moorage.sdk.web import json_response

_PARAMETER = re.compile(r"{(\w+)(?::\w+)?}")
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


async def describe(host: Host, request: Request) -> Response:
    by_path: Mapping[str, Sequence[Route]] = request.state.routes
    routes = [route for sharing in by_path.values() for route in sharing if route.when is None]
    plugin_kinds = host.plugins.request_fields.values()
    kinds = list(dict.fromkeys([*(route.body for route in routes if route.body), *plugin_kinds]))
    references, components = msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"description": "Any value."}, ref_template="#/components/schemas/{name}"
    )
    bodies: dict[type | None, dict[str, Any]] = dict(zip(kinds, references, strict=True))

    def properties(kind: type | None) -> dict[str, Any]:
        name = bodies.get(kind, {}).get("$ref", "").rpartition("/")[2]
        return dict(components.get(name, {}).get("properties", {}))

    added = {name: schema for kind in plugin_kinds for name, schema in properties(kind).items()}
    added["priority"] = {"type": "integer", "description": "Lower runs sooner."}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        body = bodies.get(route.body)
        if body and route.plugin_fields:
            own = properties(route.body)
            body = body | {"properties": {name: added[name] for name in added if name not in own}}
        operations = paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})
        operations |= {method.lower(): _operation(route, body) for method in route.methods}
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
