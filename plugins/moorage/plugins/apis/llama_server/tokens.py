"""/tokenize and /detokenize."""

from contextlib import closing

from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.llama_server import wire
from moorage.plugins.apis.openai.chat import prompt_of
from moorage.sdk import Failed, MoorageError, TokenizeRequest, Tokens
from moorage.sdk.web import Exchange, json_response, reply_headers


async def tokenize(exchange: Exchange) -> Response:
    """vLLM's route of the same name, which routers call, takes `messages` or `prompt`."""
    if "messages" in exchange.body:
        chat = await prompt_of(exchange)
        return json_response({"tokens": chat.tokens}, reply_headers(chat.placement, chat.warnings))
    body = exchange.read(wire.TokenizeBody)
    request = TokenizeRequest(
        model=body.model or await implied_model(exchange.host, exchange.caller, "completion"),
        text=body.content or body.prompt,
        add_special=body.add_special if body.content or not body.prompt else body.add_special_tokens,
        parse_special=body.parse_special,
        with_pieces=body.with_pieces,
        warnings=exchange.warnings(),
    )
    result = await tokens_of(exchange, request)
    pieces = [
        {"id": token, "piece": _spelling(piece)}
        for token, piece in zip(result.tokens, result.pieces, strict=False)
    ]
    reply = {"tokens": pieces if body.with_pieces else result.tokens}
    return json_response(reply, reply_headers(result.placement, result.warnings))


async def detokenize(exchange: Exchange) -> Response:
    body = exchange.read(wire.DetokenizeBody)
    headers = reply_headers(None, exchange.warnings())
    model = body.model or await implied_model(exchange.host, exchange.caller, "completion")
    return json_response(
        {"content": await exchange.host.detokenize(model, body.tokens, exchange.caller)}, headers
    )


async def tokens_of(exchange: Exchange, request: TokenizeRequest) -> Tokens:
    with closing(exchange.host.submit(request, exchange.caller)) as events:
        async for event in events:
            if isinstance(event, Failed):
                raise event.error()
            if isinstance(event, Tokens):
                return event
    raise MoorageError(f'Model "{request.model}" gave no tokens.')


def _spelling(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
