"""Imports a repository's safetensors checkpoint: by the built-in converter, or else by the engine's."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from moorage.plugins.sources import convert
from moorage.plugins.sources.convert.checkpoint import MAX_JSON_BYTES
from moorage.plugins.sources.convert.external import converter
from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.hub import Repository
from moorage.plugins.sources.remote_headers import fetch_start, write_stand_in
from moorage.sdk import Host, MoorageError, NotFoundError, Progress, Report
from moorage.sdk.download import Remote, fetch_blobs
from moorage.sdk.store import DEFAULT_TAG, DiskError, Workspace, blob_name, digest_of

_Blobs = tuple[Path, Path | None]


async def import_repository(host: Host, repository: Repository, work: Workspace, report: Report) -> None:
    await _Import(host, repository, work, report).run()


async def checkpoint_files(
    repository: Repository, folder: Path
) -> tuple[convert.Checkpoint, list[Remote], str]:
    """For the built-in converter: the small files, fetched into `folder`, the weights, and their type."""
    checkpoint = await _configured(repository, folder)
    default = convert.architecture_of(checkpoint).quantization
    weights = await _complete(repository, checkpoint, folder, convert.is_needed)
    if not weights or "tokenizer.json" not in checkpoint.files:
        raise convert.UnsupportedError.about(checkpoint, "it has no tokenizer.json, or no model.safetensors")
    return checkpoint, weights, _quantization(repository, default)


async def with_stand_ins(
    repository: Repository, checkpoint: convert.Checkpoint, weights: Sequence[Remote], folder: Path
) -> convert.Checkpoint:
    """The checkpoint with weights that are only headers, unless this machine has them already."""
    files = dict(checkpoint.files)
    for remote in weights:
        if (path := remote.local_copy()) is None:
            start = bytearray()
            await fetch_start(repository.client, remote, start, 8)
            header_bytes = min(int.from_bytes(start, "little"), MAX_JSON_BYTES)
            await fetch_start(repository.client, remote, start, 8 + header_bytes)
            path = await asyncio.to_thread(write_stand_in, folder, remote, bytes(start))
        files[remote.label] = str(path)
    return convert.Checkpoint(checkpoint.name, files)


def no_model(repository: Repository) -> NotFoundError:
    if any(path.lower().endswith(".gguf") for path in repository.files):
        return NotFoundError(
            f"The GGUF files of {repository.title} are draft heads or projectors, which cannot run alone.",
            "Pull the model that they belong to.",
        )
    return NotFoundError(
        f"{repository.title} has no GGUF file, and no model.safetensors with a config.json.",
        "Look for a GGUF repository of the model: its name often ends in -GGUF.",
    )


class _Import:
    def __init__(self, host: Host, repository: Repository, work: Workspace, report: Report) -> None:
        self._host, self._repository, self._work, self._report = host, repository, work, report
        self._downloads: set[str] = set()

    async def run(self) -> None:
        checkpoint = await _configured(self._repository, self._work.folder)
        try:
            convert.architecture_of(checkpoint)
        except convert.UnsupportedError as refusal:
            await self._by_engine(checkpoint, refusal, converter.is_data)
        else:
            try:
                await self._built_in()
            except convert.UnsupportedError as refusal:
                await self._by_engine(checkpoint, refusal, convert.is_needed)
        await asyncio.to_thread(self._work.discard, self._downloads)

    async def _built_in(self) -> None:
        checkpoint, weights, quantization = await checkpoint_files(self._repository, self._work.folder)

        async def make() -> _Blobs:
            if hollow := await self._hollow(checkpoint, weights):
                await convert.outline_checkpoint(self._host, hollow, "F16", self._work.scratch())
            await self._fetch(checkpoint, weights, quantization)
            return await convert.import_checkpoint(
                self._host, self._work, checkpoint, quantization, self._report
            ), None

        await self._once(make, quantization, convert.is_needed)

    async def _by_engine(
        self, checkpoint: convert.Checkpoint, refusal: MoorageError, matters: Callable[[str], bool]
    ) -> None:
        """`matters` tells the files whose change means another import, as the next pull will judge it."""
        host, work = self._host, self._work
        found = await converter.converter_for(host.config, checkpoint, refusal, self._report)
        weights = await _complete(self._repository, checkpoint, work.folder, converter.is_data)
        quantization = _quantization(self._repository, converter.usual_quantization(checkpoint))

        async def make() -> _Blobs:
            await converter.check(host, work, found, await self._hollow(checkpoint, weights), self._report)
            await self._fetch(checkpoint, weights, quantization)
            return await converter.convert(host, work, found, checkpoint, quantization, self._report)

        await self._once(make, quantization, matters)

    async def _once(
        self, make: Callable[[], Awaitable[_Blobs]], quantization: str, matters: Callable[[str], bool]
    ) -> None:
        repository, work, report = self._repository, self._work, self._report
        sources = sorted((path, entry.oid) for path, entry in repository.files.items() if matters(path))
        origin = digest_of(
            msgspec.json.encode([convert.VERSION, quantization, repository.title.lower(), sources])
        )
        async with work.making(origin, lambda: report(Progress(status="waiting for another import"))):
            if (model := await asyncio.to_thread(work.made_from, origin)) is None:
                weights, projector = await make()
                name, home = str(repository.name), work.store.home
                model = await asyncio.to_thread(describe, name, [weights], projector=projector, home=home)
            report(Progress(status="writing manifest"))
            await asyncio.to_thread(work.save, repository.name, model, origin)

    async def _hollow(
        self, checkpoint: convert.Checkpoint, weights: Sequence[Remote]
    ) -> convert.Checkpoint | None:
        """What to try an import on first. None where the disk allows no holes."""
        try:
            return await with_stand_ins(self._repository, checkpoint, weights, self._work.folder)
        except DiskError:
            return None

    async def _fetch(
        self, checkpoint: convert.Checkpoint, weights: Sequence[Remote], quantization: str
    ) -> None:
        spare = convert.room_for(sum(remote.size for remote in weights), quantization)
        await fetch_blobs(self._repository.client, self._work, weights, self._report, spare=spare)
        self._downloads.update(remote.digest for remote in weights)
        checkpoint.files.update({r.label: str(self._work.store.blob(r.digest)) for r in weights})


async def _configured(repository: Repository, folder: Path) -> convert.Checkpoint:
    """With only its config.json, so that a model can be refused before more is fetched."""
    has_weights = any(path.endswith(".safetensors") for path in filter(converter.is_data, repository.files))
    if not has_weights or "config.json" not in repository.files:
        raise no_model(repository)
    checkpoint = convert.Checkpoint(repository.title, {})
    await _fetch_small(repository, checkpoint, folder, ["config.json"])
    return checkpoint


async def _complete(
    repository: Repository, checkpoint: convert.Checkpoint, folder: Path, is_wanted: Callable[[str], bool]
) -> list[Remote]:
    """Fetch the small files that are wanted, and give the weights."""
    wanted = sorted(filter(is_wanted, repository.files))
    weights = [path for path in wanted if path.endswith(".safetensors")]
    await _fetch_small(repository, checkpoint, folder, set(wanted) - {*weights, *checkpoint.files})
    if "model.safetensors" in weights and "model.safetensors.index.json" not in wanted:
        weights = [path for path in weights if "-of-" not in path]  # they are the same model again
    return [await repository.remote(path) for path in weights]


async def _fetch_small(
    repository: Repository, checkpoint: convert.Checkpoint, folder: Path, paths: Iterable[str]
) -> None:
    for path in sorted(paths):
        checkpoint.files[path] = str(folder / blob_name(digest_of(path.encode())))
        await asyncio.to_thread(Path(checkpoint.files[path]).write_bytes, await repository.read(path))


def _quantization(repository: Repository, default: str) -> str:
    tag = repository.name.tag
    return default if tag.lower() == DEFAULT_TAG else convert.check_quantization(tag)
