"""/v1/rerank, in the shape that llama-server and Jina share."""

from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from moorage.sdk import BadRequestError, RerankRequest
from moorage.sdk.web import Exchange, Wire, json_response, reply_headers


class Document(Wire, kw_only=True):
    text: str


class RerankBody(Wire, kw_only=True):
    model: str
    query: str
    documents: tuple[str | Document, ...]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    truncation: bool = False


async def rerank(exchange: Exchange) -> Response:
    body = exchange.read(RerankBody)
    documents = tuple(document if isinstance(document, str) else document.text for document in body.documents)
    if not documents:
        raise BadRequestError('"documents" is empty.', "Give at least one.", field="documents")
    request = RerankRequest(
        model=body.model,
        query=body.query,
        documents=documents,
        truncate=body.truncation,
        warnings=exchange.warnings(),
    )
    result = await exchange.host.rerank(request, exchange.caller)
    best = sorted(enumerate(result.scores), key=lambda scored: -scored[1])[: body.top_n]
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index, score in best
    ]
    usage = {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.prompt_tokens}
    reply = {"object": "list", "model": body.model, "results": results, "usage": usage}
    return json_response(reply, reply_headers(result.placement, result.warnings))
