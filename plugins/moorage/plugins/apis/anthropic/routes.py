"""/v1/messages and its token count, and /v1/models as Anthropic's clients expect it."""

from collections.abc import Mapping
from datetime import UTC
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.anthropic.errors import error_event, error_response
from moorage.plugins.apis.anthropic.replies import MessageWriter
from moorage.plugins.apis.anthropic.requests import read_body, request_of
from moorage.plugins.apis.anthropic.wire import MessagesBody
from moorage.sdk import Host, Model, Route
from moorage.sdk.web import SSE, Exchange, Stream, caller_of, json_response, json_route, reply_headers


def routes(host: Host) -> list[Route]:
    shared = partial(Route, when=_is_anthropic_client, on_error=error_response)
    post = partial(json_route, host, on_error=error_response, body=MessagesBody, plugin_fields=True)
    return [
        post("/v1/messages", _create),
        post("/v1/messages/count_tokens", _count_tokens),
        shared(path="/v1/models", handler=partial(_list_models, host)),
        shared(path="/v1/models/{name:path}", handler=partial(_retrieve_model, host)),
    ]


def _is_anthropic_client(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers


async def _create(exchange: Exchange) -> Response:
    body = read_body(exchange)
    reader = exchange.generate(request_of(exchange, body))
    writer = MessageWriter(body.model, body.stop_sequences)
    if body.stream:
        await reader.open(heartbeats=True)
        return Stream(reader.chunks(writer.encode), SSE, error_event, reader.headers)
    whole = writer.whole(await reader.collect())
    return json_response(whole, reader.headers)


async def _count_tokens(exchange: Exchange) -> Response:
    request = request_of(exchange, read_body(exchange))
    result = await exchange.host.count_tokens(request, exchange.caller)
    reply = {"input_tokens": result.usage.prompt_tokens}
    return json_response(reply, reply_headers(result.placement, result.warnings))


async def _list_models(host: Host, request: Request) -> Response:
    models = await host.models(caller_of(request))
    first, last = (models[0].name, models[-1].name) if models else (None, None)
    data = [_describe(model) for model in models]
    return json_response({"data": data, "has_more": False, "first_id": first, "last_id": last})


async def _retrieve_model(host: Host, request: Request) -> Response:
    return json_response(_describe(await host.resolve(request.path_params["name"], caller_of(request))))


def _describe(model: Model) -> dict[str, object]:
    return {
        "type": "model",
        "id": model.name,
        "display_name": model.name,
        "created_at": model.modified.astimezone(UTC),
        "lifecycle": "active",
        "max_input_tokens": model.settings.context or model.details.context_length or None,
    }
