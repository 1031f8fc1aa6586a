"""Cached prefixes that outlive their runner: all in one file in RAM, or one to a file on disk.

A record is the magic `MPFX`, the format's version, the length and CRC-32 of its header, the header as JSON,
and the engine's bytes. Those are read, and checked, only when a prompt needs them. A record with no
tokens holds a scope's history of text to draft from.
"""

import hashlib
import mmap
import os
import shutil
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.generation.decoder import PositionOffsets, SequenceCopy, allocate
from moorage.sdk import Adapters, adapted_scope, log
from moorage.sdk.batcher import Batcher, HostCacheEntry

_MAGIC, _VERSION = b"MPFX", 1
_START = struct.Struct("<4sIII")
_MOST_HEADER_BYTES = 64 * 2**20
_REWRITTEN_TOKENS = 32
"""A conversation's next turn may spell this many of its last tokens differently."""


class _Header(msgspec.Struct):
    """These names are the file's keys. `floor` is the copy's `min_length`, and `lags` its `offsets`."""

    identity: str
    scope: str
    tokens: list[int]
    whole: bool
    floor: int
    position: int
    lags: PositionOffsets
    size: int
    checksum: int


class PrefixFiles:
    """`identity` is a hash of all that a sequence's bytes depend on. Records with another are not used.

    But those on disk may have one of the `earlier`, under which all were made with the same adapters.
    """

    def __init__(
        self, identity: str, folder: Path, disk_bytes: int, earlier: Mapping[str, Adapters] | None = None
    ) -> None:
        self._identity = identity
        self._known: dict[str, Adapters] = {identity: (), **(earlier or {})}
        self._folder = folder
        self._disk_bytes = disk_bytes

    def save_from(self, batcher: Batcher, memory: str | None) -> None:
        entries = batcher.swap_out().take_all()
        for scope, data in batcher.history.save() if batcher.history else ():
            state = SequenceCopy(np.frombuffer(data, np.uint8).copy, len(data), 0, 0, ())
            entries.append(HostCacheEntry(scope, [], state, whole=False))
        self.save(entries, memory)

    def load_into(self, batcher: Batcher, memory: str | None) -> None:
        for entry in self.load(memory):
            if entry.tokens:
                batcher.cache.host_cache.add(entry)
            elif batcher.history and (data := cast(SequenceCopy, entry.state).read()) is not None:
                batcher.history.restore(entry.scope, data.tobytes())

    def load(self, memory: str | None) -> list[HostCacheEntry]:
        """The least recently used first. With the disk turned off, what is left on it is deleted."""
        if not self._disk_bytes:
            shutil.rmtree(self._folder, ignore_errors=True)
            return [*_in_memory(memory, self._identity)][::-1] if memory else []
        return [entry for _, entry in self._on_disk()]

    def save(self, entries: list[HostCacheEntry], memory: str | None) -> None:
        """`entries` are the least recently used first. Each is freed as it is written to `memory`."""
        if self._disk_bytes:
            self._save_to_disk(entries)
        elif memory:
            with Path(memory).open("wb") as file:
                while entries:
                    self._write(file, entries.pop())

    def _save_to_disk(self, entries: list[HostCacheEntry]) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        fresh = [entry for entry in entries if 0 < entry.state.size <= self._disk_bytes]
        for path, old in self._on_disk():
            if any(_replaces(entry, old) for entry in fresh):
                path.unlink()
        for entry in fresh:
            self._trim(self._disk_bytes - entry.size)
            key = msgspec.json.encode([entry.scope, entry.whole, entry.tokens])
            name = hashlib.sha256(key).hexdigest()[:32]
            # Not written atomically: a record that is cut short is a damaged one, and is dropped.
            with open(self._folder / name, "wb", opener=partial(os.open, mode=0o600)) as file:
                self._write(file, entry)
        self._trim(self._disk_bytes)

    def _paths(self) -> list[Path]:
        return sorted(filter(Path.is_file, self._folder.glob("*")), key=lambda path: path.stat().st_mtime_ns)

    def _trim(self, most: int) -> None:
        for path in reversed(self._paths()):
            if (most := most - path.stat().st_size) < 0:
                path.unlink()

    def _on_disk(self) -> Iterator[tuple[Path, HostCacheEntry]]:
        self._trim(self._disk_bytes)
        for path in self._paths():
            with path.open("rb") as file:
                header, offset = _read_header(file, self._known), file.tell()
            if header is None:
                log.warning(
                    "prefix_dropped", path=str(path), cause="damaged, or for other weights or settings"
                )
                path.unlink()
            else:
                header.scope = adapted_scope(header.scope, self._known[header.identity])
                yield path, _entry(header, partial(_read_file, path, offset, header), 0)

    def _write(self, file: BinaryIO, entry: HostCacheEntry) -> None:
        state = cast(SequenceCopy, entry.state)
        if (data := state.read()) is None:
            return
        place = state.min_length, state.position, state.offsets
        fields = _Header(
            self._identity, entry.scope, entry.tokens, entry.whole, *place, len(data), zlib.crc32(data.data)
        )
        header = msgspec.json.encode(fields)
        file.write(_START.pack(_MAGIC, _VERSION, len(header), zlib.crc32(header)) + header)
        file.write(data.data)


