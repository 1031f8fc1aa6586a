"""Pulls a repository into the store: its GGUF if it has one, or else an import of its checkpoint."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from moorage.plugins.huggingface.hub import Repository
from moorage.plugins.huggingface.variants import choose, projector, variants
from moorage.sdk import Host, Model, MoorageError, NotFoundError, Progress, convert
from moorage.sdk.download import Remote, SourceError, check_loadable, fetch_blobs, take_turn
from moorage.sdk.gguf import describe
from moorage.sdk.modelfile import read_options
from moorage.sdk.progress import Report
from moorage.sdk.store.manifest import Manifest, digest_of
from moorage.sdk.store.names import DEFAULT_TAG, Name
from moorage.sdk.store.saving import ORIGIN, save
from moorage.sdk.store.shelf import read_manifest
from moorage.sdk.store.store import Store, Workspace


async def pull(host: Host, name: Name, report: Report) -> None:
    report(Progress(status="pulling manifest"))
    async with Repository.open(host.config, name) as repository, Store(host.config).workspace() as work:
        if variants(repository.files):
            await _pull_gguf(repository, work, report)
        else:
            await _import(host, repository, work, report)


async def gguf_files(repository: Repository) -> tuple[list[Remote], Remote | None]:
    """The shards and the projector that the tag means."""
    shards = choose(repository.name, variants(repository.files)).files
    sight = projector(repository.files)
    remotes = [await repository.remote(path) for path in shards]
    return remotes, await repository.remote(sight) if sight else None


async def checkpoint_files(
    repository: Repository, folder: Path
) -> tuple[convert.Checkpoint, list[Remote], str]:
    """The checkpoint's small files, fetched into `folder`; its weights; and the quantisation to make."""
    needed = sorted(filter(convert.is_needed, repository.files))
    weights = [path for path in needed if path.endswith(".safetensors")]
    if not weights or "config.json" not in needed:
        raise NotFoundError(
            f"{repository.title} has no GGUF file, and no model.safetensors with a config.json.",
            "Look for a GGUF repository of the model: its name often ends in -GGUF.",
        )
    checkpoint = convert.Checkpoint(repository.title, {})
    for number, path in enumerate(sorted(set(needed) - set(weights), key=lambda path: path != "config.json")):
        checkpoint.files[path] = str(folder / f"note-{number}")
        await asyncio.to_thread(Path(checkpoint.files[path]).write_bytes, await repository.read(path))
        if path == "config.json":
            default = convert.architecture_of(checkpoint).quantization
    if "tokenizer.json" not in needed:
        raise convert.UnsupportedError.about(checkpoint, "it has no tokenizer.json")
    tag = repository.name.tag
    quantization = default if tag.lower() == DEFAULT_TAG else convert.check_quantization(tag)
    weights = ["model.safetensors"] if "model.safetensors" in weights else weights
    return checkpoint, [await repository.remote(path) for path in weights], quantization


async def _pull_gguf(repository: Repository, work: Workspace, report: Report) -> None:
    store, name = work.store, repository.name
    shards, sight = await gguf_files(repository)
    await check_loadable(repository.client, store, shards[0])
    await fetch_blobs(repository.client, work, [*shards, sight] if sight else shards, report)
    files = [store.blob(shard.digest) for shard in shards]
    seeing = store.blob(sight.digest) if sight else None
    model = await asyncio.to_thread(describe, str(name), files, projector=seeing, home=store.home)
    model = await _with_extras(repository, model, report)
    report(Progress(status="writing manifest"))
    await asyncio.to_thread(save, work, name, model)


async def _with_extras(repository: Repository, model: Model, report: Report) -> Model:
    """A GGUF repository may set these three for Ollama, each in a file of that name."""
    present = [path for path in ("template", "system", "params") if path in repository.files]
    texts = {path: (await repository.read(path)).decode("utf-8-sig", "replace") for path in present}
    try:
        options, unused = read_options(msgspec.json.decode(texts.get("params", "{}"), type=dict[str, Any]))
    except msgspec.DecodeError as error:
        cause = f"The params file of {repository.title} is not a JSON object: {error}."
        raise SourceError(cause, "Tell its publisher, or download the GGUF by hand.") from error
    for parameter, why in unused.items():
        report(Progress(status=f'warning: the parameter "{parameter}" is not used: {why}'))
    return structs.replace(
        model, template=texts.get("template"), system=texts.get("system", ""), options=options
    )


async def _import(host: Host, repository: Repository, work: Workspace, report: Report) -> None:
    store, name = work.store, repository.name
    checkpoint, weights, quantization = await checkpoint_files(repository, work.folder)
    sources = sorted((path, entry.oid) for path, entry in repository.files.items() if convert.is_needed(path))
    origin = digest_of(
        msgspec.json.encode([convert.VERSION, quantization, repository.title.lower(), sources])
    )
    async with take_turn(work, origin, lambda: report(Progress(status="waiting for another import"))):
        model = await asyncio.to_thread(_already_made, work, origin)
        if model is None:
            spare = convert.room_for(sum(remote.size for remote in weights), quantization)
            await fetch_blobs(repository.client, work, weights, report, spare=spare)
            checkpoint.files.update({remote.label: str(store.blob(remote.digest)) for remote in weights})
            blob = await convert.import_checkpoint(host, work, checkpoint, quantization, report)
            model = await asyncio.to_thread(describe, str(name), [blob], home=store.home)
        report(Progress(status="writing manifest"))
        await asyncio.to_thread(save, work, name, model, origin)
    await asyncio.to_thread(work.discard, [remote.digest for remote in weights])


def _already_made(work: Workspace, origin: str) -> Model | None:
    """The same import, under whatever name."""
    for name, path in work.store.entries():
        with contextlib.suppress(OSError, MoorageError):
            if Manifest.parse(read_manifest(path), name).annotations.get(ORIGIN) == origin:
                model = work.store.find(name)
                if model and not model.problems:
                    return model
    return None
