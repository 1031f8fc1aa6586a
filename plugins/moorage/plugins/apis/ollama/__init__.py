"""Ollama's API and environment variables. Its routes for managing models are the `library` plugin's."""

from collections.abc import Mapping, Sequence

from moorage.sdk import DefaultSettings, Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.apis.ollama.routes import routes

    return routes(host)


@hookimpl
def moorage_default_settings(environment: Mapping[str, str]) -> DefaultSettings:
    from moorage.plugins.apis.ollama.environment import settings_from

    return settings_from(environment)
