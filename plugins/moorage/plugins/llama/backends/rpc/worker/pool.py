"""The children that speak RPC. Each serves one connection at a time, and then waits for another.

A client opens a new connection for almost every question until it holds memory, so a dry run makes dozens.
A process for each would take minutes.
"""

import asyncio
import os
import socket
from contextlib import suppress

from msgspec import Struct

from moorage.plugins.llama.backends.rpc.worker.cache import StagingFolder, WeightCache
from moorage.plugins.llama.backends.rpc.worker.offer import Offer
from moorage.plugins.llama.backends.rpc.worker.relay import Stream, relay
from moorage.sdk import MIB, Host, MoorageError, Probe, log
from moorage.sdk.backends import bind

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 120
_POLL_SECONDS = 0.02
_IDLE_SECONDS = 30  # an idle child still holds a context on each card
_PATIENCE_SECONDS = 0.05


class ChildSettings(Struct, frozen=True, kw_only=True):
    offer: Offer
    port: int
    cache: str | None


def serve_rpc(probe: Probe, settings: ChildSettings) -> None:
    """Runs in a child, until that is killed."""
    offer = settings.offer
    os.environ.update(offer.environment)
    engine = probe.open_engine(offer.backend)
    shown = bind(engine.devices(), offer.devices)
    if missing := [device.id for device in offer.devices if device.id not in shown]:
        raise MoorageError(f"The engine no longer shows {', '.join(missing)}.", "Run `moorage doctor`.")
    engine.share(list(shown.values()), f"{_LOOPBACK}:{settings.port}", settings.cache, offer.threads)


class Child:
    def __init__(self, host: Host, offer: Offer, cache: WeightCache) -> None:
        self.staging = StagingFolder(cache)
        self._port = _free_port()
        settings = ChildSettings(
            offer=offer, port=self._port, cache=str(self.staging.folder) if self.staging.enabled else None
        )
        self.life = asyncio.create_task(self._live(host, settings))
        """Cancelling it kills the process."""

    async def connect(self) -> Stream:
        """Waits for a new child to start listening."""
        async with asyncio.timeout(_START_SECONDS):
            while not self.life.done():
                with suppress(ConnectionError):
                    return await asyncio.open_connection(_LOOPBACK, self._port, limit=MIB)
                await asyncio.wait([self.life], timeout=_POLL_SECONDS)
        raise ConnectionError("The RPC child has ended.")

    async def _live(self, host: Host, settings: ChildSettings) -> None:
        try:
            await host.in_child(serve_rpc, settings)
        except MoorageError as error:
            log.error("rpc_child_failed", cause=str(error), log=error.details.get("log", ""))
        finally:
            self.staging.remove()


class Pool:
    def __init__(self, host: Host, offer: Offer, cache: WeightCache) -> None:
        self._host, self._offer, self._cache = host, offer, cache
        self._lives: set[asyncio.Task[None]] = set()
        self._idle: dict[Child, asyncio.TimerHandle] = {}
        self._released = asyncio.Event()

    async def serve(self, client: Stream) -> None:
        """Give `client` a child of its own, for as long as it stays."""
        child = await self._take()
        fit = False
        try:
            stream = await child.connect()
            try:
                fit = await relay(client, stream, child.staging)
            finally:
                stream[1].transport.abort()
        finally:
            if fit:
                self._release(child)
            else:
                child.life.cancel()

    async def aclose(self) -> None:
        for life in self._lives:
            life.cancel()
        await asyncio.gather(*self._lives, return_exceptions=True)

    async def _take(self) -> Child:
        if self._lives and not self._idle:
            # A client's next connection often arrives just before its last one is seen to close.
            self._released.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), _PATIENCE_SECONDS)
        while self._idle:
            child, retirement = self._idle.popitem()
            retirement.cancel()
            if not child.life.done():
                return child
        child = Child(self._host, self._offer, self._cache)
        self._lives.add(child.life)
        child.life.add_done_callback(self._lives.discard)
        return child

    def _release(self, child: Child) -> None:
        self._idle[child] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, child)
        self._released.set()

    def _retire(self, child: Child) -> None:
        del self._idle[child]
        child.life.cancel()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
