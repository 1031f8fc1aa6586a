"""Pulls a model from a registry, or looks at it first."""

import asyncio
from pathlib import Path

from moorage.plugins.registry.protocol import Registry
from moorage.sdk import Config, Model, Progress
from moorage.sdk.download import check_loadable, fetch_blobs, stand_in_model
from moorage.sdk.progress import Report
from moorage.sdk.store.contents import read_model
from moorage.sdk.store.names import Name
from moorage.sdk.store.store import Store


async def pull(config: Config, origin: str, name: Name, report: Report) -> None:
    report(Progress(status="pulling manifest"))
    store = Store(config)
    async with Registry.open(config, origin, name) as registry:
        manifest, data = await registry.manifest()
        await check_loadable(registry.client, store, registry.remote(manifest.of_kind("model")[0]))
        async with store.workspace() as work:
            await fetch_blobs(
                registry.client, work, list(map(registry.remote, manifest.everything())), report
            )
            # A model that cannot be read must not replace one that can.
            model = await asyncio.to_thread(read_model, str(name), manifest, store.blobs, store.home)
            for problem in model.problems:
                report(Progress(status=f"warning: {problem.message} {problem.remedy}"))
            report(Progress(status="writing manifest"))
            await asyncio.to_thread(store.commit, name, data)


async def preview(config: Config, origin: str, name: Name, folder: str) -> Model:
    async with Registry.open(config, origin, name) as registry:
        manifest, _ = await registry.manifest()
        shards = list(map(registry.remote, manifest.of_kind("model")))
        projector = next(map(registry.remote, manifest.of_kind("projector")), None)
        return await stand_in_model(registry.client, str(name), shards, projector, Path(folder))
