"""/v2/rerank, in Cohere's shape. Its scores lie between 0 and 1, and it cuts long documents."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.sdk import BadRequestError, MoorageError, RerankRequest, Scores
from moorage.sdk.web import Exchange, Wire, ignored, json_response, reply_headers


class CohereRerankBody(Wire, kw_only=True):
    model: str = ""
    query: str
    documents: tuple[str, ...] = ()
    top_n: Annotated[int, Meta(ge=1)] | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    relevant_spans: Annotated[Any, ignored("A cross-encoder gives only a score.")] = None


async def rerank(exchange: Exchange) -> Response:
    body = exchange.read(CohereRerankBody)
    if not body.documents:
        raise BadRequestError('"documents" is empty.', "Give at least one.", field="documents")
    request = RerankRequest(
        model=body.model or await implied_model(exchange.host, exchange.caller, "rerank"),
        query=body.query,
        documents=body.documents,
        truncate=True,
        max_document_tokens=body.max_tokens_per_doc,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )
    result = await exchange.host.rerank(request, exchange.caller)
    best = sorted(range(len(result.scores)), key=lambda index: -result.scores[index])[: body.top_n]
    scores = _probabilities(result)
    reply = {
        "id": exchange.caller.request_id,
        "results": [{"index": index, "relevance_score": scores[index]} for index in best],
        "meta": {
            "api_version": {"version": "2"},
            "tokens": {"input_tokens": result.usage.prompt_tokens},
            "warnings": [warning.message for warning in result.warnings],
        },
    }
    return json_response(reply, reply_headers(result.placement, result.warnings))


def error_response(error: MoorageError) -> Response:
    return json_response({"message": str(error)}, status=error.status)


def _probabilities(result: Scores) -> Sequence[float]:
    """Another server does not say what its scores are, so there only their range can tell."""
    if not result.are_logits and all(0 <= score <= 1 for score in result.scores):
        return result.scores
    return [(1 + math.tanh(score / 2)) / 2 for score in result.scores]  # the sigmoid, with no overflow
