"""OpenAI's API: chat completions, completions, responses, embeddings and models; and /v1/rerank."""

from collections.abc import Sequence

from moorage.sdk import Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.openai.routes import routes

    return routes(host)
