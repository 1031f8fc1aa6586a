"""The ASGI application: the plugins' routes, each behind the same checks."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from moorage.core import VERSION
from moorage.core.errors import ForbiddenError, MoorageError, NotFoundError, UnauthorizedError
from moorage.core.logs import log, request_id
from moorage.core.server.body import BoundedBody
from moorage.core.server.keys import Keyring
from moorage.core.server.origins import Cors, check_sender
from moorage.core.service import Service
from moorage.core.types.extensions import Route
from moorage.core.types.hardware import has_fault
from moorage.core.types.requests import Caller

_CLIENT_CHARACTERS = 100
_SERVER = f"moorage/{VERSION}".encode()


class WrongMethodError(MoorageError):
    code, status = "wrong_method", 405


class Application:
    def __init__(self, service: Service, *, on_loopback: bool) -> None:
        self.keys = Keyring(service.config.server)
        self._service = service
        self._on_loopback = on_loopback
        self._routes = self._gather_routes()
        paths = [routing.Route(path, _Path(self, routes)) for path, routes in self._routes.items()]
        router = routing.Router(paths, default=_Path(self, ()))
        self.asgi: ASGIApp = Cors(router, lambda: service.config.server)

    async def serve(self, routes: Sequence[Route], scope: Scope, receive: Receive, send: Send) -> None:
        identifier = secrets.token_hex(6)
        request_id.set(identifier)
        headers = Request(scope).headers
        route = _pick(routes, scope["method"], headers)
        body = BoundedBody(receive, self._service.config.limits, any_size=route is not None and route.uploads)
        request = Request(scope, body, send)
        try:
            request.state.caller = self._admit(headers, route, identifier)
            if route is None:
                raise _no_route(request, routes)
            body.check_size(int(headers.get("content-length", 0)))
            response = await route.handler(request)
        except ClientDisconnect:
            return
        except Exception as error:
            response = _failure(error, route or self._nearest(scope["path"], headers))
        if not isinstance(response, StreamingResponse):  # which may still be reading the body
            await body.discard()
        response.raw_headers += [(b"server", _SERVER), (b"x-request-id", identifier.encode())]
        await response(scope, receive, send)

    def _nearest(self, path: str, headers: Mapping[str, str]) -> Route | None:
        """Whose shape the refusal of a path with no route should take: that of a route beside it."""
        folder = f"/{path.strip('/').partition('/')[0]}/"
        beside = [
            route for known, routes in self._routes.items() if known.startswith(folder) for route in routes
        ]
        fitting = [route for route in beside if route.when is None or route.when(headers)]
        return max(fitting, key=lambda route: (route.path == path, route.when is not None), default=None)

    def _admit(self, headers: Mapping[str, str], route: Route | None, identifier: str) -> Caller:
        check_sender(headers, self._service.config.server, on_loopback=self._on_loopback)
        access = route.access if route else "user"
        holder = self.keys.holder(headers)
        if holder is None and access != "open":
            raise UnauthorizedError(
                "The request has no valid API key.",
                "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            )
        if holder and access == "admin" and not holder.admin:
            raise ForbiddenError(
                f'The key "{holder.name}" is not an admin key.', "Use one with admin = true."
            )
        return Caller(
            request_id=identifier,
            key=holder.name if holder else "",
            admin=holder is not None and holder.admin,
            client=headers.get("user-agent", "")[:_CLIENT_CHARACTERS],
        )

    async def _health(self, request: Request) -> Response:
        """Anyone may learn the status; the problems, which name paths and models, need a key."""
        await self._service.surveyed()
        problems = self._service.status().problems
        shown = problems if self.keys.holder(request.headers) else ()
        return _json({"status": "degraded" if has_fault(problems) else "ok", "problems": shown})

    def _gather_routes(self) -> dict[str, list[Route]]:
        registry = self._service.registry
        own = ("core", [Route(path="/health", handler=self._health, access="open")])
        owners: dict[tuple[str, str], str] = {}
        by_path: dict[str, list[Route]] = defaultdict(list)
        for plugin, routes in (own, *registry.each("moorage_register_routes", host=self._service)):
            try:
                for route in routes:
                    routing.Route(route.path, self._health)  # raises for a path that Starlette cannot read
                    claims = [] if route.when else [(method, route.path) for method in route.methods]
                    if taken := next((claim for claim in claims if claim in owners), None):
                        registry.report(
                            plugin, f'claims {" ".join(taken)}, which "{owners[taken]}" already serves.'
                        )
                    else:
                        owners.update(dict.fromkeys(claims, plugin))
                        by_path[route.path].append(route)
            except Exception as error:
                registry.raised(plugin, "moorage_register_routes", error)
        return by_path


class _Path:
    """The routes that share a path. An object, so that Starlette takes it for an ASGI application."""

    def __init__(self, application: Application, routes: Sequence[Route]) -> None:
        self._application = application
        self._routes = sorted(routes, key=lambda route: route.when is None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._application.serve(self._routes, scope, receive, send)
        else:
            await send({"type": "websocket.close"})


def _pick(routes: Sequence[Route], method: str, headers: Mapping[str, str]) -> Route | None:
    for wanted in (method, "GET") if method == "HEAD" else (method,):
        for route in routes:
            if wanted in route.methods and (route.when is None or route.when(headers)):
                return route
    return None


def _no_route(request: Request, routes: Sequence[Route]) -> MoorageError:
    path = request.scope["path"]
    if methods := sorted({method for route in routes for method in route.methods} - {request.method}):
        return WrongMethodError(f"{path} does not take {request.method}.", f"Use {' or '.join(methods)}.")
    return NotFoundError(
        f"There is no route {request.method} {path}.",
        "Check the client's base URL, and with `moorage plugin list` that the plugin for it is running.",
    )


def _failure(error: Exception, route: Route | None) -> Response:
    if not isinstance(error, MoorageError):
        log.error("route_raised", exc_info=error)
        error = MoorageError("The server failed.", "Its log has the traceback, under this request's id.")
    log.debug("request_refused", status=error.status, code=error.code)
    response = (
        route.on_error(error) if route and route.on_error else _json({"error": str(error)}, error.status)
    )
    if "retry_after" in error.details:
        response.headers["Retry-After"] = str(error.details["retry_after"])
    if error.status == UnauthorizedError.status:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
