"""Stand-ins for models that are not downloaded: real headers, and holes where the weights would be."""

import asyncio
from pathlib import Path

from moorage.plugins.sources import convert
from moorage.plugins.sources.convert.checkpoint import MAX_JSON_BYTES
from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.hub import Repository
from moorage.plugins.sources.huggingface.importing import checkpoint_files
from moorage.plugins.sources.huggingface.pulling import gguf_files
from moorage.plugins.sources.huggingface.variants import variants
from moorage.plugins.sources.remote_headers import fetch_start, stand_in_model, write_stand_in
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
    for remote in weights:
        start = bytearray()
        await fetch_start(repository.client, remote, start, 8)
        header_bytes = min(int.from_bytes(start, "little"), MAX_JSON_BYTES)
        await fetch_start(repository.client, remote, start, 8 + header_bytes)
        checkpoint.files[remote.label] = str(write_stand_in(folder, remote, bytes(start)))
    await convert.outline_checkpoint(host, checkpoint, quantization, folder / "outline.gguf")
    return await asyncio.to_thread(describe, str(repository.name), [folder / "outline.gguf"])
