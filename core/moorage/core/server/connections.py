"""Hands each connection to Hypercorn, and keeps hold of it: ASGI gives an application no way to hang up."""

import asyncio
import socket
import ssl
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import hypercorn
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.events import Event, RawData
from hypercorn.protocol.h2 import H2Protocol
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moorage.core.logs import log

_LAST_WRITES_SECONDS = 2  # after draining, only the terminal events are left to send
_LONGEST_TIMEOUT_SECONDS = 86400
_TLS_CLOSE_SECONDS = 30
_LEAST_BYTES = 1024
"""Less than this is no progress: HTTP/2 answers pings even while a client holds its window shut."""


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    settings: hypercorn.Config,
    tls: ssl.SSLContext | None,
    slow_client: Callable[[], float],
) -> AsyncIterator[None]:
    """Accept connections for the length of the block. `slow_client` gives the limit that is in force."""
    context = WorkerContext(max_requests=None)
    connections: set[_Connection] = set()

    def accept(reader: StreamReader, writer: StreamWriter) -> None:
        timeout = min(slow_client(), _LONGEST_TIMEOUT_SECONDS)
        connection = _Connection(app, settings, context, reader, writer, timeout)
        connections.add(connection)
        connection.task.add_done_callback(lambda _: connections.discard(connection))

    server = await asyncio.start_server(
        accept,
        sock=listener,
        backlog=settings.backlog,
        ssl=tls,
        ssl_handshake_timeout=min(settings.keep_alive_timeout, slow_client()) if tls else None,
        ssl_shutdown_timeout=min(_TLS_CLOSE_SECONDS, slow_client()) if tls else None,
    )
    try:
        yield
    finally:
        server.close()
        await context.terminated.set()
        for connection in connections:
            connection.close_when_idle()
        if connections:
            await asyncio.wait([each.task for each in connections], timeout=_LAST_WRITES_SECONDS)
        for connection in connections:
            connection.cut()


class _Connection(TCPServer):
    """Is cut when a reply has waited for `timeout` seconds, and the client has taken none of it.

    It keeps its own idle timer: Hypercorn's is not started after an HTTP/2 preface or a cancelled stream.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: hypercorn.Config,
        context: WorkerContext,
        reader: StreamReader,
        writer: StreamWriter,
        timeout: float,
    ) -> None:
        watched = ASGIWrapper(cast(Any, self._serve))
        super().__init__(watched, asyncio.get_running_loop(), settings, context, {}, reader, writer)
        self._app = app
        self._timeout = timeout
        self._requests = 0
        self._written = 0
        self._headers: bytes | None = None
        """Those of an HTTP/1 response, which wait one turn of the loop to share a write with its body.

        A proxy cannot retry once it has headers, so a server that dies should not have sent them alone.
        """
        self._sending = 0
        """How many replies are waiting on the client. Under HTTP/2 there may be several."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # for a reply that the kernel's own buffer has room for
            with suppress(OSError):
                option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
                writer.get_extra_info("socket").setsockopt(*option, int(timeout * 1000))
        self.task = asyncio.create_task(self.run())
        self.task.add_done_callback(self._ended)
        self._idle = self._start_idling()

    def close_when_idle(self) -> None:
        self._idle.cancel()
        if not self._requests:
            self._idle = self._start_idling()

    def cut(self) -> None:
        self.writer.transport.abort()
        self.task.cancel()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            # TLS has no half-close. After its end, each write would only put a line on standard error.
            if self.writer.is_closing() or (
                self.reader.at_eof() and self.writer.get_extra_info("ssl_object")
            ):
                await asyncio.sleep(0)  # the reply's own task is yet to learn that the client has left
                return
            self._written += len(event.data)
            if self._headers == b"":
                self._headers = event.data
                self.loop.call_soon(self._send_headers, self.writer)
                return
            if self._headers:
                event, self._headers = RawData(self._headers + event.data), None
        else:
            self._send_headers(self.writer)
        await super().protocol_send(event)

    def _send_headers(self, writer: StreamWriter) -> None:
        if self._headers and not writer.is_closing():
            writer.write(self._headers)
        self._headers = None

    async def _close(self) -> None:
        with suppress(OSError):  # a connection that lies in a client's pool never answers the end of TLS
            await super()._close()

    async def _idle_timeout(self) -> None:
        """Hypercorn's timer, which does nothing here."""

    def _start_idling(self) -> asyncio.TimerHandle:
        """Cancelling closes the socket in good order, and also ends a wait behind a pipelined request."""
        seconds = min(self.config.keep_alive_timeout, self._timeout)
        return self.loop.call_later(0 if self.context.terminated.is_set() else seconds, self.task.cancel)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._idle.cancel()
        if not task.cancelled() and (error := task.exception()):
            log.warning("http_trouble", message="A connection failed.", exc_info=error)
        # Some of these refer back to the connection, and would keep its buffers until a collection.
        del self.protocol, self.app, self.task, self.reader, self.writer

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched_send(message: Message) -> None:
            if not self._sending:
                self._watch()
            self._sending += 1
            if message["type"] == "http.response.start" and not isinstance(protocol, H2Protocol):
                self._headers = b""
            try:
                await send(message)
            finally:
                self._sending -= 1
                if not self._sending:
                    self._deadline.cancel()

        protocol = self.protocol.protocol
        if isinstance(protocol, H2Protocol) and not isinstance(protocol.streams, _Streams):
            protocol.streams = _Streams(protocol.streams)
        self._requests += 1
        self._idle.cancel()
        try:
            await self._app(scope, receive, watched_send)
        finally:
            self._requests -= 1
            self.close_when_idle()

    def _watch(self) -> None:
        self._deadline = self.loop.call_later(self._timeout, self._check, self._taken())

    def _check(self, taken_before: int) -> None:
        if self._taken() - taken_before >= _LEAST_BYTES:
            self._watch()
        else:
            log.info("client_dropped", seconds=self._timeout)
            self.cut()

    def _taken(self) -> int:
        return self._written - self.writer.transport.get_write_buffer_size()


class _Streams(dict[int, Any]):
    """Hypercorn drops a whole HTTP/2 connection if data comes for a stream that it has already answered."""

    def __missing__(self, stream_id: int) -> "_AnsweredStream":
        return _AnsweredStream()


class _AnsweredStream:
    async def handle(self, event: object) -> None:
        pass
