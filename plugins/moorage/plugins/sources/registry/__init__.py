"""Models from registries that speak Ollama's protocol."""

from collections.abc import AsyncIterator, Awaitable, Sequence

from moorage.plugins.sources.registry.settings import RegistrySettings
from moorage.sdk import Host, Manifest, Model, Progress, hookimpl
from moorage.sdk.store import HUB_HOST, Name

manifest = Manifest(settings=RegistrySettings)


@hookimpl(trylast=True)  # nearly any word is a registry name, so other sources get their say first
def moorage_fetch_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None
) -> AsyncIterator[Progress] | None:
    if (name := _registry_name(reference)) is None:
        return None
    from moorage.plugins.sources.registry.pulling import pull
    from moorage.sdk import reporting
    from moorage.sdk.download import check_host

    check_host(name.host, allowed_hosts)
    origin = RegistrySettings.of(host.config).origin(reference, name)
    return reporting(lambda report: pull(host, origin, name, report))


@hookimpl(trylast=True)
def moorage_preview_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None, folder: str
) -> Awaitable[Model] | None:
    if (name := _registry_name(reference)) is None:
        return None
    from moorage.plugins.sources.registry.pulling import preview
    from moorage.sdk.download import check_host

    check_host(name.host, allowed_hosts)
    return preview(host.config, RegistrySettings.of(host.config).origin(reference, name), name, folder)


def _registry_name(reference: str) -> Name | None:
    """A mistyped path is never sent to a registry."""
    name = Name.parse(reference)
    if name is None or name.host == HUB_HOST or reference.strip().lower().endswith(".gguf"):
        return None
    return None if name.owner.lower() in (HUB_HOST, "huggingface.co") else name  # hf.co/REPO, with no owner
