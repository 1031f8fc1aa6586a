"""Moorage's own store. Any number of processes may use it at once, and any may be killed at any moment.

A blob gets its name only when it is whole, and a manifest is written only when all its blobs are there, so
readers take no lock. One short lock orders the writers of manifests against whoever deletes blobs.
"""

import asyncio
import contextlib
import errno
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from moorage.sdk import BadRequestError, Config, Model, MoorageError, format_bytes, log
from moorage.sdk._locks import file_lock, holding
from moorage.sdk.files import move_durably, write_atomically
from moorage.sdk.gguf import summarize
from moorage.sdk.store._layers import blob_digest, config_layer, text_layers
from moorage.sdk.store._manifest import (
    CONFIG_TYPE,
    DIGEST,
    LAYER_PREFIX,
    MAX_TEXT_BYTES,
    Layer,
    Manifest,
    blob_name,
    digest_of,
)
from moorage.sdk.store._names import Name
from moorage.sdk.store._reader import StoreReader, local_marker
from moorage.sdk.store._records import TranslationRecord

if TYPE_CHECKING:
    from filelock import BaseFileLock

KEEP_LEFTOVERS_SECONDS = 7 * 24 * 3600
"""How long an unfinished download, or a blob that no model uses, waits for someone to come back for it."""

_WORK_FOLDER = "[0-9a-f]" * 16 + "/"
"""The store may be put in a folder that holds other things, so it deletes only names of its own making."""


class DiskError(MoorageError):
    """The disk is full, or cannot be written."""

    code, status = "disk_failed", 507


