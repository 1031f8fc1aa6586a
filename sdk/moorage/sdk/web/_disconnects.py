"""Noticing that a client has left, so that nothing is computed for nobody."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.types import Receive

_T = TypeVar("_T")


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """Await `work`, but cancel it and return None if the client leaves first.

    Whatever is left of the request's body is discarded.
    """
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with deadline:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            return None
        raise
