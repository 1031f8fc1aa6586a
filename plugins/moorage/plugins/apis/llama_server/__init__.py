"""llama-server's own routes. Those of its routes that take OpenAI's bodies are the `openai` plugin's."""

from collections.abc import Sequence

from moorage.sdk import Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.apis.llama_server.routes import routes

    return routes(host)
