"""Which handler serves which path."""

from functools import partial

from moorage.plugins.apis.openai import chat, cohere_rerank, completions, embeddings, models, rerank
from moorage.plugins.apis.openai.chat_wire import ChatBody, TemplateBody
from moorage.plugins.apis.openai.errors import error_response
from moorage.plugins.apis.openai.responses import handlers as responses
from moorage.plugins.apis.openai.responses.store import Store
from moorage.plugins.apis.openai.responses.wire import ResponsesBody
from moorage.plugins.apis.routers import without_filled_in
from moorage.sdk import Host, Route
from moorage.sdk.web import json_route


def routes(host: Host) -> list[Route]:
    post = partial(json_route, host, on_error=error_response, plugin_fields=True)
    stored, store = partial(Route, path="/v1/responses/{id}", on_error=error_response), Store(host)
    listing = partial(Route, handler=partial(models.list_all, host), on_error=error_response)
    chats = ("/v1/chat/completions", "/chat/completions")
    responding = ("/v1/responses", "/responses")
    return [
        *(post(path, without_filled_in(chat.complete), body=ChatBody) for path in chats),
        *(post(f"{path}/input_tokens", chat.count_tokens, body=ChatBody) for path in chats),
        post("/apply-template", chat.apply_template, body=TemplateBody),
        post("/v1/completions", without_filled_in(completions.complete), body=completions.CompletionsBody),
        *(post(path, partial(responses.respond, store), body=ResponsesBody) for path in responding),
        *(
            post(f"{path}/input_tokens", partial(responses.count_tokens, store), body=ResponsesBody)
            for path in responding
        ),
        stored(handler=partial(responses.retrieve, store)),
        stored(handler=partial(responses.delete, store), methods=("DELETE",)),
        post("/v1/embeddings", embeddings.embed, body=embeddings.EmbeddingsBody),
        *(
            post(path, rerank.rerank, body=rerank.RerankBody)
            for path in ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking")
        ),
        post(
            "/v2/rerank",
            cohere_rerank.rerank,
            body=cohere_rerank.CohereRerankBody,
            on_error=cohere_rerank.error_response,
        ),
        *(listing(path=path) for path in ("/v1/models", "/models")),
        Route(path="/v1/models/{name:path}", handler=partial(models.retrieve, host), on_error=error_response),
    ]
