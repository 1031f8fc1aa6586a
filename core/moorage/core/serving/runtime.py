"""What every part of serving shares."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from moorage.core.config.loading import Startup
from moorage.core.devices.manager import DeviceManager
from moorage.core.logs import request_id
from moorage.core.process.pool import ChildPool
from moorage.core.serving.access import SERVER, asking
from moorage.core.serving.ram import RamBudget
from moorage.core.types.settings import Config
from moorage.core.types.status import Observation

_T = TypeVar("_T")


class Runtime:
    def __init__(self, startup: Startup) -> None:
        self.config = startup.config
        self.plugins = startup.plugins
        self.unset = startup.unset
        self.children = ChildPool(self.config)
        self.devices = DeviceManager(self.config, self.plugins)
        self.ram = RamBudget()
        self.memory = asyncio.Lock()
        """Held from reading free memory until it is allocated, so that no byte is promised twice."""
        self.observers: list[Callable[[Observation], None]] = []
        """Core's own, which hear before the plugins do."""
        self.on_load_failed: Callable[[str], None] = lambda _: None
        self._background: set[asyncio.Task[Any]] = set()

    def configure(self, config: Config) -> None:
        self.config = self.children.config = self.devices.config = config

    def observe(self, event: Observation) -> None:
        """Observers speak for the server, even of an event that a caller brought about."""
        caller = asking.set(SERVER)
        try:
            for observer in self.observers:
                observer(event)
            for _ in self.plugins.call_each("moorage_observe", event=event):
                pass
        finally:
            asking.reset(caller)

    def spawn(self, work: Coroutine[Any, Any, _T], for_request: str | None = None) -> asyncio.Task[_T]:
        """Start work that outlives whoever asked for it, until `cancel_background`."""
        context = Context()
        context.run(request_id.set, for_request)
        task = asyncio.create_task(work, context=context)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def cancel_background(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