def _in_memory(path: str, identity: str) -> Iterable[HostCacheEntry]:
    file, end = Path(path).open("r+b"), 0  # noqa: SIM115 (it is closed with the last of its entries)
    while header := _read_header(file, [identity]):
        read = partial(_read_data, file, file.tell(), header)
        weakref.finalize(read, _free, file, file.tell(), header.size).atexit = False
        yield _entry(header, read, header.size)
        end = file.seek(header.size, os.SEEK_CUR)
    if end:
        file.truncate(end)  # a record that was cut short would keep its pages


def _free(file: BinaryIO, offset: int, size: int) -> None:
    """Give back a record's whole pages. Otherwise its neighbours would keep them, beyond any bound."""
    start, end = offset + -offset % mmap.PAGESIZE, offset + size - (offset + size) % mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        with suppress(OSError), mmap.mmap(file.fileno(), end - start, offset=start) as pages:
            pages.madvise(mmap.MADV_REMOVE)


def _entry(header: _Header, read: Callable[[], NDArray[np.uint8] | None], ram_bytes: int) -> HostCacheEntry:
    state = SequenceCopy(read, ram_bytes, header.floor, header.position, header.lags)
    return HostCacheEntry(header.scope, header.tokens, state, header.whole)


def _read_header(file: BinaryIO, identities: Container[str]) -> _Header | None:
    """None at the end of the file, and for a record that is damaged or of no use here."""
    with suppress(struct.error, msgspec.DecodeError):
        magic, version, length, checksum = _START.unpack(file.read(_START.size))
        data = file.read(min(length, _MOST_HEADER_BYTES))
        if (magic, version, zlib.crc32(data)) == (_MAGIC, _VERSION, checksum):
            header = msgspec.json.decode(data, type=_Header)
            is_whole = file.tell() + header.size <= os.fstat(file.fileno()).st_size
            return header if is_whole and header.identity in identities else None
    return None


def _read_data(file: BinaryIO, offset: int, header: _Header) -> NDArray[np.uint8] | None:
    file.seek(offset)
    data = allocate(header.size)
    file.readinto(data.data)  # type: ignore[attr-defined]
    return data if zlib.crc32(data.data) == header.checksum else None


def _read_file(path: Path, offset: int, header: _Header) -> NDArray[np.uint8] | None:
    with suppress(OSError), path.open("rb") as file:
        if (data := _read_data(file, offset, header)) is not None:
            path.touch()
            return data
        log.warning("prefix_dropped", path=str(path), cause="damaged")
        path.unlink()
    return None


def _replaces(new: HostCacheEntry, old: HostCacheEntry) -> bool:
    """A state that cannot be rolled back replaces only one that it extends exactly."""
    if not old.tokens:  # Histories are all loaded and all saved, so one that is not saved again is forgotten.
        return not new.tokens
    kept = len(old.tokens) if new.state.min_length else max(len(old.tokens) - _REWRITTEN_TOKENS, 1)
    return new.whole and old.whole and new.scope == old.scope and new.tokens[:kept] == old.tokens[:kept]
