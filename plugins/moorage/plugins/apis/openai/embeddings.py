"""/v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.sdk import BadRequestError, EmbedRequest
from moorage.sdk.web import Exchange, Harmless, NoLora, NoTemplate, Wire, floats, json_response, reply_headers

TruncatePromptTokens = Annotated[int, Meta(ge=-1, lt=2**31)] | None


class EmbeddingsBody(Wire, kw_only=True):
    model: str = ""
    input: str | tuple[Any, ...]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    input_type: str = ""
    truncate_prompt_tokens: TruncatePromptTokens = None
    user: Harmless = None
    lora: NoLora = None
    template: NoTemplate = None


async def embed(exchange: Exchange) -> Response:
    body = exchange.read(EmbeddingsBody)
    request = EmbedRequest(
        model=body.model or await implied_model(exchange.host, exchange.caller, "embedding"),
        inputs=_texts(exchange, body.input),
        dimensions=body.dimensions,
        input_type=body.input_type,
        truncate=body.truncate_prompt_tokens is not None,
        max_input_tokens=input_limit(body.truncate_prompt_tokens),
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )
    result = await exchange.host.embed(request, exchange.caller)
    encode = _base64 if body.encoding_format == "base64" else floats
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(result.vectors)
    ]
    usage = {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.prompt_tokens}
    reply = {"object": "list", "model": request.model, "data": data, "usage": usage}
    return json_response(reply, reply_headers(result.placement, result.warnings))


def input_limit(truncate_prompt_tokens: int | None) -> int | None:
    """As in vLLM, -1 stands for the model's own limit."""
    if truncate_prompt_tokens == 0:
        cause, remedy = '"truncate_prompt_tokens" is 0.', "Give a length, or -1 for the model's limit."
        raise BadRequestError(cause, remedy, field="truncate_prompt_tokens")
    return None if truncate_prompt_tokens == -1 else truncate_prompt_tokens


def _texts(exchange: Exchange, given: str | tuple[Any, ...]) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    if not given:
        raise BadRequestError('"input" is empty.', "Give a text, or a list of texts.", field="input")
    if any(isinstance(item, int | list) for item in given):
        raise BadRequestError(
            '"input" holds token ids, which would be embedded as other words in this model\'s vocabulary.',
            "Send text. With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False.",
            field="input",
        )
    return exchange.fields.read(tuple[str, ...], given, "input")


def _base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
