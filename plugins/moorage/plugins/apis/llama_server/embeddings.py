"""/embedding: one row of numbers for each text."""

from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.llama_server.wire import EmbeddingBody
from moorage.sdk import BadRequestError, EmbedRequest
from moorage.sdk.web import Exchange, floats, json_response, reply_headers

_NONE, _LARGEST, _EUCLIDEAN = -1, 0, 2
_INT16_RANGE = 32760


async def embed(exchange: Exchange) -> Response:
    body = exchange.read(EmbeddingBody)
    if not (texts := body.input or body.content):
        raise BadRequestError('"content" is required.', "Give a text, or a list of texts.", field="content")
    request = EmbedRequest(
        model=body.model or await implied_model(exchange.host, exchange.caller, "embedding"),
        inputs=(texts,) if isinstance(texts, str) else texts,
        normalize=body.embd_normalize != _NONE,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )
    result = await exchange.host.embed(request, exchange.caller)
    rows = [
        {"index": index, "embedding": [_scaled(floats(vector), body.embd_normalize)]}
        for index, vector in enumerate(result.vectors)
    ]
    return json_response(rows, reply_headers(result.placement, result.warnings))


def _scaled(row: list[float], order: int) -> list[float]:
    """`order` is that of a p-norm, or one of llama-server's two special values."""
    if order in (_NONE, _EUCLIDEAN):
        return row
    if order == _LARGEST:
        norm = max(map(abs, row)) / _INT16_RANGE
    else:
        norm = sum(abs(number) ** order for number in row) ** (1 / order)
    return [number / norm for number in row] if norm else row
