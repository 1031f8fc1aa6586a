"""Takes each connection to the worker's port: a status query, or an RPC client."""

import asyncio
import secrets
import socket
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress

import msgspec
from msgspec.structs import replace

from moorage.plugins.llama.backends.rpc.status import STATUS_VERSION, WorkerStatus
from moorage.plugins.llama.backends.rpc.worker.offer import Offer
from moorage.plugins.llama.backends.rpc.worker.pool import Pool
from moorage.plugins.llama.backends.rpc.worker.relay import Request
from moorage.sdk import Device, Host, Inventory, Problem, log
from moorage.sdk.backends import engine_version

_GREETING_SECONDS = 10
_HANDOVER_SECONDS = 1
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Supervisor:
    def __init__(self, host: Host, offer: Offer, pool: Pool, max_connections: int) -> None:
        self._host = host
        self._offer = offer
        self._pool = pool
        self._max_connections = max_connections
        self._connections = 0
        self._departure = asyncio.Event()
        self._instance = secrets.token_hex(4)

    async def serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        """The first byte tells the two kinds of client apart."""
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            first = await asyncio.wait_for(reader.readexactly(1), _GREETING_SECONDS)
            if first[0] == Request.HELLO:
                await self._serve_rpc(reader, writer)
            else:
                head = first + await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _GREETING_SECONDS)
                writer.write(await self._respond(head))

    async def _serve_rpc(self, reader: StreamReader, writer: StreamWriter) -> None:
        if not await self._has_room():
            log.warning("worker_busy", connections=self._connections)
            return
        _tune(writer.get_extra_info("socket"))
        self._connections += 1
        try:
            await self._pool.serve((reader, writer))
        finally:
            self._connections -= 1
            self._departure.set()

    async def _has_room(self) -> bool:
        """Waits a moment for it: a client often connects again before it is seen to have left."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANDOVER_SECONDS):
                while self._connections >= self._max_connections:
                    self._departure.clear()
                    await self._departure.wait()
        return self._connections < self._max_connections

    async def _respond(self, head: bytes) -> bytes:
        if not head.startswith(b"GET /status "):
            return _response("404 Not Found", {"error": "This is a Moorage worker. It answers GET /status."})
        inventory, _ = await asyncio.gather(self._host.inventory(), self._has_room())
        status = WorkerStatus(
            version=STATUS_VERSION,
            engine_version=engine_version(),
            instance=self._instance,
            connections=self._connections,
            max_connections=self._max_connections,
            devices=tuple(self._as_it_is_now(device, inventory) for device in self._offer.devices),
        )
        return _response("200 OK", status)

    def _as_it_is_now(self, offered: Device, inventory: Inventory) -> Device:
        device = next((device for device in inventory.devices if device.id == offered.id), None)
        if device and self._offer.driver in device.backends:
            return device
        lost = Problem(
            code="device_lost",
            message=f'{offered.id} ({offered.name}) no longer works with backend "{self._offer.driver}".',
            remedy="Run `moorage doctor` there.",
        )
        return replace(
            offered, free_bytes=0, usable=False, problems=(lost, *(device.problems if device else ()))
        )


def _response(status: str, content: object) -> bytes:
    body = msgspec.json.encode(content)
    head = f"HTTP/1.0 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def _tune(connection: socket.socket) -> None:
    """Send small replies at once. Notice within a minute that a client's machine has gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
