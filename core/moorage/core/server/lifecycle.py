"""A server's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from moorage.core import VERSION
from moorage.core.config.address import format_address
from moorage.core.config.loading import Startup, reload
from moorage.core.errors import MoorageError, Problem
from moorage.core.logs import log, set_log_level
from moorage.core.server.app import Application
from moorage.core.server.connections import serving
from moorage.core.server.keys import Keyring
from moorage.core.server.listener import hypercorn_config, listen
from moorage.core.server.origins import is_loopback
from moorage.core.service import Service
from moorage.core.types.settings import Config

_FIXED_KEYS = ("listen", "tls_certificate", "tls_key", "spare_child")


async def run_server(startup: Startup, address: str) -> None:
    config = startup.config
    set_log_level(config.server.log_level)
    with listen(address) as listener:
        host, port = listener.getsockname()[:2]
        async with Service(startup) as service:
            lifecycle = _Lifecycle(service, host)
            http = hypercorn_config(config)
            url = f"{'https' if http.ssl_enabled else 'http'}://{format_address(host, port)}"
            app = lifecycle.application.asgi
            async with serving(app, listener, http, lambda: service.config.limits.slow_client):
                lifecycle.start()
                log.info("listening", url=url, version=VERSION, config=config.path)
                await lifecycle.stopped()
    log.info("stopped")


class _Lifecycle:
    def __init__(self, service: Service, host: str) -> None:
        self.application = Application(service, on_loopback=is_loopback(host))
        self._service = service
        self._host = host
        self._first_config = service.config
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        self._settling = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        _on_signal(signal.SIGINT, lambda: self._signals.put_nowait(None))
        _on_signal(signal.SIGTERM, lambda: self._signals.put_nowait(None))
        if hasattr(signal, "SIGHUP"):
            _on_signal(signal.SIGHUP, lambda: self._spawn(self._reload()))
        self._spawn(self._begin())

    async def stopped(self) -> None:
        """Wait for a signal, then drain. A second signal ends the wait."""
        await self._signals.get()
        seconds = self._service.config.server.drain_timeout
        log.info("draining", requests=len(self._service.activity.visits), seconds=seconds)
        for task in self._tasks:
            task.cancel()
        patient = asyncio.create_task(self._service.drain(seconds))
        hurried = asyncio.create_task(self._signals.get())
        await asyncio.wait([patient, hurried], return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        await asyncio.gather(patient, self._service.drain(0))

    async def _begin(self) -> None:
        await self._service.surveyed()
        if self._first_config.server.spare_child:
            self._service.children.keep_spare()
        await self._settle()

    async def _reload(self) -> None:
        service = self._service
        async with self._settling:
            try:
                startup = reload(service.startup)
                self.application.keys = Keyring(startup.config.server)
            except MoorageError as error:
                remedy = f"The earlier settings stay in force. {error.remedy}".strip()
                service.problems["reload"] = [
                    Problem(code="reload_failed", message=error.cause, remedy=remedy)
                ]
                log.error("reload_failed", error=str(error))
                return
            set_log_level(startup.config.server.log_level)
            service.problems["reload"] = _needing_restart(self._first_config, startup.config)
            await service.reconfigure(startup)
            log.info("config_reloaded", path=startup.config.path)
        await self._settle()

    async def _settle(self) -> None:
        """Say what is amiss under the settings in force, and load what they want loaded."""
        service = self._service
        exposed = not is_loopback(self._host) and not self.application.keys
        service.problems["exposure"] = [_exposure(self._host)] if exposed else []
        await service.models()
        for problem in service.status().problems:
            log.warning("problem", code=problem.code, message=problem.message, remedy=problem.remedy)
        await service.preload()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _on_signal(number: signal.Signals, action: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, action)
    except NotImplementedError:  # Windows
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))


def _exposure(host: str) -> Problem:
    return Problem(
        code="no_api_key",
        message=f"The server listens on {host} with no API key: whoever reaches it can use or delete models.",
        remedy="Set `api_keys` under [server], or listen on 127.0.0.1.",
        severity="notice",
    )


def _needing_restart(first: Config, config: Config) -> list[Problem]:
    changed = [key for key in _FIXED_KEYS if getattr(first.server, key) != getattr(config.server, key)]
    return [
        Problem(
            code="restart_needed",
            message=f"`{key}` has changed, and is applied only at the start.",
            remedy="Restart the server to apply it. The rest of the file is in force.",
            severity="notice",
        )
        for key in changed
    ]
