"""Fills a partial file, over several connections where the source allows it."""

import asyncio
import re
from collections.abc import Callable, Iterator

import httpx

from moorage.sdk import MIB
from moorage.sdk.download._client import Client, SourceError, TransientError
from moorage.sdk.download._partial import Partial, Piece

_TICK = 0.2


class _RangeIgnoredError(Exception):
    pass


async def transfer(client: Client, url: str, partial: Partial, show: Callable[[], None]) -> None:
    """Fetch what `partial` lacks. A few times a second, save its progress and call `show`."""
    fetching = asyncio.create_task(_fill(client, url, partial))
    try:
        while not fetching.done():
            await asyncio.wait([fetching], timeout=_TICK)
            partial.remember()
            show()
        fetching.result()
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
        partial.remember()


async def _fill(client: Client, url: str, partial: Partial) -> None:
    """If the source ignores ranges, start cleanly again."""
    if not partial.pieces:
        partial.begin(client.settings.connections)
    try:
        await _in_parallel(client, url, partial)
    except _RangeIgnoredError:

        async def whole() -> None:
            partial.begin(None)
            await _fetch(client, url, partial, partial.pieces[0])

        await client.retry(whole, lambda: 0)


def check_range(response: httpx.Response, start: int, size: int) -> bool:
    """Whether the body begins at `start`. Raises if it is a part of a file of some other size."""
    match = re.fullmatch(r"bytes ([0-9]+)-[0-9]+/([0-9]+|\*)", response.headers.get("Content-Range", ""))
    if response.status_code != 206 or match is None:
        return start == 0
    if match[2] not in ("*", str(size)):
        raise _wrong_size(response, size)
    return match[1] == str(start)


async def _in_parallel(client: Client, url: str, partial: Partial) -> None:
    async def work(pieces: Iterator[Piece]) -> None:
        for piece in pieces:
            await finish(piece)

    async def finish(piece: Piece) -> None:
        await client.retry(lambda: _fetch(client, url, partial, piece), lambda: piece.reached)

    unfinished = (piece for piece in partial.pieces if piece.reached < piece.end)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(client.settings.connections):
                group.create_task(work(unfinished))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _fetch(client: Client, url: str, partial: Partial, piece: Piece) -> None:
    if (wanted := piece.end - piece.reached) == 0:
        return
    is_whole = wanted == partial.size
    headers = {} if is_whole else {"Range": f"bytes={piece.reached}-{piece.end - 1}"}
    held = bytearray()
    batch = min(client.settings.rate_limit // 8 or MIB, MIB)  # a slow download must still show progress
    async with client.open(url, headers) as response:
        if not is_whole and (
            response.status_code != 206 or not check_range(response, piece.reached, partial.size)
        ):
            raise _RangeIgnoredError
        try:
            async for chunk in client.chunks(response):
                if piece.reached + len(held) + len(chunk) > piece.end:
                    raise _wrong_size(response, partial.size)
                held += chunk
                if len(held) >= batch:
                    data, held = held, bytearray()
                    await _write(partial, piece, data)
        finally:
            await _write(partial, piece, held)
    if piece.reached < piece.end:
        raise TransientError("the file ended early")


async def _write(partial: Partial, piece: Piece, data: bytearray) -> None:
    """Even when cancelled, this returns only once the write is over: the lock must outlast it."""
    writing = asyncio.ensure_future(asyncio.to_thread(partial.write, piece, data))
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.gather(writing, return_exceptions=True)
        raise


def _wrong_size(response: httpx.Response, size: int) -> SourceError:
    return SourceError(
        f"{response.url.host} sent a file that is not the {size:,} bytes that it had listed.",
        "Pull again; if it happens again, tell the model's publisher.",
    )
