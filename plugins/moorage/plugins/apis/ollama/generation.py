"""/api/generate and /api/chat."""

from msgspec import structs
from starlette.responses import Response

from moorage.plugins.apis.ollama import requests, wire
from moorage.plugins.apis.ollama.replies import ChatWriter, GenerateWriter, Writer
from moorage.sdk import Chat, Completion, GenerateRequest, MoorageError, Request, Warned
from moorage.sdk.web import NDJSON, Exchange, Stream, json_line, json_response, reply_headers


async def generate(exchange: Exchange) -> Response:
    body, common = requests.read(exchange, wire.GenerateBody)
    writer = GenerateWriter(common.model)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(exchange, common, writer)
    if body.suffix and (body.system or body.template):
        exchange.fields.warn("unsupported_field", '"system" and "template" have no effect beside "suffix".')
    if body.think and (body.raw or body.suffix):
        exchange.fields.warn("unsupported_field", '"think" has no effect beside "raw" or "suffix".')
    request = _request(exchange, common, body, requests.prompt_of(exchange.fields, body))
    request = structs.replace(request, prefix=body.context, return_tokens=not body.raw)
    return await _answer(exchange, request, writer, body.stream)


async def chat(exchange: Exchange) -> Response:
    body, common = requests.read(exchange, wire.ChatBody)
    writer = ChatWriter(common.model)
    if not body.messages:
        return await _load_or_unload(exchange, common, writer)
    request = _request(exchange, common, body, requests.conversation_of(exchange.fields, body))
    request = structs.replace(request, overflow="truncate" if body.truncate else "error")
    return await _answer(exchange, request, writer, body.stream)


def _request(
    exchange: Exchange, common: Request, body: wire.Generating, source: Chat | Completion
) -> GenerateRequest:
    return GenerateRequest(
        model=common.model,
        options=common.options,
        keep_alive=common.keep_alive,
        input=source,
        format=requests.format_of(body),
        logprobs=requests.logprobs_of(body),
        lora=body.lora,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )


async def _answer(exchange: Exchange, request: GenerateRequest, writer: Writer, stream: bool) -> Response:
    reader = exchange.generate(request)
    if stream:
        # This API has no keep-alive line that may come before the status is known.
        await reader.open()
        return Stream(reader.chunks(writer.encode), NDJSON, _failure, reader.headers)
    answer = await reader.collect()
    whole = writer.whole(answer, reader.warnings)
    return json_response(whole, reply_headers(reader.placement, writer.warnings))


def _failure(error: MoorageError) -> bytes:
    return json_line({"error": str(error)})


async def _load_or_unload(exchange: Exchange, request: Request, writer: Writer) -> Response:
    warnings = exchange.warnings()
    if request.keep_alive == 0:
        kept = await exchange.host.unload(request.model, exchange.caller)
        warnings += tuple(Warned("not_unloaded", message) for message in kept)
        return json_response(writer.notice("unload", warnings), reply_headers(None, warnings))
    result = await exchange.host.load(structs.replace(request, warnings=warnings), exchange.caller)
    return json_response(
        writer.notice("load", result.warnings), reply_headers(result.placement, result.warnings)
    )
