"""/v1/responses, and /v1/responses/input_tokens."""

from starlette.responses import Response

from moorage.plugins.openai.common import chat_of, format_of, options_of
from moorage.plugins.openai.responses.conversation import messages_of
from moorage.plugins.openai.responses.wire import ResponsesBody
from moorage.plugins.openai.responses.writer import ResponseWriter
from moorage.plugins.openai.tools import Toolbox
from moorage.sdk import GenerateRequest
from moorage.sdk.web import SSE, Exchange, Stream, json_response, reply_headers


async def respond(exchange: Exchange) -> Response:
    body = exchange.read(ResponsesBody)
    toolbox = Toolbox(exchange.fields, body.tools)
    reader = exchange.generate(_request(exchange, body, toolbox))
    writer = ResponseWriter(body, exchange.body, toolbox)
    if body.stream:
        await reader.open(heartbeats=True)
        return Stream(reader.chunks(writer.encode), SSE, writer.failure, reader.headers)
    whole = writer.whole(await reader.collect())
    return json_response(whole, reader.headers)


async def count_tokens(exchange: Exchange) -> Response:
    body = exchange.read(ResponsesBody)
    request = _request(exchange, body, Toolbox(exchange.fields, body.tools))
    result = await exchange.host.count_tokens(request, exchange.caller)
    reply = {"object": "response.input_tokens", "input_tokens": result.usage.prompt_tokens}
    return json_response(reply, reply_headers(result.placement, result.warnings))


def _request(exchange: Exchange, body: ResponsesBody, toolbox: Toolbox) -> GenerateRequest:
    chat = chat_of(messages_of(body), body, body.reasoning.effort)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return GenerateRequest(
        model=body.model,
        input=toolbox.offer(chat, body.tool_choice),
        options=options_of(exchange, body, body.max_output_tokens),
        format=format_of(body.text.format),
        logprobs=body.top_logprobs if wants_logprobs else None,
        overflow="truncate" if body.truncation == "auto" else "error",
        warnings=exchange.warnings(),
    )
