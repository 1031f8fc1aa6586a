"""Which handler serves which path."""

from functools import partial

from moorage.plugins.openai import chat, completions, embeddings, models, rerank
from moorage.plugins.openai.errors import error_response
from moorage.plugins.openai.responses import handlers as responses
from moorage.sdk import Host, Route
from moorage.sdk.web import json_route


def routes(host: Host) -> list[Route]:
    post = partial(json_route, host, on_error=error_response)
    return [
        post("/v1/chat/completions", chat.complete),
        post("/v1/completions", completions.complete),
        post("/v1/responses", responses.respond),
        post("/v1/responses/input_tokens", responses.count_tokens),
        post("/v1/embeddings", embeddings.embed),
        post("/v1/rerank", rerank.rerank),
        Route(path="/v1/models", handler=partial(models.list_all, host), on_error=error_response),
        Route(path="/v1/models/{name:path}", handler=partial(models.retrieve, host), on_error=error_response),
    ]
