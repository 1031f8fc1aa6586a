"""/completion and /infill."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec import structs
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.llama_server import wire
from moorage.plugins.apis.llama_server.errors import describe
from moorage.plugins.apis.llama_server.prompts import Prompt, read_prompt, split_prompts
from moorage.plugins.apis.llama_server.replies import Completing
from moorage.plugins.apis.llama_server.sampling import options_of
from moorage.plugins.apis.seeds import for_choice
from moorage.sdk import BadRequestError, Completion, GenerateRequest, Heartbeat, JsonFormat, Warned
from moorage.sdk.web import SSE, Exchange, Stream, json_response, reply_headers, sse_comment, sse_data


async def complete(exchange: Exchange) -> Response:
    body = exchange.read(wire.CompletionBody)
    given = split_prompts(body.prompt)
    if len(given) * body.n_cmpl > wire.MOST_COMPLETIONS:
        raise BadRequestError(
            f"The request asks for {len(given) * body.n_cmpl} completions.",
            f"Ask for at most {wire.MOST_COMPLETIONS}.",
            field="prompt",
        )
    model = body.model or await implied_model(exchange.host, exchange.caller, "completion")
    return await _answer(exchange, body, model, [await read_prompt(exchange, model, each) for each in given])


async def infill(exchange: Exchange) -> Response:
    body = exchange.read(wire.InfillBody)
    model = body.model or await implied_model(exchange.host, exchange.caller, "insert")
    files = tuple((chunk.filename, chunk.text) for chunk in body.input_extra)
    gap = Completion(text=body.input_prefix + body.prompt, suffix=body.input_suffix, files=files)
    return await _answer(exchange, body, model, [Prompt(gap)])


async def _answer(
    exchange: Exchange, body: wire.Generating, model: str, prompts: Sequence[Prompt]
) -> Response:
    options = await options_of(exchange, model, body)
    # Tokens are told one by one only beside their log probabilities.
    counts_tokens = body.stream or body.return_tokens or body.n_indent > 0 or body.t_max_predict_ms > 0
    wants_json = body.json_schema or exchange.body.get("json_schema") == {}
    requests = [
        GenerateRequest(
            model=model,
            input=structs.replace(prompt.input, grammar=body.grammar),
            prefix=prompt.tokens,
            options=for_choice(options, step),
            format=JsonFormat(body.json_schema) if wants_json else None,
            logprobs=body.n_probs if body.n_probs or counts_tokens else None,
            cache_prompt=body.cache_prompt,
            choices=body.n_cmpl,
            lora=body.lora,
            warnings=exchange.warnings(),
            extra=exchange.extra,
        )
        for prompt in prompts
        for step in range(body.n_cmpl)
    ]
    completions = [Completing(exchange, body, request, index) for index, request in enumerate(requests)]
    if body.stream:
        chunks = _chunks(completions)
        first = await anext(chunks)  # so that a refusal can still have its own status
        return Stream(
            _after(first, chunks), SSE, lambda error: sse_data(describe(error)), _headers(completions)
        )
    tasks = [asyncio.create_task(completion.whole()) for completion in completions]
    try:
        results = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return json_response(results if len(results) > 1 else results[0], _headers(completions))


def _headers(completions: Sequence[Completing]) -> dict[str, str]:
    return reply_headers(completions[0].placement, [each for one in completions for each in one.warnings])


async def _chunks(completions: Sequence[Completing]) -> AsyncGenerator[bytes, None]:
    """One completion after another. The first chunk comes once it is accepted, or has long waited."""
    comments = b""
    for completion in completions:
        async with aclosing(completion.events()) as events:
            async for event in events:
                if isinstance(event, Warned):
                    comments += sse_comment(f"warning: {event.message}")
                    continue
                waiting = sse_comment("waiting") if isinstance(event, Heartbeat) else b""
                yield comments + (sse_data(event) if isinstance(event, dict) else waiting)
                comments = b""


async def _after(first: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(rest):
        yield first
        async for chunk in rest:
            yield chunk
