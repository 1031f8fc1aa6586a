"""Models from Hugging Face: GGUF repositories, safetensors checkpoints, and what its cache already holds."""

import re
from collections.abc import AsyncIterator, Awaitable, Sequence

from moorage.plugins.sources.huggingface.settings import HubSettings
from moorage.sdk import Config, Host, Manifest, Model, NotFoundError, Progress, hookimpl
from moorage.sdk.store import HUB_HOST, Name

manifest = Manifest(settings=HubSettings)


@hookimpl(trylast=True)  # a model that was pulled wins over a cached file
def moorage_resolve_model(config: Config, reference: str) -> Model | None:
    from moorage.plugins.sources.huggingface.cache import HubCache

    name = _hub_name(reference)
    return HubCache(config).find(name) if name else None


@hookimpl(trylast=True)
def moorage_list_models(config: Config) -> Sequence[Model]:
    from moorage.plugins.sources.huggingface.cache import HubCache

    return HubCache(config).models()


@hookimpl
def moorage_fetch_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None
) -> AsyncIterator[Progress] | None:
    if (name := _repository(reference)) is None:
        return None
    from moorage.plugins.sources.huggingface.pulling import pull
    from moorage.sdk import reporting
    from moorage.sdk.download import check_host

    check_host(HUB_HOST, allowed_hosts)
    return reporting(lambda report: pull(host, name, report))


@hookimpl
def moorage_preview_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None, folder: str
) -> Awaitable[Model] | None:
    if (name := _repository(reference)) is None:
        return None
    from moorage.plugins.sources.huggingface.previews import preview
    from moorage.sdk.download import check_host

    check_host(HUB_HOST, allowed_hosts)
    return preview(host, name, folder)


def _repository(reference: str) -> Name | None:
    """What is plainly meant for the hub is never left for another source to try."""
    name = _hub_name(reference)
    if name is None and re.match(r"(?i)\s*(https?://)?(hf|(www\.)?huggingface)\.co/", reference):
        raise NotFoundError(
            f"{reference!r:.200} names no repository of models, and no GGUF on the main branch of one.",
            "Write hf.co/OWNER/REPO or hf.co/OWNER/REPO:QUANT.",
        )
    return name


def _hub_name(reference: str) -> Name | None:
    name = Name.parse(reference)
    return name if name and name.host == HUB_HOST else None
