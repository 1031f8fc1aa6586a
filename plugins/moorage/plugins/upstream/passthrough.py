"""The `/v1` routes that no dialect has, such as audio and images, for a request that names an upstream model.

Each is a request like any other, so it is wrapped, counted and scheduled, and keeps its model loaded.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.responses import Response

from moorage import sdk
from moorage.plugins.upstream.settings import UpstreamSettings
from moorage.sdk.web import Stream, caller_of, json_response, read_json, reply_headers, while_connected

_PATHS = ("/v1/{a}", "/v1/{a}/{b}", "/v1/{a}/{b}/{c}")
_PLAIN_PATH = re.compile(r"(/[\w-]+)+", re.ASCII)
_DIALECTS = re.compile(r"/v1/(chat|completions|responses|messages|embeddings|rerank\w*|models)(/.*)?", re.I)
"""With its dialect disabled, such a route is off: passed through, it would get round the model's options."""
_INFERENCE = re.compile(
    r"/v1/(audio/(speech|transcriptions|translations)|images/(generations|edits|variations)"
    r"|moderations|score|classify|pooling)"
)
"""A program's other routes may load adapters, or read and delete what other keys have stored."""
_KEPT_HEADERS = ("content-type", "content-encoding", "content-disposition", "retry-after")
_CLIENT_LEFT = 499


class UnknownRouteError(sdk.NotFoundError):
    code = "unknown_route"


class PassThroughRequest(sdk.Request, frozen=True, kw_only=True, tag="pass_through"):
    takes_slot: ClassVar[bool] = True

    method: str
    path: str
    query: tuple[tuple[str, str], ...] = ()
    accept: str = "*/*"
    json: dict[str, Any] | None = None
    form: tuple[tuple[str, tuple[str | None, bytes, str | None]], ...] = ()
    """Each part's field, and its file name, content and type."""

    def arguments(self, model: str, headers: Mapping[str, str]) -> dict[str, Any]:
        """For httpx, with the name that the model has upstream."""
        return {
            "headers": {**headers, "Accept": self.accept},
            "params": [(name, model if name == "model" else value) for name, value in self.query],
            "json": None if self.json is None else self.json | {"model": model},
            "files": [(n, (None, model.encode(), None) if n == "model" else part) for n, part in self.form],
        }


class ResponseHead(Struct, frozen=True):
    status: int
    headers: dict[str, str]


class BodyChunk(Struct, frozen=True):
    data: bytes


def routes(host: sdk.Host) -> list[sdk.Route]:
    def has_upstreams(_: object) -> bool:
        return any(map(_is_upstream, (host.config.defaults, *host.config.models.values())))

    handler = partial(_pass_through, host)
    return [
        sdk.Route(path=path, handler=handler, methods=("GET", "POST"), when=has_upstreams, on_error=_error)
        for path in _PATHS
    ]


async def _pass_through(host: sdk.Host, http: Request) -> Response:
    request, caller = await _read(http, host.config.limits), caller_of(http)
    if not (request.model and _is_upstream(settings := (await host.resolve(request.model, caller)).settings)):
        raise _unknown(http)
    if not _is_inference(request) and request.path not in settings.plugin_settings(UpstreamSettings).routes:
        cause = f"{request.method} {request.path} is not a route for inference, so it is not passed through."
        raise UnknownRouteError(
            cause, "If every key may use it, add it to the model's `routes` in the config."
        )
    with ExitStack() as cleanup:
        events = host.submit(request, caller)
        cleanup.callback(events.close)
        response = await while_connected(http.receive, _respond(events))
        if response:
            response.on_close = cleanup.pop_all().close
        return response or Response(status_code=_CLIENT_LEFT)


async def _read(http: Request, limits: sdk.Limits) -> PassThroughRequest:
    """The model is named in a JSON body, a form or the query."""
    path, model = http.scope["path"], http.query_params.get("model", "")
    if _DIALECTS.fullmatch(path) or not _PLAIN_PATH.fullmatch(path):  # `..` would reach outside /v1
        raise _unknown(http)
    json, form = None, list[Any]()
    if http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        try:
            async with http.form() as fields:
                model = str(fields.get("model", model))
                for name, part in fields.multi_items():
                    if isinstance(part, str):
                        form.append((name, (None, part.encode(), None)))
                    else:
                        form.append((name, (part.filename, await part.read(), part.content_type)))
        except (HTTPException, MultiPartException, ValueError) as error:
            raise sdk.BadRequestError(f"The form cannot be read: {error}", "Send it again.") from error
    elif http.method == "POST" and await http.body():
        json, _ = await read_json(http, limits)
        model = str(json.get("model", model))
    return PassThroughRequest(
        model=model,
        method=http.method,
        path=path,
        query=tuple(http.query_params.multi_items()),
        accept=http.headers.get("accept", "*/*").encode("ascii", "ignore").decode(),
        json=json,
        form=tuple(form),
    )


async def _respond(events: sdk.Events) -> Stream:
    placement, warnings = None, []
    async for event in _raising(events):
        if isinstance(event, sdk.Started):
            placement = event.placement
        elif isinstance(event, sdk.Warned):
            warnings.append(event)
        elif isinstance(event, ResponseHead):
            kept = {name: event.headers[name] for name in _KEPT_HEADERS if name in event.headers}
            response = Stream(_body(events), "", _break_off, kept | reply_headers(placement, warnings))
            response.status_code = event.status
            return response
    raise sdk.MoorageError("A plugin answered this request, and gave no response that could be sent.")


async def _body(events: sdk.Events) -> AsyncGenerator[bytes, None]:
    async for event in _raising(events):
        if isinstance(event, BodyChunk):
            yield event.data


async def _raising(events: sdk.Events) -> AsyncIterator[object]:
    async for event in events:
        if isinstance(event, sdk.Failed):
            raise event.error()
        yield event


def _break_off(error: sdk.MoorageError) -> bytes:
    """A body of unknown form has no place for an error, and must not end as if it were whole."""
    raise error


def _is_inference(request: PassThroughRequest) -> bool:
    if request.method == "GET":
        return request.path == "/v1/audio/voices"
    return _INFERENCE.fullmatch(request.path) is not None


def _is_upstream(settings: sdk.ModelSettings) -> bool:
    return settings.plugin_settings(UpstreamSettings).is_set


def _unknown(http: Request) -> sdk.MoorageError:
    return UnknownRouteError(
        f"There is no route {http.method} {http.scope['path']}.",
        "Check its method and the client's base URL. Only an upstream model takes other routes.",
    )


def _error(error: sdk.MoorageError) -> Response:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return json_response(
        {"error": {"message": str(error), "type": kind, "code": error.code}}, status=error.status
    )
