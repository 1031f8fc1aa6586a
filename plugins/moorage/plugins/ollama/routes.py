"""Which handler serves which path."""

from functools import partial

from moorage.plugins.ollama import embedding, generation, listing, show
from moorage.sdk import Host, Route
from moorage.sdk.web import json_route, plain_error

_READ = ("GET", "HEAD")


def routes(host: Host) -> list[Route]:
    return [
        Route(path="/", handler=listing.greet, methods=_READ, access="open", on_error=plain_error),
        Route(path="/api/version", handler=listing.version, methods=_READ, on_error=plain_error),
        Route(path="/api/tags", handler=partial(listing.tags, host), methods=_READ, on_error=plain_error),
        Route(path="/api/ps", handler=partial(listing.loaded, host), on_error=plain_error),
        json_route(host, "/api/show", show.show),
        json_route(host, "/api/generate", generation.generate),
        json_route(host, "/api/chat", generation.chat),
        json_route(host, "/api/embed", embedding.embed),
        json_route(host, "/api/embeddings", embedding.embed_one),
    ]
