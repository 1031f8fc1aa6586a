"""A server's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import signal
import ssl
from collections.abc import Callable
from itertools import count

from msgspec import structs

from moorage.core import VERSION, launch
from moorage.core.config.address import format_address
from moorage.core.config.keys import with_key_file
from moorage.core.config.loading import Startup, reload
from moorage.core.errors import MoorageError, Problem, notice
from moorage.core.logs import log, set_log_level
from moorage.core.scheduler import backoff_seconds
from moorage.core.server.access import check_guards
from moorage.core.server.app import Application
from moorage.core.server.connections import serving
from moorage.core.server.listener import hypercorn_config, listen, raise_descriptor_limit, tls_context
from moorage.core.server.log_stream import lossy_stderr
from moorage.core.server.origins import is_loopback
from moorage.core.server.preloads import Preloader
from moorage.core.serving.access import is_open
from moorage.core.serving.host import CoreHost

_LONGEST_RETRY_SECONDS = 30


async def run_server(startup: Startup, address: str) -> None:
    config = with_key_file(startup.config)
    tls = tls_context(config.server)
    raise_descriptor_limit()
    with lossy_stderr() as stream, listen(address) as listener:
        set_log_level(config.server.log_level)
        ip, port = listener.getsockname()[:2]
        url = f"{'https' if tls else 'http'}://{format_address(ip, port)}"
        async with CoreHost(structs.replace(startup, config=config), serving=True, url=url) as host:
            host.dropped_lines, preloader = lambda: stream.dropped, Preloader(host)
            app = Application(host, preloader, on_loopback=is_loopback(ip))
            check_guards(config, host.plugins)
            async with serving(
                app.asgi, listener, hypercorn_config(), tls, lambda: host.config.limits.slow_client
            ):
                lifecycle = _Lifecycle(host, app, preloader, ip, tls)
                log.info("listening", url=url, version=VERSION, config=config.path)
                launch.settle()
                await lifecycle.stopped()
        log.info("stopped")


class _Lifecycle:
    def __init__(
        self, host: CoreHost, app: Application, preloader: Preloader, ip: str, tls: ssl.SSLContext | None
    ) -> None:
        self._app = app
        self._host, self._preloader, self._ip, self._tls, self._first = host, preloader, ip, tls, host.startup
        self._stops: asyncio.Queue[None] = asyncio.Queue()
        self._reloading = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._start())]
        _on_signal(signal.SIGINT, lambda: self._stops.put_nowait(None))
        _on_signal(signal.SIGTERM, lambda: self._stops.put_nowait(None))
        if hasattr(signal, "SIGHUP"):
            _on_signal(signal.SIGHUP, self._on_hangup)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # held back since the process began

    async def stopped(self) -> None:
        """Wait for a signal, then drain. A second signal ends the wait."""
        await self._stops.get()
        seconds = self._host.config.server.drain_timeout
        log.info("draining", requests=len(self._host.status().requests), seconds=seconds)
        for task in self._tasks:
            task.cancel()
        self._preloader.close()
        drained = asyncio.create_task(self._host.drain(seconds))
        second_signal = asyncio.create_task(self._stops.get())
        await asyncio.wait([drained, second_signal], return_when=asyncio.FIRST_COMPLETED)
        second_signal.cancel()
        await asyncio.gather(drained, self._host.drain(0))

    async def _start(self) -> None:
        if self._first.config.server.spare_child:  # first, so that a request that is already waiting gets it
            self._host.runtime.children.keep_spare()
        for failures in count(1):
            if await self._host.devices_known():
                break
            await asyncio.sleep(backoff_seconds(failures, _LONGEST_RETRY_SECONDS))
        await self._apply()

    def _on_hangup(self) -> None:
        self._tasks = [
            *(task for task in self._tasks if not task.done()),
            asyncio.create_task(self._reload()),
        ]

    async def _reload(self) -> None:
        host = self._host
        async with self._reloading:
            try:
                startup = reload(self._first)
                config = with_key_file(startup.config)
                check_guards(config, host.plugins, host.config)
                if self._tls and tls_context(config.server):  # a bad pair must not reach the one in use
                    tls_context(config.server, self._tls)
            except MoorageError as error:
                remedy = f"The earlier settings stay in force. {error.remedy}".strip()
                host.problems["reload"] = [Problem(code="reload_failed", message=error.cause, remedy=remedy)]
                log.error("reload_failed", error=str(error))
                return
            set_log_level(config.server.log_level)
            host.problems["reload"] = []
            host.configure(structs.replace(startup, config=config))
            await self._app.authenticate_again()
            await host.unload_changed()
            log.info("config_reloaded", path=config.path)
        await self._apply()

    async def _apply(self) -> None:
        """Say what is amiss under the settings in force, and load what they want loaded."""
        host, ip = self._host, self._ip
        message = f"The server listens on {ip} with no API key: whoever reaches it can use or delete models."
        exposure = notice("no_api_key", message, "Set `api_keys` under [server], or listen on 127.0.0.1.")
        host.problems["exposure"] = (
            [exposure] if is_open(host.config, host.plugins) and not is_loopback(ip) else []
        )
        await host.models()
        for problem in host.status().problems:
            log.warning("problem", code=problem.code, message=problem.message, remedy=problem.remedy)
        await self._preloader.load_all()


def _on_signal(number: signal.Signals, action: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, action)
    except NotImplementedError:  # Windows
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))
