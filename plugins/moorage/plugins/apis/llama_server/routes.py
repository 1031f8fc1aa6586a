"""Which handler serves which path."""

from functools import partial

from moorage.plugins.apis.llama_server import embeddings, generation, properties, tokens, wire
from moorage.plugins.apis.llama_server.errors import error_response
from moorage.plugins.apis.routers import without_filled_in
from moorage.sdk import Host, Route
from moorage.sdk.web import json_route


def routes(host: Host) -> list[Route]:
    post = partial(json_route, host, on_error=error_response)
    return [
        post("/completion", generation.complete, body=wire.CompletionBody, plugin_fields=True),
        post("/completions", generation.complete, body=wire.CompletionBody, plugin_fields=True),
        post("/infill", generation.infill, body=wire.InfillBody, plugin_fields=True),
        post("/embedding", embeddings.embed, body=wire.EmbeddingBody, plugin_fields=True),
        post("/embeddings", embeddings.embed, body=wire.EmbeddingBody, plugin_fields=True),
        post("/tokenize", without_filled_in(tokens.tokenize), body=wire.TokenizeBody),
        post("/detokenize", tokens.detokenize, body=wire.DetokenizeBody),
        Route(path="/props", handler=partial(properties.properties, host), on_error=error_response),
        Route(
            path="/lora-adapters",
            handler=partial(properties.adapters, host),
            methods=("GET", "POST"),
            on_error=error_response,
        ),
    ]
