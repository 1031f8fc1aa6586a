"""OpenAI's API, with reranking, and the routes of llama-server that take the same bodies."""

from collections.abc import Sequence

from moorage.plugins.apis.openai.settings import OpenAISettings
from moorage.sdk import Host, Manifest, Route, hookimpl

manifest = Manifest(settings=OpenAISettings)


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.apis.openai.routes import routes

    return routes(host)
