"""Translated copies of files that are in Ollama's layouts. Each is made once, in a child, as blobs."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from moorage.plugins.sources.translation import families, writer
from moorage.plugins.sources.translation.editor import Editor
from moorage.plugins.sources.translation.layouts import TRANSLATED, FileLayout, layout_of
from moorage.sdk import MIB, Host, Model, MoorageError, Probe, Progress, Report
from moorage.sdk.files import write_atomically
from moorage.sdk.gguf import DamagedError, read_header, summarize
from moorage.sdk.store import (
    DiskError,
    Layer,
    Store,
    StoreReader,
    TranslationRecord,
    Workspace,
    blob_name,
    digest_of,
)

_REPORT_EVERY = 32 * MIB


class _Job(Struct):
    source: str
    targets: tuple[str, str]
    status: str


async def loadable(host: Host, model: Model, report: Report) -> Model:
    """`model` with copies in place of its files in Ollama's layout. They last while the originals do."""
    store = Store(host.config)

    async def copies(source: Path) -> list[Path]:
        if not (layers := await asyncio.to_thread(_recorded, store, source)):
            async with store.workspace() as work:
                layers = await _translate(host, work, source, report, remember=True)
        return [store.blob(layer.digest) for layer in layers]

    return await _with_each(model, store.home, copies)


async def stored_translated(host: Host, work: Workspace, model: Model, report: Report) -> Model:
    """As `loadable`, for a model that is about to be saved: the copies last only if it is."""

    async def copies(source: Path) -> list[Path]:
        layers = await _translate(host, work, source, report, remember=False)
        return [work.store.blob(layer.digest) for layer in layers]

    return await _with_each(model, work.store.home, copies)


async def outlined(model: Model, folder: Path) -> Model:
    """As `loadable`, with stand-ins in `folder` that have no weights."""

    def write(source: Path) -> list[Path]:
        editors = _editors(source)
        stem = blob_name(digest_of(bytes(source)))
        paths = [folder / f"{stem}-{number}.gguf" for number in range(len(editors))]
        try:
            for editor, path in zip(editors, paths, strict=True):
                writer.write_outline(editor, path)
        except OSError as error:
            cause = f"Cannot make a sparse file in {folder}: {error.strerror}."
            raise DiskError(cause, "Set TMPDIR to a folder on a disk that allows one.") from error
        return paths

    return await _with_each(model, None, lambda source: asyncio.to_thread(write, source))


def origin_of(digests: Sequence[str]) -> str:
    """The origin of a model that is translated from these blobs."""
    return digest_of(msgspec.json.encode(["translation", families.VERSION, digests]))


def copy_bytes(store: StoreReader, model: Model) -> int:
    """What the model's translated copies take on disk now."""
    return sum(layer.size for source in _sources(model, store.home) for layer in _recorded(store, source))


def free_copies(store: Store, model: Model) -> None:
    for source in _sources(model, store.home):
        if layers := _recorded(store, source):
            _record_path(store, source).unlink(missing_ok=True)
            store.release(layer.digest for layer in layers)


def _sources(model: Model, home: str | None) -> list[Path]:
    return [Path(file) for file, layout in _layouts(model, home).items() if layout.copy]


def _layouts(model: Model, home: str | None) -> dict[str, FileLayout]:
    """A file that cannot be read is left for the engine to explain."""
    found = {}
    for file in filter(None, (*model.files[:1], model.projector, model.draft)):
        with contextlib.suppress(MoorageError):
            found[file] = layout_of(Path(file), home)
    return found


async def _with_each(
    model: Model, home: str | None, copies: Callable[[Path], Awaitable[list[Path]]]
) -> Model:
    layouts = await asyncio.to_thread(_layouts, model, home)
    made = {file: list(map(str, await copies(Path(file)))) for file in layouts if layouts[file].copy}
    weights, *split_off = made.get(model.files[0], model.files[:1])
    projector, draft = (file and made.get(file, [file])[0] for file in (model.projector, model.draft))
    return structs.replace(
        model,
        files=(weights, *model.files[1:]),
        projector=projector or next(iter(split_off), None),
        draft=draft,
        metadata_overrides={file: layout.overrides for file, layout in layouts.items() if layout.overrides},
        problems=tuple(problem for problem in model.problems if problem.code != TRANSLATED),
    )


