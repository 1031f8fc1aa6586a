"""Holds a request's body to its limits of size and time, and decompresses it."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope

from moorage.core.errors import BadRequestError, OverloadedError, TooLargeError
from moorage.core.server.encodings import Decompressor
from moorage.core.types.settings import Limits
from moorage.core.types.units import KIB, format_bytes

_DISCARD_SECONDS = 5
_SMALL_BYTES = 256 * KIB
"""No flood of large bodies shuts a small one out."""


class BoundedBody:
    """An ASGI `receive` that raises rather than exceed the limits."""

    def __init__(
        self, scope: Scope, receive: Receive, limits: Limits, large: set["BoundedBody"], *, any_size: bool
    ) -> None:
        """`large` holds the bodies that count towards `limits.bodies`, each until its block ends."""
        self._receive, self._large = receive, large
        self._limit, self._shared_limit = None if any_size else limits.body, limits.bodies
        self._patience = limits.slow_client
        self._size = self._received = 0
        self._complete = False
        self._decompressor: Decompressor | None = None
        self._pieces: Iterator[bytes] | None = None
        """What is still to be decompressed of the last message."""
        headers = MutableHeaders(scope=scope)
        if (encoding := headers.get("content-encoding", "").strip().lower()) not in ("", "identity"):
            self._decompressor = Decompressor(encoding)
            del (
                headers["content-encoding"],
                headers["content-length"],
            )  # neither is true of what a route reads

    def __enter__(self) -> "BoundedBody":
        return self

    def __exit__(self, *_: object) -> None:
        self._large.discard(self)

    def check_size(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise TooLargeError(
                f"The request's body is over the limit of {format_bytes(self._limit)}.",
                "Send less, or raise `body` under [limits] in the config.",
            )

    async def __call__(self) -> Message:
        if self._complete and self._pieces is None:
            return await self._receive()
        message = await (self._decompressed(self._decompressor) if self._decompressor else self._in_time())
        self._size += len(message.get("body", b""))
        self.check_size(self._size)
        if self._limit is not None and self._size > _SMALL_BYTES:
            self._large.add(self)
            if len(self._large) > 1 and sum(body._size for body in self._large) > self._shared_limit:
                self._large.remove(self)
                cause = f"The requests under way already hold {format_bytes(self._shared_limit)}."
                raise OverloadedError(
                    cause, "Try again soon, or raise `bodies` under [limits].", retry_after=1
                )
        return message

    async def discard(self) -> None:
        """Before an answer: an unread body would block the connection, or reset it and hide the answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while not self._complete:
                    await self._next()

    async def _decompressed(self, decompressor: Decompressor) -> Message:
        if self._pieces is None:
            if (message := await self._in_time())["type"] != "http.request":
                return message
            self._received += len(data := message.get("body", b""))
            self.check_size(self._received)
            self._pieces = decompressor.feed(data, is_last=self._complete)
        await asyncio.sleep(0)  # one small message may hold many pieces
        if (piece := next(self._pieces, None)) is None:
            self._pieces = None
        more = piece is not None or not self._complete
        return {"type": "http.request", "body": piece or b"", "more_body": more}

    async def _in_time(self) -> Message:
        try:
            async with asyncio.timeout(self._patience):
                return await self._next()
        except TimeoutError:
            self._complete = True
            raise BadRequestError(
                f"The request's body stopped arriving for {self._patience:g} s.", "Send it again."
            ) from None

    async def _next(self) -> Message:
        message = await self._receive()
        self._complete = not message.get("more_body", False)
        return message
