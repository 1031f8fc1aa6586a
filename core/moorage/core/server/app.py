"""The ASGI application: the plugins' routes, each behind the same checks."""

import re
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from moorage.core import VERSION
from moorage.core.errors import MoorageError, NotFoundError, UnauthorizedError, exhaustion, release_frames
from moorage.core.logs import log, request_id
from moorage.core.plugins import PLUGIN_FAULTS
from moorage.core.server.access import authenticate, authorize, client_address
from moorage.core.server.body import BoundedBody
from moorage.core.server.health import Health
from moorage.core.server.heap import HeapTrimmer
from moorage.core.server.origins import Cors, check_sender
from moorage.core.server.preloads import Preloader
from moorage.core.serving.access import asking, hiding_folders
from moorage.core.serving.host import CoreHost
from moorage.core.types.extensions import Route

_IDENTITY = ((b"server", f"moorage/{VERSION}".encode()), (b"x-moorage-version", VERSION.encode()))
"""A proxy puts its own name in `server`."""
_LOGGED_CHARACTERS = 200


class WrongMethodError(MoorageError):
    code, status = "wrong_method", 405


class UnknownRouteError(NotFoundError):
    code = "unknown_route"


class Application:
    def __init__(self, host: CoreHost, preloader: Preloader, *, on_loopback: bool) -> None:
        self._host = host
        self._health = Health(host, preloader)
        self._bodies: set[BoundedBody] = set()
        self._admitted: dict[str, Request] = {}
        """The requests under way, by id."""
        self._heap = HeapTrimmer()
        self._on_loopback = on_loopback
        self._routes = host.routes = self._gather_routes()
        wildcards_last = sorted(self._routes, key=lambda path: ("{" in path, -path.find("{")))
        paths = [routing.Route(path, _Path(self, self._routes[path])) for path in wildcards_last]
        router = routing.Router(paths, redirect_slashes=False, default=_Path(self, ()))
        self.asgi: ASGIApp = Cors(_single_slashes(router), lambda: host.config.server)

    async def serve(self, routes: Sequence[Route], scope: Scope, receive: Receive, send: Send) -> None:
        request_id.set(identifier := secrets.token_hex(6))
        try:
            await self._serve(identifier, routes, scope, receive, send)
        finally:
            self._admitted.pop(identifier, None)
            self._host.revised.pop(identifier, None)
            self._heap.trim_soon()

    async def authenticate_again(self) -> None:
        """Hold the requests under way against a new config, which may have revoked or narrowed their keys."""
        for identifier, request in list(self._admitted.items()):
            caller = None
            with suppress(MoorageError):
                caller = await authenticate(self._host, request, None)
            if caller != request.state.identity and identifier in self._admitted:
                self._host.revise(identifier, caller)

    async def _serve(
        self, identifier: str, routes: Sequence[Route], scope: Scope, receive: Receive, send: Send
    ) -> None:
        route = _pick(routes, scope["method"], Request(scope).headers)
        any_size = route is not None and route.uploads
        with BoundedBody(scope, receive, self._host.config.limits, self._bodies, any_size=any_size) as body:
            request = Request(scope, body, send)
            request.state.identity, request.state.routes = None, self._routes
            address = client_address(request, self._host.config.server.trusted_proxies)
            try:
                await self._admit(request, route, identifier, address)
                if route is None:
                    raise _no_route(request, routes)
                body.check_size(int(request.headers.get("content-length", 0)))
                with hiding_folders(request.state.caller):
                    response = await route.handler(request)
            except ClientDisconnect:
                return
            except PLUGIN_FAULTS as error:
                response = _failure(
                    error, route or self._nearest(scope["path"], request.headers), request, address
                )
                release_frames(error)
            if not isinstance(response, StreamingResponse):  # which may still be reading the body
                await body.discard()
            response.raw_headers += [*_IDENTITY, (b"x-request-id", identifier.encode())]
            await response(scope, receive, send)

    async def _admit(self, request: Request, route: Route | None, identifier: str, address: str) -> None:
        """A probe may name any host, and waits for no plugin."""
        if route not in self._health.probes:
            check_sender(request.headers, self._host.config.server, on_loopback=self._on_loopback)
            request.state.identity = await authenticate(self._host, request, route)
        request.state.caller = authorize(request.state.identity, request.headers, route, identifier, address)
        asking.set(request.state.caller)
        self._admitted[identifier] = request

    def _nearest(self, path: str, headers: Mapping[str, str]) -> Route | None:
        """Whose shape the refusal of a path with no route should take: that of a route beside it."""
        folder = f"/{path.strip('/').partition('/')[0]}/"
        beside = [
            route for known, routes in self._routes.items() if known.startswith(folder) for route in routes
        ]
        fitting = [route for route in beside if route.when is None or route.when(headers)]
        return max(
            fitting,
            key=lambda route: (route.path == path, route.when is not None, bool(route.on_error)),
            default=None,
        )

    def _gather_routes(self) -> dict[str, list[Route]]:
        plugins = self._host.plugins
        own = ("core", self._health.routes)
        owners: dict[tuple[str, str], str] = {}
        by_path: dict[str, list[Route]] = defaultdict(list)
        for plugin, routes in (own, *plugins.call_each("moorage_register_routes", host=self._host)):
            try:
                for route in routes:
                    routing.Route(route.path, _Path(self, ()))  # raises for a path that Starlette cannot read
                    claims = [] if route.when else [(method, route.path) for method in route.methods]
                    if taken := next((claim for claim in claims if claim in owners), None):
                        plugins.report(
                            plugin, f'claims {" ".join(taken)}, which "{owners[taken]}" already serves.'
                        )
                    else:
                        owners.update(dict.fromkeys(claims, plugin))
                        by_path[route.path].append(route)
            except PLUGIN_FAULTS as error:
                plugins.report_exception(plugin, "moorage_register_routes", error)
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


