"""/api/embed, and the older /api/embeddings."""

from msgspec import structs
from starlette.responses import Response

from moorage.plugins.apis.ollama import requests, wire
from moorage.plugins.apis.ollama.replies import listed, prompt_metrics
from moorage.sdk import Embeddings, EmbedRequest, Request
from moorage.sdk.web import Exchange, floats, json_response, reply_headers


async def embed(exchange: Exchange) -> Response:
    body, common = requests.read(exchange, wire.EmbedBody)
    request = EmbedRequest(
        **structs.asdict(common),
        inputs=(body.input,) if isinstance(body.input, str) else body.input,
        input_type=body.input_type,
        truncate=body.truncate,
        dimensions=body.dimensions if body.dimensions > 0 else None,
        exact_dimensions=False,
    )
    result = await _embed(exchange, request)
    vectors = [floats(vector) for vector in result.vectors]
    reply = {"model": common.model, "embeddings": vectors, **prompt_metrics(result.usage)}
    return json_response(reply | listed(result.warnings), reply_headers(result.placement, result.warnings))


async def embed_one(exchange: Exchange) -> Response:
    """As in Ollama, this route neither cuts its input nor scales its vector: stored indexes rely on that."""
    body, common = requests.read(exchange, wire.EmbeddingsBody)
    inputs = (body.prompt,) if body.prompt else ()
    result = await _embed(exchange, EmbedRequest(**structs.asdict(common), inputs=inputs, normalize=False))
    reply = {"embedding": floats(result.vectors[0]) if result.vectors else ()}
    return json_response(reply | listed(result.warnings), reply_headers(result.placement, result.warnings))


async def _embed(exchange: Exchange, request: EmbedRequest) -> Embeddings:
    """With no input, only load the model."""
    warnings = exchange.warnings()
    if request.inputs:
        return await exchange.host.embed(structs.replace(request, warnings=warnings), exchange.caller)
    load = Request(
        model=request.model,
        options=request.options,
        keep_alive=request.keep_alive,
        warnings=warnings,
        extra=request.extra,
    )
    return Embeddings(**structs.asdict(await exchange.host.load(load, exchange.caller)), vectors=())
