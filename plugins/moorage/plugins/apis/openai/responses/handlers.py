"""/v1/responses, and the routes under it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.openai.common import Json, chat_of, options_of
from moorage.plugins.apis.openai.formats import constraint_of
from moorage.plugins.apis.openai.responses.conversation import items_of, messages_of
from moorage.plugins.apis.openai.responses.store import Store
from moorage.plugins.apis.openai.responses.wire import ResponsesBody
from moorage.plugins.apis.openai.responses.writer import ResponseWriter
from moorage.plugins.apis.openai.tools import Toolbox
from moorage.sdk import GenerateRequest, NotFoundError, PromptTooLongError, UnavailableError
from moorage.sdk.web import SSE, Exchange, Stream, caller_of, json_response, quoted, reply_headers


class UnknownResponseError(NotFoundError):
    code = "response_not_found"


async def respond(store: Store, exchange: Exchange) -> Response:
    body = exchange.read(ResponsesBody)
    toolbox, items = Toolbox(exchange.fields, body.tools), await items_of(exchange, body, store)
    reader = exchange.generate(_request(exchange, body, items, toolbox))
    entries: Json = {}

    def keep(response: Json) -> None:
        entries.update({item["id"]: item for item in response["output"]})
        entries[response["id"]] = {"input": items, "response": response}
        store.put(exchange.caller.key, entries)

    async def share() -> None:
        """The client's next request may reach another server, so this comes before the response's end."""
        with suppress(UnavailableError):
            await store.share(exchange.caller.key, entries)

    async def chunks() -> AsyncGenerator[bytes, None]:
        async with aclosing(reader.chunks(writer.encode)) as encoded:
            async for chunk in encoded:
                if entries:
                    await share()
                yield chunk

    writer = ResponseWriter(body, exchange.body, toolbox, keep if body.store and store.capacity else None)
    if body.stream:
        try:
            await reader.open(heartbeats=True)
        except PromptTooLongError as error:  # Codex knows an overflow by this event, and not by a 400.
            return Response(writer.failure(error), headers=reader.headers, media_type=SSE)
        return Stream(chunks(), SSE, writer.failure, reader.headers)
    whole = writer.whole(await reader.collect())
    await share()
    return json_response(whole, reader.headers)


async def count_tokens(store: Store, exchange: Exchange) -> Response:
    body = exchange.read(ResponsesBody)
    items = await items_of(exchange, body, store)
    request = _request(exchange, body, items, Toolbox(exchange.fields, body.tools))
    result = await exchange.host.count_tokens(request, exchange.caller)
    reply = {"object": "response.input_tokens", "input_tokens": result.usage.prompt_tokens}
    return json_response(reply, reply_headers(result.placement, result.warnings))


async def retrieve(store: Store, request: Request) -> Response:
    return json_response(await _stored(store, request))


async def delete(store: Store, request: Request) -> Response:
    key, response = caller_of(request).key, await _stored(store, request)
    names = [entry["id"] for entry in (*response["output"], response)]
    await store.share(key, dict.fromkeys(names))
    for name in names:
        store.remove(key, name)
    return json_response({"id": response["id"], "object": "response", "deleted": True})


async def _stored(store: Store, request: Request) -> Json:
    name = request.path_params["id"]
    response: Json | None = (await store.find(caller_of(request).key, name) or {}).get("response")
    if response is None:
        raise UnknownResponseError(f"There is no stored response {quoted(name)}.", "Make it again.")
    return response


def _request(exchange: Exchange, body: ResponsesBody, items: list[Json], toolbox: Toolbox) -> GenerateRequest:
    messages = messages_of(exchange.fields, body, toolbox, items)
    constraint = constraint_of(body, body.text.format)
    chat = chat_of(messages, body, body.reasoning.effort, constraint.grammar)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return GenerateRequest(
        model=body.model,
        input=toolbox.offer(chat, body.tool_choice),
        options=options_of(exchange, body, body.max_output_tokens),
        format=constraint.format,
        logprobs=body.top_logprobs if wants_logprobs else None,
        overflow="truncate" if body.truncation == "auto" else "error",
        cache_prompt=body.cache_prompt,
        cache_salt=body.cache_salt,
        lora=body.lora,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )
