"""The routes under `/moorage/`. They speak the SDK's own types, as JSON."""

from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Annotated, Literal

from msgspec import Meta, structs
from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import (
    CacheType,
    Chat,
    GenerateRequest,
    Host,
    Message,
    MoorageError,
    NotFoundError,
    Route,
)
from moorage.sdk.web import (
    NDJSON,
    Exchange,
    Stream,
    Wire,
    caller_of,
    json_line,
    json_response,
    json_route,
    quoted,
    reply_headers,
)


class _Named(Wire, kw_only=True):
    model: str


class _PlanBody(_Named, kw_only=True):
    context: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=64)] | None = None
    kv_cache: CacheType | None = None


class _TokenizeBody(_Named, kw_only=True):
    text: str


class _DetokenizeBody(_Named, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0, le=2**31 - 1)]]


class _Turn(Wire, kw_only=True):
    role: Literal["system", "user", "assistant"]
    content: str = ""


class _ChatBody(_Named, kw_only=True):
    messages: list[_Turn]


class ControlApi:
    def __init__(self, host: Host) -> None:
        self._host = host

    def routes(self) -> list[Route]:
        host = self._host
        return [
            Route(path="/moorage/devices", handler=self._devices),
            Route(path="/moorage/status", handler=self._status),
            Route(path="/moorage/requests", handler=self._requests),
            Route(path="/moorage/requests/{id}", handler=self._cancel, methods=("DELETE",)),
            json_route(host, "/moorage/plan", self._plan),
            json_route(host, "/moorage/tokenize", self._tokenize),
            json_route(host, "/moorage/detokenize", self._detokenize),
            json_route(host, "/moorage/chat", self._chat),
            json_route(host, "/moorage/pull", self._pull, access="admin"),
            json_route(host, "/moorage/unload", self._unload, access="admin"),
        ]

    async def _devices(self, _: Request) -> Response:
        inventory = await self._host.inventory()
        return json_response(inventory.including(self._host.status().problems))

    async def _status(self, request: Request) -> Response:
        return json_response(self._host.status().visible_to(caller_of(request)))

    async def _requests(self, request: Request) -> Response:
        return json_response({"requests": self._host.status().visible_to(caller_of(request)).requests})

    async def _cancel(self, request: Request) -> Response:
        identifier = request.path_params["id"]
        if not self._host.cancel(identifier, caller_of(request)):
            raise NotFoundError(
                f"No request {quoted(identifier)} is under way.",
                "GET /moorage/requests lists those that are.",
            )
        return json_response({"cancelled": identifier})

    async def _plan(self, exchange: Exchange) -> Response:
        body = exchange.read(_PlanBody)
        headers = reply_headers(None, exchange.warnings())
        plan = await self._host.plan(
            body.model, exchange.caller, context=body.context, parallel=body.parallel, kv_cache=body.kv_cache
        )
        return json_response(
            structs.asdict(plan.placement) | {"fits": plan.fits, "backend": plan.backend}, headers
        )

    async def _tokenize(self, exchange: Exchange) -> Response:
        body = exchange.read(_TokenizeBody)
        headers = reply_headers(None, exchange.warnings())
        return json_response(
            {"tokens": await self._host.tokenize(body.model, body.text, exchange.caller)}, headers
        )

    async def _detokenize(self, exchange: Exchange) -> Response:
        body = exchange.read(_DetokenizeBody)
        headers = reply_headers(None, exchange.warnings())
        return json_response(
            {"text": await self._host.detokenize(body.model, body.tokens, exchange.caller)}, headers
        )

    async def _chat(self, exchange: Exchange) -> Response:
        body = exchange.read(_ChatBody)
        chat = Chat(
            messages=tuple(Message(role=turn.role, content=(turn.content,)) for turn in body.messages)
        )
        request = GenerateRequest(
            model=body.model, input=chat, overflow="truncate", warnings=exchange.warnings()
        )

        async def events() -> AsyncGenerator[bytes, None]:
            with closing(self._host.generate(request, exchange.caller)) as reply:
                async for event in reply:
                    yield json_line(event)

        return Stream(events(), NDJSON, _failure)

    async def _pull(self, exchange: Exchange) -> Response:
        steps = self._host.fetch(exchange.read(_Named).model, exchange.caller)
        return Stream((json_line(step) async for step in steps), NDJSON, _failure)

    async def _unload(self, exchange: Exchange) -> Response:
        return json_response(
            {"warnings": await self._host.unload(exchange.read(_Named).model, exchange.caller)}
        )


def _failure(error: MoorageError) -> bytes:
    return json_line(error.event())
