"""/v1/rerank, in the shape that llama-server and Jina share; or, given `texts`, in that of TEI."""

from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.openai.embeddings import TruncatePromptTokens, input_limit
from moorage.sdk import BadRequestError, RerankRequest
from moorage.sdk.web import Exchange, NoLora, NoTemplate, Wire, json_response, reply_headers


class Document(Wire, kw_only=True):
    text: str


class RerankBody(Wire, kw_only=True):
    model: str = ""
    query: str
    documents: tuple[str | Document, ...] = ()
    texts: tuple[str, ...] = ()
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False
    truncation: bool = False
    truncate_prompt_tokens: TruncatePromptTokens = None
    lora: NoLora = None
    template: NoTemplate = None


async def rerank(exchange: Exchange) -> Response:
    body = exchange.read(RerankBody)
    documents = body.texts or tuple(each if isinstance(each, str) else each.text for each in body.documents)
    if body.texts and body.documents:
        raise BadRequestError('The request has both "documents" and "texts".', "Keep one.", field="texts")
    if not documents:
        raise BadRequestError('"documents" is empty.', "Give at least one.", field="documents")
    request = RerankRequest(
        model=body.model or await implied_model(exchange.host, exchange.caller, "rerank"),
        query=body.query,
        documents=documents,
        truncate=body.truncation or body.truncate_prompt_tokens is not None,
        max_input_tokens=input_limit(body.truncate_prompt_tokens),
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )
    result = await exchange.host.rerank(request, exchange.caller)
    best = sorted(enumerate(result.scores), key=lambda scored: -scored[1])[: body.top_n]
    headers = reply_headers(result.placement, result.warnings)
    if body.texts:
        ranked = [
            {"index": index, "score": score} | ({"text": documents[index]} if body.return_text else {})
            for index, score in best
        ]
        return json_response(ranked, headers)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index, score in best
    ]
    usage = {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.prompt_tokens}
    reply = {"object": "list", "model": request.model, "results": results, "usage": usage}
    return json_response(reply, headers)
