"""Stand-ins for models that are not downloaded: real headers, and holes where the weights would be."""

import asyncio
from pathlib import Path

from moorage.plugins.sources import convert
from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.hub import Repository
from moorage.plugins.sources.huggingface.importing import checkpoint_files, with_stand_ins
from moorage.plugins.sources.huggingface.pulling import gguf_files
from moorage.plugins.sources.huggingface.variants import variants
from moorage.plugins.sources.remote_headers import stand_in_model
from moorage.sdk import Host, Model
from moorage.sdk.store import Name


async def preview(host: Host, name: Name, folder: str) -> Model:
    async with Repository.open(host.config, name) as repository:
        if not variants(repository.files):
            try:
                return await _outline(host, repository, Path(folder))
            except convert.UnsupportedError as error:
                raise convert.UnsupportedError(
                    f"{repository.title} has no GGUF, and its size is known only once it has been converted.",
                    "Pull it first, or plan a GGUF repository of it: its name often ends in -GGUF.",
                ) from error
        shards, projector = await gguf_files(repository)
        return await stand_in_model(repository.client, str(name), shards, projector, Path(folder))


async def _outline(host: Host, repository: Repository, folder: Path) -> Model:
    checkpoint, weights, quantization = await checkpoint_files(repository, folder)
    checkpoint = await with_stand_ins(repository, checkpoint, weights, folder)
    await convert.outline_checkpoint(host, checkpoint, quantization, folder / "outline.gguf")
    return await asyncio.to_thread(describe, str(repository.name), [folder / "outline.gguf"])
