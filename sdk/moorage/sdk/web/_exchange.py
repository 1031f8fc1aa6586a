"""One request with a JSON body, from its arrival to the end of its response."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import BadRequestError, Caller, GenerateRequest, Host, MoorageError, Route, Warned
from moorage.sdk.web._body import read_json
from moorage.sdk.web._disconnects import while_connected
from moorage.sdk.web._fields import FieldReader
from moorage.sdk.web._replies import ReplyReader
from moorage.sdk.web._responses import plain_error
from moorage.sdk.web._streams import Stream

_T = TypeVar("_T")
_Priority: Any = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_CLIENT_LEFT = 499
"""No client reads this status. It is the one that nginx uses for this."""


def caller_of(request: Request) -> Caller:
    """Who sent the request, as core has authenticated them."""
    caller: Caller = request.state.caller
    return caller


class Exchange:
    """What the handler of a `json_route` has at hand."""

    def __init__(
        self, host: Host, caller: Caller, body: dict[str, Any], fields: FieldReader, cleanup: ExitStack
    ) -> None:
        self.host = host
        self.caller = caller
        self.body = body
        self.fields = fields
        self.extra: dict[str, Any] = {}
        """On a route with `plugin_fields`: what the body has of those, to be passed as `Request.extra`."""
        self._cleanup = cleanup

    def read(self, kind: type[_T]) -> _T:
        return self.fields.read(kind, self.body)

    def warnings(self) -> tuple[Warned, ...]:
        """What the fields have earned: ask once all are read. Under `strict_requests`, any is an error."""
        found = self.fields.warnings
        if found and self.host.config.server.strict_requests:
            raise BadRequestError(
                " ".join(warning.message for warning in found),
                "This server has strict_requests on, so correct the request.",
            )
        return found

    def generate(self, request: GenerateRequest) -> ReplyReader:
        """Start a reply. It is cancelled if the response ends before it does."""
        reply = self.host.generate(request, self.caller)
        self._cleanup.callback(reply.close)
        return ReplyReader(reply)


def json_route(
    host: Host,
    path: str,
    handler: Callable[[Exchange], Awaitable[Response]],
    *,
    on_error: Callable[[MoorageError], Response] = plain_error,
    method: str = "POST",
    access: Literal["open", "user", "admin"] = "user",
    body: type | None = None,
    plugin_fields: bool = False,
) -> Route:
    """A route that takes a JSON object, which `body` describes. A client that leaves cancels the handler.

    With `plugin_fields`, the object may also hold the plugins' `request_fields`: see `Exchange.extra`.
    It may then also hold a `priority`, which goes to `Exchange.caller`.
    """

    async def handle(request: Request) -> Response:
        given, warnings = await read_json(request, host.config.limits)
        with ExitStack() as cleanup:
            exchange = Exchange(host, caller_of(request), given, FieldReader(warnings), cleanup)
            if plugin_fields:
                kinds = host.plugins.request_fields
                exchange.extra = exchange.fields.read_plugin_fields(kinds, body or dict, given)
                _take_priority(exchange)
            response = await while_connected(request.receive, handler(exchange))
            if isinstance(response, Stream):
                response.on_close = cleanup.pop_all().close
            return response or Response(status_code=_CLIENT_LEFT)

    return Route(
        path=path,
        handler=handle,
        methods=(method,),
        access=access,
        on_error=on_error,
        body=body,
        plugin_fields=plugin_fields,
    )


def _take_priority(exchange: Exchange) -> None:
    if (given := exchange.body.pop("priority", None)) is not None:
        asked = exchange.fields.read(_Priority, given, "priority")
        exchange.caller = caller = exchange.caller.with_priority(asked)
        if caller.priority != asked:
            why = "only an admin key may ask for a more urgent one, and not in a batch"
            exchange.fields.warn("option_overridden", f"priority is {caller.priority}, not {asked}: {why}.")