class Store(StoreReader):
    """Moorage's own store, the only one that is ever written."""

    def __init__(self, config: Config) -> None:
        super().__init__(StoreReader.own(config).root, config.home)
        self.partial, self._work = self.root / "partial", self.root / "work"
        self._layouts = (self.manifests,)

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator["Workspace"]:
        """A place to build a model in. Within it, a failure of the disk is raised as `DiskError`."""
        with self._explained():
            folder = self._work / secrets.token_hex(8)
            alive = await asyncio.to_thread(self._open_work, folder)
            try:
                yield Workspace(self, folder)
            finally:
                await asyncio.shield(asyncio.to_thread(self._close_work, alive))

    def locked(self) -> "BaseFileLock":
        for folder in (self.manifests, self.blobs, self.partial, self._work, self.translations):
            folder.mkdir(parents=True, exist_ok=True)
        return file_lock(self.root / "lock")

    def require_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.root).free):
            raise DiskError(
                f"This needs {format_bytes(needed)} in {self.root}, and only {format_bytes(free)} is free.",
                "Free some space, or set `store` under [plugins.library] to a folder on a larger disk.",
            )

    def commit(self, name: Name, data: bytes, *, local: bool = False) -> None:
        """Make `name` mean the manifest `data`, and free whatever only its old meaning used.

        A model that is `local` has no source to be updated from.
        """
        manifest = Manifest.parse(data, name)
        with self._explained(), self.locked():
            for layer in manifest.everything():
                if not layer.path and not self.holds(layer.digest, layer.size):
                    raise MoorageError(f"{name} lacks its blob {layer.digest}.", "Pull or create it again.")
            entry = self.locate(name)
            replaced = _mentioned(entry[1]) if entry else set()
            path = Path(entry[1]) if entry else self.manifests.joinpath(*name)
            if local:
                write_atomically(local_marker(path), b"")
            if not entry or self.read_manifest(entry[1]) != data:
                write_atomically(path, data)
            if not local:
                local_marker(path).unlink(missing_ok=True)
            self._collect(replaced)

    def remove(self, name: Name) -> bool:
        """Delete the name, and the blobs that only it used. Say whether there was such a model."""
        with self._explained(), self.locked():
            if (entry := self.locate(name)) is None:
                return False
            path, blobs = Path(entry[1]), _mentioned(entry[1])
            path.unlink()
            local_marker(path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # stops at the first folder that is not empty
                for folder in path.parents[:3]:
                    folder.rmdir()
            self._collect(blobs)
        return True

    def release(self, digests: Iterable[str]) -> None:
        """Delete these blobs, but for any that a model or a workspace uses."""
        with self._explained(), self.locked():
            self._collect({blob_name(digest) for digest in digests})

    def _open_work(self, folder: Path) -> "BaseFileLock":
        with self.locked():
            self._clear_dead_work()
            (folder / "kept").mkdir(parents=True)
            alive = file_lock(folder / "lock")
            alive.acquire()
        return alive

    def _close_work(self, alive: "BaseFileLock") -> None:
        """What cannot be removed now is removed by whoever next finds the lock free."""
        with contextlib.suppress(OSError), self.locked():
            alive.release()
            self._clear_dead_work()

    def _collect(self, unwanted: set[str]) -> None:
        self._clear_dead_work()
        try:
            unwanted = unwanted | self._forget_orphans()
            used = self._in_use()
        except OSError as error:  # what cannot be read may need any of the blobs
            log.warning("store_not_swept", file=error.filename, reason=error.strerror)
            return
        expiry = time.time() - KEEP_LEFTOVERS_SECONDS
        for path in (*self.blobs.glob("sha256-*"), *self.partial.glob("sha256-*")):
            if path.stem not in used:
                # A file that is open elsewhere cannot be deleted on Windows; a later sweep takes it.
                with contextlib.suppress(OSError):
                    if path.stem in unwanted or path.lstat().st_mtime < expiry:
                        path.unlink()

    def _in_use(self) -> set[str]:
        """Unlike a listing, this passes over nothing that is misnamed or unreadable."""
        used = {path.name for path in _files_under(self._work) if path.parent.name == "kept"}
        lists = (*_files_under(self.manifests), *_files_under(self.translations))
        for link in _files_under(self._links) if self._links.is_dir() else ():  # if Ollama shares the store
            is_list = b'"manifests"' in self.read_manifest(str(link))
            children = [self.blobs / name for name in _mentioned(str(link))] if is_list else []
            lists += (link, *filter(Path.exists, children))
            used.add(link.resolve().name)
        return used.union(*(_mentioned(str(path)) for path in lists))

    def _forget_orphans(self) -> set[str]:
        """Drop the translations of files that have gone or changed, and give their blobs."""
        blobs = set()
        for path in self.translations.glob("sha256-*.json"):
            if (record := TranslationRecord.read(path)) is None or record.is_orphan():
                blobs |= _mentioned(str(path))
                path.unlink()
        return blobs

    def _clear_dead_work(self) -> None:
        for folder in self._work.glob(_WORK_FOLDER):
            try:
                with file_lock(folder / "lock").acquire(blocking=False):
                    pass
            except (TimeoutError, FileNotFoundError):
                continue
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = (
                "Free some space and try again" if full else "Check the disk and the folder's permissions"
            )
            raise DiskError(
                f"Cannot write to the store in {self.root}: {error.strerror or error}.",
                f"{remedy}; what has been downloaded is kept.",
            ) from error


class Workspace:
    """Its `folder` is for scratch files. Blobs that it keeps are safe from deletion until it ends."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder

    def keep(self, digest: str) -> None:
        """Call this before looking for the blob, or it may vanish between the look and the use."""
        with self.store.locked():
            (self.folder / "kept" / blob_name(digest)).touch()

    @contextlib.asynccontextmanager
    async def making(self, digest: str, waiting: Callable[[], None]) -> AsyncIterator[None]:
        """Wait for whoever else is making `digest`, in any process, calling `waiting` meanwhile."""
        await asyncio.to_thread(self.keep, digest)  # a sweep must not take the lock's file
        async with holding(self.store.partial / f"{blob_name(digest)}.lock", waiting):
            yield

    def owns(self, digest: str, size: int) -> bool:
        """Whether the store has the blob. One that is only a symbolic link is first made the store's own."""
        if (held := self.store.holds(digest, size)) and (blob := self.store.blob(digest)).is_symlink():
            self.link_in(blob, digest)
        return held

    def discard(self, digests: Collection[str]) -> None:
        """Delete blobs that were only a means to an end, unless someone else is using them."""
        for digest in digests:
            (self.folder / "kept" / blob_name(digest)).unlink(missing_ok=True)
        self.store.release(digests)

    def scratch(self) -> Path:
        return self.folder / secrets.token_hex(8)

    def move_in(self, path: Path, digest: str) -> Path:
        """Make a blob of a file on the store's disk. The caller vouches for the digest."""
        self.keep(digest)
        blob = self.store.blob(digest)
        move_durably(path, blob)
        return blob

    def add(self, data: bytes) -> str:
        """Store a small blob, and give its digest."""
        path, digest = self.scratch(), digest_of(data)
        path.write_bytes(data)
        self.move_in(path, digest)
        return digest

    def link_in(self, original: Path, digest: str) -> None:
        """Make a blob of another program's file that outlives it: a hard link, or else a copy."""
        self.keep(digest)
        own = self.scratch()
        try:
            own.hardlink_to(original.resolve())
        except OSError:  # it is on another disk, or belongs to another user
            self.store.require_room(original.stat().st_size)
            shutil.copyfile(original, own)
            move_durably(own, self.store.blob(digest))
        else:
            own.replace(self.store.blob(digest))

    def save(self, name: Name, model: Model, origin: str = "", *, local: bool = False) -> None:
        """Store `model` as `name`. Blobs are shared or taken in, and the user's own files used in place."""
        layers = self.weight_layers(model)
        layers += [
            self._text_layer(LAYER_PREFIX + kind, data) for kind, data in text_layers(model).items() if data
        ]
        manifest = Manifest(
            config=self._text_layer(CONFIG_TYPE, config_layer(model)),
            layers=tuple(layers),
            annotations={Manifest.ORIGIN: origin} if origin else {},
        )
        self.store.commit(name, msgspec.json.encode(manifest), local=local)

    def weight_layers(self, model: Model) -> list[Layer]:
        """The layers of the model's files, which are kept or taken in as `save` does."""
        files = {
            "model": model.files,
            "projector": [model.projector],
            "adapter": model.adapters,
            "draft": [model.draft],
        }
        return [self._file_layer(kind, Path(path)) for kind, paths in files.items() for path in paths if path]

    def made_from(self, origin: str) -> Model | None:
        """A sound model of the store that has this origin, under whatever name."""
        for name, path in self.store.entries():
            with contextlib.suppress(OSError, MoorageError):
                manifest = Manifest.parse(self.store.read_manifest(path), name)
                if manifest.annotations.get(Manifest.ORIGIN) == origin:
                    model = self.store.find(name)
                    if model and not any(
                        p.severity == "fault" or p.code == "vision_unavailable" for p in model.problems
                    ):
                        return model
        return None

    def _file_layer(self, kind: str, path: Path) -> Layer:
        media_type, size = LAYER_PREFIX + kind, path.stat().st_size
        # A link to a blob counts as that blob, which could otherwise be freed from under it.
        if (digest := blob_digest(path) or blob_digest(path.resolve())) is None:
            fingerprint = summarize(path, self.store.home).fingerprint
            return Layer(media_type=media_type, digest=f"sha256:{fingerprint}", size=size, path=str(path))
        self.keep(digest)
        if not self.owns(digest, size):
            self.link_in(path, digest)
        return Layer(media_type=media_type, digest=digest, size=size)

    def _text_layer(self, media_type: str, data: bytes) -> Layer:
        if len(data) > MAX_TEXT_BYTES:
            kind = media_type.removeprefix(LAYER_PREFIX)
            raise BadRequestError(
                f"The model's {kind} is over {format_bytes(MAX_TEXT_BYTES)}.", "Shorten it."
            )
        return Layer(media_type=media_type, digest=self.add(data), size=len(data))


def _files_under(folder: Path) -> Iterator[Path]:
    """Hidden files are left out: they are a killed writer's, or a file manager's."""
    for path in folder.iterdir():
        if path.is_dir():
            yield from _files_under(path)
        elif not path.name.startswith("."):
            yield path


def _mentioned(manifest_path: str) -> set[str]:
    """The blobs that a manifest names. It is not parsed, so that a damaged one still protects them."""
    text = StoreReader.read_manifest(manifest_path).decode(errors="replace")
    return {blob_name(digest) for digest in DIGEST.findall(text)}
