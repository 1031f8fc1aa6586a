"""Hands each connection to Hypercorn, and keeps hold of it: ASGI gives an application no way to hang up."""

import asyncio
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any, cast

import hypercorn
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.events import Event, RawData
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moorage.core.logs import log

_LAST_WRITES_SECONDS = 2  # after draining, only the terminal events are left to send
_LONGEST_TIMEOUT_SECONDS = 86400
_LEAST_BYTES = 1024
"""Less than this is no progress: HTTP/2 answers pings even while a client holds its window shut."""


@asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, settings: hypercorn.Config, slow_client: Callable[[], float]
) -> AsyncIterator[None]:
    """Accept connections for the length of the block. `slow_client` gives the limit that is in force."""
    context = WorkerContext(max_requests=None)
    connections: set[_Connection] = set()

    def accept(reader: StreamReader, writer: StreamWriter) -> None:
        patience = min(slow_client(), _LONGEST_TIMEOUT_SECONDS)
        connection = _Connection(app, settings, context, reader, writer, patience)
        connections.add(connection)
        connection.task.add_done_callback(lambda _: connections.discard(connection))

    tls = settings.create_ssl_context()
    server = await asyncio.start_server(accept, sock=listener, backlog=settings.backlog, ssl=tls)
    try:
        yield
    finally:
        server.close()
        await context.terminated.set()
        if connections:
            await asyncio.wait([each.task for each in connections], timeout=_LAST_WRITES_SECONDS)
        for connection in connections:
            connection.cut()


class _Connection(TCPServer):
    """Is cut when a reply has waited for `patience` seconds, and the client has taken none of it."""

    def __init__(
        self,
        app: ASGIApp,
        settings: hypercorn.Config,
        context: WorkerContext,
        reader: StreamReader,
        writer: StreamWriter,
        patience: float,
    ) -> None:
        settings = copy(settings)
        settings.keep_alive_timeout = min(settings.keep_alive_timeout, patience)
        watched = ASGIWrapper(cast(Any, self._serve))
        super().__init__(watched, asyncio.get_running_loop(), settings, context, {}, reader, writer)
        self._app = app
        self._patience = patience
        self._written = 0
        self._sending = 0
        """How many replies are waiting on the client. Under HTTP/2 there may be several."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # for a reply that the kernel's own buffer has room for
            with suppress(OSError):
                option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
                writer.get_extra_info("socket").setsockopt(*option, int(patience * 1000))
        self.task = asyncio.create_task(self.run())

    def cut(self) -> None:
        self.writer.transport.abort()
        self.task.cancel()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            self._written += len(event.data)
        await super().protocol_send(event)

    async def _read_data(self) -> None:
        await super()._read_data()
        await self.idle_task.stop()  # or the descriptor of a client that has left is held until it runs out

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched_send(message: Message) -> None:
            if not self._sending:
                self._watch()
            self._sending += 1
            try:
                await send(message)
            finally:
                self._sending -= 1
                if not self._sending:
                    self._deadline.cancel()

        await self._app(scope, receive, watched_send)

    def _watch(self) -> None:
        self._deadline = self.loop.call_later(self._patience, self._check, self._taken())

    def _check(self, taken_before: int) -> None:
        if self._taken() - taken_before >= _LEAST_BYTES:
            self._watch()
        else:
            log.info("client_dropped", seconds=self._patience)
            self.cut()

    def _taken(self) -> int:
        return self._written - self.writer.transport.get_write_buffer_size()
