"""Pulls a model from a registry, or looks at it first."""

import asyncio
from pathlib import Path

import msgspec
from msgspec import structs

from moorage.plugins.sources.descriptions import Reader
from moorage.plugins.sources.registry.protocol import Registry
from moorage.plugins.sources.remote_headers import check_loadable, stand_in_model
from moorage.plugins.sources.translation.copies import origin_of, stored_translated
from moorage.plugins.sources.translation.layouts import TRANSLATED
from moorage.sdk import BadRequestError, Config, Host, Model, Progress, Report
from moorage.sdk.download import fetch_blobs
from moorage.sdk.store import Manifest, Name, Store, Workspace


async def pull(host: Host, origin: str, name: Name, report: Report) -> None:
    """Of a model in Ollama's own layout, only the translation is kept."""
    report(Progress(status="pulling manifest"))
    async with Registry.open(host.config, origin, name) as registry:
        registry.client.on_wait = lambda status: report(Progress(status=status))
        published, data = await registry.manifest()
        async with Store(host.config).workspace() as work:
            manifest = await _fetched(host, registry, work, name, published, report)
            report(Progress(status="writing manifest"))
            if manifest == published:
                await asyncio.to_thread(work.store.commit, name, data)
            else:
                await asyncio.to_thread(work.store.commit, name, msgspec.json.encode(manifest))
                await asyncio.to_thread(work.discard, _weights(published))


async def _fetched(
    host: Host, registry: Registry, work: Workspace, name: Name, manifest: Manifest, report: Report
) -> Manifest:
    """The manifest to store, whose blobs are now all there."""
    store, source, wanted, spare = work.store, origin_of(_weights(manifest)), manifest.everything(), 0
    if earlier := await asyncio.to_thread(work.made_from, source):
        wanted = [layer for layer in wanted if not layer.is_weights]
        manifest = await asyncio.to_thread(_with_weights, work, manifest, earlier, source)
    else:
        weights = registry.remote(manifest.of_kind("model")[0])
        spare = await check_loadable(host, registry.client, store, name, weights)
    await fetch_blobs(registry.client, work, list(map(registry.remote, wanted)), report, spare=spare)
    # A model that cannot be read must not replace one that can.
    model = await asyncio.to_thread(Reader(store.root, store.home).read, str(name), manifest)
    if any(problem.code == TRANSLATED for problem in model.problems):
        model = await stored_translated(host, work, model, report)
        manifest = await asyncio.to_thread(_with_weights, work, manifest, model, source)
    for problem in model.problems:
        if problem.severity == "fault":
            raise BadRequestError(problem.message, problem.remedy)
        report(Progress(status=f"warning: {problem.message} {problem.remedy}"))
    return manifest


def _weights(manifest: Manifest) -> list[str]:
    return [layer.digest for layer in manifest.everything() if layer.is_weights]


def _with_weights(work: Workspace, manifest: Manifest, model: Model, source: str) -> Manifest:
    rest = (layer for layer in manifest.layers or () if not layer.is_weights)
    return structs.replace(
        manifest, layers=(*work.weight_layers(model), *rest), annotations={Manifest.ORIGIN: source}
    )


async def preview(config: Config, origin: str, name: Name, folder: str) -> Model:
    async with Registry.open(config, origin, name) as registry:
        manifest, _ = await registry.manifest()
        shards = list(map(registry.remote, manifest.of_kind("model")))
        projector = next(map(registry.remote, manifest.of_kind("projector")), None)
        return await stand_in_model(registry.client, str(name), shards, projector, Path(folder))
