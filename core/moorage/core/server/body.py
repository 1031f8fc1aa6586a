"""Holds a request's body to its limits of size and time."""

import asyncio
from contextlib import suppress

from starlette.types import Message, Receive

from moorage.core.errors import BadRequestError, OverloadedError, TooLargeError
from moorage.core.types.settings import Limits
from moorage.core.types.units import KIB, format_bytes

_DISCARD_SECONDS = 5
_SMALL_BYTES = 256 * KIB
"""No flood of large bodies shuts a small one out."""


class BoundedBody:
    """An ASGI `receive` that raises rather than exceed the limits."""

    def __init__(
        self, receive: Receive, limits: Limits, large: set["BoundedBody"], *, any_size: bool
    ) -> None:
        """`large` holds the bodies that count towards `limits.bodies`, each until its block ends."""
        self._receive, self._large = receive, large
        self._limit, self._shared_limit = None if any_size else limits.body, limits.bodies
        self._patience = limits.slow_client
        self._size = 0
        self._complete = False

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
        if self._complete:
            return await self._receive()
        try:
            async with asyncio.timeout(self._patience):
                message = await self._next()
        except TimeoutError:
            self._complete = True
            raise BadRequestError(
                f"The request's body stopped arriving for {self._patience:g} s.", "Send it again."
            ) from None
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

    async def _next(self) -> Message:
        message = await self._receive()
        self._complete = not message.get("more_body", False)
        return message