def _key(store: StoreReader, source: Path) -> str:
    facts = [families.VERSION, summarize(source, store.home).fingerprint, TranslationRecord.stamp_of(source)]
    return digest_of(msgspec.json.encode(facts))


def _record_path(store: StoreReader, source: Path) -> Path:
    return store.translations / f"{blob_name(_key(store, source))}.json"


def _recorded(store: StoreReader, source: Path) -> Sequence[Layer]:
    try:
        record = TranslationRecord.read(_record_path(store, source))
    except OSError:
        return ()
    return record.layers if record and all(store.holds(x.digest, x.size) for x in record.layers) else ()


def _drop_outdated(store: Store) -> None:
    """Copies of an earlier original, and those by an earlier translator, make way."""
    for path in store.translations.glob("sha256-*.json"):
        if (record := TranslationRecord.read(path)) and record.translator != families.VERSION:
            path.unlink(missing_ok=True)
            store.release(layer.digest for layer in record.layers)
    store.release(())


def _kept(work: Workspace, source: Path) -> Sequence[Layer]:
    for layer in _recorded(work.store, source):
        work.keep(layer.digest)
    return _recorded(work.store, source)


async def _translate(
    host: Host, work: Workspace, source: Path, report: Report, *, remember: bool
) -> Sequence[Layer]:
    store, stamp = work.store, TranslationRecord.stamp_of(source)
    key = await asyncio.to_thread(_key, store, source)
    async with work.making(key, lambda: report(Progress(status="waiting for another translation"))):
        if layers := await asyncio.to_thread(_kept, work, source):
            return layers
        copy = (await asyncio.to_thread(layout_of, source, store.home)).copy
        assert copy is not None
        await asyncio.to_thread(_drop_outdated, store)
        store.require_room(copy.size_bytes)
        targets = work.scratch(), work.scratch()
        status = f"translating {copy.family} from Ollama's layout"
        report(Progress(status=status, total=copy.size_bytes))
        job = _Job(str(source), (str(targets[0]), str(targets[1])), status)
        layers = await host.in_child(_write, job, on_progress=report)
        if TranslationRecord.stamp_of(source) != stamp:
            raise DamagedError(f"{source} changed while it was being translated.", "Try again.")
        for layer, target in zip(layers, targets, strict=False):
            await asyncio.to_thread(work.move_in, target, layer.digest)
        if remember:
            record = msgspec.json.encode(
                TranslationRecord(
                    translator=families.VERSION, source=str(source), stamp=stamp, layers=tuple(layers)
                )
            )
            await asyncio.to_thread(write_atomically, store.translations / f"{blob_name(key)}.json", record)
        return layers


def _editors(source: Path) -> list[Editor]:
    translation = families.translate(source, read_header(source))
    assert translation is not None
    return list(filter(None, (translation.main, translation.projector)))


def _write(probe: Probe, job: _Job) -> list[Layer]:
    editors = _editors(Path(job.source))
    total, done = sum(map(writer.data_size, editors)), 0

    def on_written(count: int) -> None:
        nonlocal done
        if (done + count) // _REPORT_EVERY > done // _REPORT_EVERY:
            probe.report(Progress(status=job.status, completed=done + count, total=total))
        done += count

    layers = []
    try:
        for editor, target in zip(editors, map(Path, job.targets), strict=False):
            digest = writer.write_whole(editor, target, on_written)
            kind = "projector" if editor.architecture == "clip" else "model"
            layers.append(Layer.of(kind, digest, target.stat().st_size))
    except OSError as error:
        cause = f"Cannot write the translation of {job.source}: {error.strerror or error}."
        raise DiskError(cause, "Free some space and try again; the original is untouched.") from error
    probe.report(Progress(status=job.status, completed=total, total=total))
    return layers
