"""Imports PEFT's folders as GGUF adapters. The work is done in a child: this module imports no numpy."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Literal
from uuid import uuid4
from weakref import WeakValueDictionary

from msgspec import DecodeError, Struct, json, structs

from moorage.plugins.sources.convert.checkpoint import PEFT_CONFIG, PEFT_WEIGHTS, Checkpoint
from moorage.plugins.sources.convert.jobs import as_blob
from moorage.sdk import Adapter, BadRequestError, Host, Model, Probe, Progress, Report
from moorage.sdk.files import write_atomically
from moorage.sdk.store import DiskError, Workspace

_converting: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class _Job(Struct):
    adapter: Checkpoint
    base_files: Sequence[str]
    target: str


class _Origin(Struct):
    """What a folder of the cache was made from."""

    paths: tuple[str, ...]
    version: Literal[1] = 1


async def imported(
    host: Host, work: Workspace, model: Model, files: Mapping[str, Path], report: Report
) -> dict[str, Path]:
    """Adapters' files by name, with a blob in place of each folder's."""
    adapters = {}
    for file, path in files.items():
        if (name := PurePath(file)).suffix == ".safetensors":
            config = files.get(file.removesuffix(name.name) + PEFT_CONFIG)
            parts = {PEFT_WEIGHTS: str(path)} | ({PEFT_CONFIG: str(config)} if config else {})
            report(Progress(status="converting the adapter to GGUF"))
            adapter, target = Checkpoint(name.parent.name or "The adapter", parts), work.scratch()
            await host.in_child(_convert, _Job(adapter, model.files, str(target)))
            adapters[file] = await as_blob(work, target)
        elif name.suffix != ".json":
            adapters[file] = path
    if files and not adapters:
        raise BadRequestError(f"The adapter has no {PEFT_WEIGHTS}.", "Send that file too.")
    return adapters


async def with_folders_converted(host: Host, model: Model) -> Model:
    """With a file in the cache for each of the config's folders. It is made again when a folder changes."""

    async def converted(adapter: Adapter, stamp: str) -> Adapter:
        source = Path(adapter.path)
        folder = Path(host.config.home, "cache", "adapters", _hashed(f"{model.files[0]} {source}"))
        target = folder / f"{_hashed(f'{stamp} {model.stamps}')}.gguf"
        if not await asyncio.to_thread(_is_peft_folder, source):
            return adapter
        async with _converting.setdefault(folder, asyncio.Lock()):
            if not await asyncio.to_thread(target.exists):
                parts = {name: str(source / name) for name in (PEFT_CONFIG, PEFT_WEIGHTS)}
                await host.in_child(_replace, _Job(Checkpoint(source.name, parts), model.files, str(target)))
        return structs.replace(adapter, path=str(target))

    stamped = zip(model.settings.adapters, model.adapter_stamps[len(model.adapters) :], strict=True)
    adapters = tuple([await converted(*each) for each in stamped])
    return structs.replace(model, settings=structs.replace(model.settings, adapters=adapters))


def _is_peft_folder(path: Path) -> bool:
    """Raise if it was meant as one, and is not."""
    remedy = f"Name a GGUF adapter, or the folder in which PEFT saved {PEFT_CONFIG} and {PEFT_WEIGHTS}."
    if path.suffix == ".safetensors":
        raise BadRequestError(f"{path.name} is only a part of an adapter.", remedy)
    if not os.path.isdir(path):  # noqa: PTH112 - a Path raises where it may not look
        return False
    for name in (PEFT_CONFIG, PEFT_WEIGHTS):
        if not os.path.isfile(path / name):  # noqa: PTH113
            raise BadRequestError(f"The adapter {path.name} has no {name}.", remedy)
    return True


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _convert(_: Probe, job: _Job) -> None:
    from moorage.plugins.sources.convert.peft import write_adapter

    try:
        Path(job.target).parent.mkdir(parents=True, exist_ok=True)
        write_adapter(job.adapter, job.base_files, Path(job.target))
    except OSError as error:
        cause = f"Cannot convert {job.adapter.name}: {error}."
        raise DiskError(cause, "Check its files and the disk's free space, and try again.") from error


def _replace(probe: Probe, job: _Job) -> None:
    """Convert atomically, and keep only the latest two: a waiting request may still need the one before."""
    target = Path(job.target)
    unfinished = target.with_name(uuid4().hex)
    _convert(probe, structs.replace(job, target=str(unfinished)))
    unfinished.replace(target)
    origin = _Origin((*job.base_files, *job.adapter.files.values()))
    write_atomically(target.parent.with_suffix(".json"), json.encode(origin))
    for old in sorted(target.parent.iterdir(), key=lambda path: path.stat().st_mtime_ns)[:-2]:
        old.unlink(missing_ok=True)
    _remove_orphans(target.parents[1])


def _remove_orphans(cache: Path) -> None:
    """Remove what was made from an adapter or a model that is gone."""
    for record in cache.glob("*.json"):
        with suppress(OSError, DecodeError):
            if not all(Path(path).exists() for path in json.decode(record.read_bytes(), type=_Origin).paths):
                shutil.rmtree(record.with_suffix(""), ignore_errors=True)
                record.unlink()
