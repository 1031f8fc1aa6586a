"""The routes under `/moorage/`. They speak the SDK's own types, as JSON."""

from collections.abc import AsyncGenerator
from contextlib import closing

from msgspec import structs
from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.control import wire
from moorage.plugins.control.pulls import BackgroundPulls
from moorage.plugins.control.wording import names_a_host
from moorage.sdk import Caller, Host, MoorageError, NotFoundError, Route
from moorage.sdk.web import (
    NDJSON,
    Exchange,
    Stream,
    caller_of,
    json_line,
    json_response,
    json_route,
    quoted,
    reply_headers,
)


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
            Route(path="/moorage/catalog", handler=self._catalog),
            json_route(host, "/moorage/show", self._show, body=wire.Named),
            json_route(host, "/moorage/load", self._load, body=wire.LoadBody, plugin_fields=True),
            json_route(host, "/moorage/embed", self._embed, body=wire.EmbedBody, plugin_fields=True),
            json_route(host, "/moorage/plan", self._plan, body=wire.PlanBody),
            json_route(host, "/moorage/tokenize", self._tokenize, body=wire.TokenizeBody),
            json_route(host, "/moorage/detokenize", self._detokenize, body=wire.DetokenizeBody),
            json_route(host, "/moorage/chat", self._chat, body=wire.ChatBody, plugin_fields=True),
            json_route(host, "/moorage/prepare", self._prepare, body=wire.Named),
            json_route(host, "/moorage/pull", self._pull, access="admin", body=wire.Named),
            json_route(host, "/moorage/unload", self._unload, access="admin", body=wire.Named),
            *BackgroundPulls(host).routes(),
        ]

    async def _devices(self, _: Request) -> Response:
        inventory = await self._host.inventory()
        return json_response(inventory.including(self._host.status().problems))

    async def _status(self, _: Request) -> Response:
        return json_response(self._host.status())

    async def _requests(self, _: Request) -> Response:
        return json_response({"requests": self._host.status().requests})

    async def _cancel(self, request: Request) -> Response:
        identifier = request.path_params["id"]
        if not self._host.cancel(identifier, caller_of(request)):
            raise NotFoundError(
                f"No request {quoted(identifier)} is under way.",
                "GET /moorage/requests lists those that are.",
            )
        return json_response({"cancelled": identifier})

    async def _catalog(self, request: Request) -> Response:
        caller = caller_of(request)
        models = [wire.Entry.of(model) for model in await self._host.models(caller)]
        return json_response(wire.Catalog(models=models, admin=caller.admin))

    async def _show(self, exchange: Exchange) -> Response:
        reference = exchange.read(wire.Named).model
        headers = reply_headers(None, exchange.warnings())
        return json_response(await wire.describe(self._host, reference, exchange.caller), headers)

    async def _load(self, exchange: Exchange) -> Response:
        request = structs.replace(
            exchange.read(wire.LoadBody).request(), warnings=exchange.warnings(), extra=exchange.extra
        )
        result = await self._host.load(request, exchange.caller)
        return json_response(result, reply_headers(result.placement, result.warnings))

    async def _embed(self, exchange: Exchange) -> Response:
        request = structs.replace(
            exchange.read(wire.EmbedBody).request(), warnings=exchange.warnings(), extra=exchange.extra
        )
        result = await self._host.embed(request, exchange.caller)
        return json_response(result, reply_headers(result.placement, result.warnings))

    async def _plan(self, exchange: Exchange) -> Response:
        body = exchange.read(wire.PlanBody)
        headers = reply_headers(None, exchange.warnings())
        overrides = {name: getattr(body, name) for name in ("context", "parallel", "kv_cache")}
        try:
            plan = await self._host.plan(body.model, exchange.caller, **overrides)
        except MoorageError as error:
            raise await self._as_typo(body.model, exchange.caller, error) from None
        return json_response(
            structs.asdict(plan.placement) | {"fits": plan.fits, "backend": plan.backend}, headers
        )

    async def _as_typo(self, reference: str, caller: Caller, error: MoorageError) -> MoorageError:
        """A bare name that is not here, and that no registry gave, is most likely mistyped."""
        if not names_a_host(reference):
            try:
                await self._host.resolve(reference, caller)
            except NotFoundError as absent:
                return NotFoundError(f"{absent.cause} {error.cause}", absent.remedy)
        return error

    async def _tokenize(self, exchange: Exchange) -> Response:
        body = exchange.read(wire.TokenizeBody)
        headers = reply_headers(None, exchange.warnings())
        return json_response(
            {"tokens": await self._host.tokenize(body.model, body.text, exchange.caller)}, headers
        )

    async def _detokenize(self, exchange: Exchange) -> Response:
        body = exchange.read(wire.DetokenizeBody)
        headers = reply_headers(None, exchange.warnings())
        return json_response(
            {"text": await self._host.detokenize(body.model, body.tokens, exchange.caller)}, headers
        )

    async def _chat(self, exchange: Exchange) -> Response:
        request = structs.replace(
            exchange.read(wire.ChatBody).request(), warnings=exchange.warnings(), extra=exchange.extra
        )

        async def events() -> AsyncGenerator[bytes, None]:
            with closing(self._host.generate(request, exchange.caller)) as reply:
                async for event in reply:
                    yield json_line(event)

        return Stream(events(), NDJSON, _failure)

    async def _pull(self, exchange: Exchange) -> Response:
        steps = self._host.fetch(exchange.read(wire.Named).model, exchange.caller)
        return Stream((json_line(step) async for step in steps), NDJSON, _failure)

    async def _prepare(self, exchange: Exchange) -> Response:
        steps = self._host.prepare(exchange.read(wire.Named).model, exchange.caller)
        return Stream((json_line(step) async for step in steps), NDJSON, _failure)

    async def _unload(self, exchange: Exchange) -> Response:
        return json_response(
            {"warnings": await self._host.unload(exchange.read(wire.Named).model, exchange.caller)}
        )


def _failure(error: MoorageError) -> bytes:
    return json_line(error.event())
