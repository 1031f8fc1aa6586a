"""Hands a neutral request to another member, and its events back. The secret encrypts both directions.

A ticket in a header proves the sender before any body is read. It names the receiver and the time, and is
taken once. The body and each numbered frame of the answer are bound to that ticket.
"""

import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache, partial
from itertools import count
from typing import Any

import httpx
from msgspec import Raw, Struct, msgpack, structs
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from moorage.plugins.pool.choice import Job
from moorage.plugins.pool.local import LocalMember
from moorage.plugins.pool.secret import Secret
from moorage.sdk import (
    Caller,
    Event,
    Failed,
    Finished,
    ForbiddenError,
    Host,
    MoorageError,
    Request,
    Result,
    UnavailableError,
    log,
)
from moorage.sdk.web import Stream

PATH = "/moorage/pool/requests"
_TICKET = "x-moorage-ticket"
_TICKET_SECONDS = 300
_TIMEOUTS = {"timeout": httpx.Timeout(30, connect=2).as_dict()}
"""A member that is alive sends a heartbeat at least every 20 s."""
_IDLE_SECONDS = 5
"""Less than the time after which a server closes an idle connection."""
_LENGTH_BYTES = 4


class UnreachableError(Exception):
    """The member did not answer, or stopped."""


class _Handoff(Struct):
    request: Raw
    caller: Caller
    job: Job


class Sender:
    def __init__(self, secret: Secret, name: str) -> None:
        self._secret, self._name = secret, name
        limits = httpx.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS
        )
        # The secret proves a member and hides what it is sent, so its certificate need not be known here.
        self._transport = httpx.AsyncHTTPTransport(verify=False, limits=limits)

    async def close(self) -> None:
        await self._transport.aclose()

    async def send(
        self, url: str, request: Request, caller: Caller, job: Job
    ) -> AsyncGenerator[Event | Result, None]:
        """Every event up to the last. Raises `UnreachableError`."""
        ticket = self._secret.encrypt(b"%d" % time.time(), f"ticket {url}".encode())
        handoff = _Handoff(Raw(_encode(request)), structs.replace(caller, via=self._name, local=False), job)
        body = self._secret.encrypt(msgpack.encode(handoff), ticket)
        headers = {
            _TICKET: ticket.hex(),
            "host": "localhost",
        }  # a server on loopback answers only to some names
        sent = httpx.Request("POST", url + PATH, headers=headers, content=body, extensions=_TIMEOUTS)
        event = None
        try:
            async with aclosing(await self._transport.handle_async_request(sent)) as response:
                if response.status_code != httpx.codes.OK:
                    raise UnreachableError(
                        f"it answered {response.status_code} {(await response.aread())[:200]!r}"
                    )
                unread, numbers = bytearray(), count()
                async for chunk in response.aiter_raw():
                    unread += chunk
                    while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
                        frame = bytes(unread[_LENGTH_BYTES:end])
                        del unread[:end]
                        yield (
                            event := _decode(self._secret.decrypt(frame, b"%b %d" % (ticket, next(numbers))))
                        )
        except (httpx.HTTPError, ValueError) as error:
            if not isinstance(event, Finished | Result | Failed):
                raise UnreachableError(str(error).rstrip(".") or type(error).__name__) from error
        if not isinstance(event, Finished | Result | Failed):
            raise UnreachableError("its reply has no end")


class Receiver:
    def __init__(self, host: Host, local: LocalMember, secret: Secret) -> None:
        self._host, self._local, self._secret = host, local, secret
        self._tickets: dict[bytes, float] = {}
        """Those that have been taken, and when. The oldest first."""

    async def receive(self, http: HttpRequest) -> Response:
        ticket = self._take_ticket(http.headers.get(_TICKET, ""))
        try:
            handoff = msgpack.decode(self._secret.decrypt(await http.body(), ticket), type=_Handoff)
        except ValueError as error:
            raise ForbiddenError(
                f"The request cannot be read: {error}.", "Run one version on all members."
            ) from error
        caller, numbers = handoff.caller, count()
        log.info("request_taken", via=caller.via, first_request_id=caller.request_id)

        def frame(event: object) -> bytes:
            data = self._secret.encrypt(_encode(event), b"%b %d" % (ticket, next(numbers)))
            return len(data).to_bytes(_LENGTH_BYTES) + data

        async def frames() -> AsyncGenerator[bytes, None]:
            if self._host.config.server.api_keys and not caller.key:
                raise ForbiddenError(
                    f"Member {self._local.name} needs an API key, and {caller.via} asks for none.",
                    "Give every member the same keys.",
                )
            start = partial(self._host.submit, _decode(handoff.request), caller)
            async with aclosing(self._local.run(handoff.job, start)) as events:
                async for event in events:
                    yield frame(event)

        def failure(error: MoorageError) -> bytes:
            return frame(error.event())

        return Stream(frames(), "application/octet-stream", failure)

    def _take_ticket(self, text: str) -> bytes:
        now = time.time()
        try:
            issued = int(
                self._secret.decrypt(ticket := bytes.fromhex(text), f"ticket {self._local.url}".encode())
            )
        except ValueError:
            raise ForbiddenError(
                "Only members of the pool may use this route.", "Check the `secret`."
            ) from None
        if abs(now - issued) > _TICKET_SECONDS or ticket in self._tickets:
            raise ForbiddenError("The request is too old, or was sent before.", "Set the members' clocks.")
        self._tickets[ticket] = now
        while self._tickets[oldest := next(iter(self._tickets))] < now - 2 * _TICKET_SECONDS:
            del self._tickets[oldest]
        return ticket


def _encode(value: object) -> bytes:
    """With its class, since plugins have requests, events and results of their own."""
    return msgpack.encode((type(value).__module__, type(value).__qualname__, value))


def _decode(data: bytes | Raw) -> Any:
    module, name, value = _TAGGED.decode(data)
    return _decoder(module, name).decode(value)


_TAGGED = msgpack.Decoder(tuple[str, str, Raw])


@cache
def _decoder(module: str, name: str) -> msgpack.Decoder[Any]:
    """It imports nothing: only a struct that this server already has can arrive."""
    kind = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Struct)):
        raise UnavailableError(
            f"A member does not know {module}.{name}.", "Give all members the same plugins."
        )
    return msgpack.Decoder(kind)
