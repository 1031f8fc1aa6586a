"""Models that another program serves over OpenAI's API: one that Moorage starts, or one at a URL."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from moorage.plugins.upstream.settings import UpstreamSettings
from moorage.sdk import Config, ExternalModel, Host, Manifest, Model, ModelDetails, Route, hookimpl

manifest = Manifest(model_settings=UpstreamSettings)


@hookimpl
def moorage_resolve_model(config: Config, reference: str) -> Model | None:
    """Only a table of the config can name a program or a URL. One with `{model}` needs a stored model."""
    if (table := config.models.get(reference)) is None or table.source:
        return None
    settings = table.plugin_settings(UpstreamSettings)
    if not settings.is_set or settings.needs_file:
        return None
    identity = (reference, settings.command, settings.url, settings.upstream_model)
    try:
        modified = Path(config.path or "").stat().st_mtime
    except OSError:
        modified = 0
    return Model(
        name=reference,
        files=(),
        digest=hashlib.sha256(repr(identity).encode()).hexdigest(),
        size_bytes=0,
        modified=datetime.fromtimestamp(modified, UTC),
        details=ModelDetails(format="upstream", capabilities=settings.capabilities),
    )


@hookimpl
def moorage_open_model(host: Host, model: Model) -> ExternalModel | None:
    settings = model.settings.plugin_settings(UpstreamSettings)
    if not settings.is_set:
        return None
    from moorage.plugins.upstream.models import RemoteModel, StartedModel

    return (StartedModel if settings.command else RemoteModel)(host, model, settings)


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.upstream.passthrough import routes

    return routes(host)
