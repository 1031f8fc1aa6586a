"""The start of a remote file, fetched by range, so that a model can be judged before it is downloaded."""

import asyncio
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.servable import check_architecture, check_header
from moorage.plugins.sources.translation.layouts import is_foreign
from moorage.sdk import KIB, Host, Model, MoorageError, format_bytes
from moorage.sdk.download import Client, Remote, TransientError, check_range
from moorage.sdk.files import extend_sparsely
from moorage.sdk.gguf import Header, IncompleteError, read_header
from moorage.sdk.store import DiskError, Name, StoreReader, blob_name, hash_file

_FIRST_FETCH = 256 * KIB


async def fetch_start(client: Client, remote: Remote, start: bytearray, length: int) -> None:
    """Extend `start` to the file's first `length` bytes. A source that ignores ranges is hung up on there."""
    length = min(length, remote.size)

    async def attempt() -> None:
        if len(start) >= length:
            return
        async with client.open(remote.url, {"Range": f"bytes={len(start)}-{length - 1}"}) as response:
            if not check_range(response, len(start), remote.size):
                start.clear()
                if response.status_code == 206:
                    raise TransientError("it sent the wrong range")
            async for chunk in client.chunks(response):
                start.extend(chunk[: length - len(start)])
                if len(start) == length:
                    return
        raise TransientError("the file ended early")

    await client.retry(attempt, lambda: len(start))


async def fetch_header(client: Client, remote: Remote) -> tuple[Header, bytes]:
    """A remote GGUF's header, and its bytes. Raises `DamagedError` as `read_header` does."""
    start = bytearray()
    while True:
        await fetch_start(client, remote, start, max(2 * len(start), _FIRST_FETCH))
        try:
            header = await asyncio.to_thread(Header.parse, io.BytesIO(start), remote.size, remote.label)
        except IncompleteError:
            continue
        return header, bytes(start[: header.data_offset])


async def check_loadable(host: Host, client: Client, store: StoreReader, name: Name, weights: Remote) -> int:
    """Refuse what cannot be served before its weights are fetched. Give the room to translate it."""
    header = await _header_on_disk(store, weights) or (await fetch_header(client, weights))[0]
    check_header(str(name), header)
    if is_foreign(header):
        return weights.size
    check_architecture(host, name, header)
    return 0


async def _header_on_disk(store: StoreReader, weights: Remote) -> Header | None:
    is_ours = store.holds(weights.digest, weights.size)
    if (path := store.blob(weights.digest) if is_ours else weights.local_copy()) is None:
        return None
    try:
        return await asyncio.to_thread(read_header, path)
    except MoorageError:
        # A blob that has rotted makes way for this pull. One that never was GGUF is another model's.
        with contextlib.suppress(OSError):
            if is_ours and await hash_file(path) != weights.digest:
                await asyncio.to_thread(path.unlink)
        return None


async def stand_in_model(
    client: Client, name: str, shards: Sequence[Remote], projector: Remote | None, folder: Path
) -> Model:
    """A model that can be planned but not run, in files under `folder`."""

    async def stand_in(remote: Remote) -> Path:
        header, start = await fetch_header(client, remote)
        check_header(name, header)
        return await asyncio.to_thread(write_stand_in, folder, remote, start)

    files = [await stand_in(shard) for shard in shards]
    return await asyncio.to_thread(
        describe, name, files, projector=await stand_in(projector) if projector else None
    )


def write_stand_in(folder: Path, remote: Remote, start: bytes) -> Path:
    """A file of the remote's size that is a hole after `start`, and so takes next to no disk."""
    path = folder / blob_name(remote.digest)
    try:
        with path.open("wb") as file:
            file.write(start)
            extend_sparsely(file, remote.size)
    except OSError as error:
        cause = f"Cannot make a sparse file of {format_bytes(remote.size)} in {folder}: {error.strerror}."
        raise DiskError(cause, "Set TMPDIR to a folder on a disk that allows one.") from error
    return path
