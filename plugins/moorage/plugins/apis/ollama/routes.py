"""Which handler serves which path."""

from functools import partial

from moorage.plugins.apis.ollama import embedding, errors, generation, listing, show, wire
from moorage.sdk import Host, Route
from moorage.sdk.web import json_route, plain_error

_READ = ("GET", "HEAD")


def routes(host: Host) -> list[Route]:
    post = partial(json_route, host, plugin_fields=True)
    prompting = partial(post, on_error=partial(errors.error_response, errors.LONG_PROMPT))
    pooling = partial(post, on_error=partial(errors.error_response, errors.LONG_INPUT))
    return [
        Route(path="/", handler=listing.greet, methods=_READ, access="open", on_error=plain_error),
        Route(path="/api/version", handler=listing.version, methods=_READ, on_error=plain_error),
        Route(path="/api/status", handler=listing.status, on_error=plain_error),
        Route(path="/api/tags", handler=partial(listing.tags, host), methods=_READ, on_error=plain_error),
        Route(path="/api/ps", handler=partial(listing.loaded, host), on_error=plain_error),
        json_route(host, "/api/show", show.show, body=wire.ShowBody),
        prompting("/api/generate", generation.generate, body=wire.GenerateBody),
        prompting("/api/chat", generation.chat, body=wire.ChatBody),
        pooling("/api/embed", embedding.embed, body=wire.EmbedBody),
        pooling("/api/embeddings", embedding.embed_one, body=wire.EmbeddingsBody),
    ]