def _single_slashes(app: ASGIApp) -> ASGIApp:
    """Clients join a base URL that ends in a slash to a path that begins with one.

    A last slash is dropped too. A redirect would lose the path that a proxy has put in front.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if "//" in (path := scope.get("path", "")) or path[1:].endswith("/"):
            scope = {**scope, "path": re.sub("/+", "/", path).rstrip("/") or "/"}
        await app(scope, receive, send)

    return call


def _pick(routes: Sequence[Route], method: str, headers: Mapping[str, str]) -> Route | None:
    for wanted in (method, "GET") if method == "HEAD" else (method,):
        for route in routes:
            if wanted in route.methods and (route.when is None or route.when(headers)):
                return route
    return None


def _no_route(request: Request, routes: Sequence[Route]) -> MoorageError:
    path = request.scope["path"]
    fitting = [route for route in routes if route.when is None or route.when(request.headers)]
    if methods := sorted({method for route in fitting for method in route.methods} - {request.method}):
        return WrongMethodError(f"{path} does not take {request.method}.", f"Use {' or '.join(methods)}.")
    return UnknownRouteError(
        f"There is no route {request.method} {path}.",
        "Check the client's base URL, and with `moorage plugin list` that the plugin for it is running.",
    )


def _failure(error: BaseException, route: Route | None, request: Request, address: str) -> Response:
    if not isinstance(error := exhaustion(error) or error, MoorageError):
        log.error("route_raised", exc_info=error)
        error = MoorageError("The server failed.", "Its log has the traceback, under this request's id.")
    report = log.warning if error.status in (401, 403) else log.info
    asked, caller = f"{request.method} {request.scope['path']}"[:_LOGGED_CHARACTERS], request.state.identity
    key = caller.key if caller else ""
    report("request_refused", status=error.status, code=error.code, route=asked, address=address, key=key)
    shape = route and route.on_error
    response = shape(error) if shape else JSONResponse({"error": str(error)}, error.status)
    if "retry_after" in error.details:
        response.headers["Retry-After"] = str(error.details["retry_after"])
    if error.status == UnauthorizedError.status:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
