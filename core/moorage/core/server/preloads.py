"""Loads the models that the config wants loaded, and loads them again when they fail or crash."""

import asyncio
import math
import time

from msgspec import structs

from moorage.core.errors import CancelledRequestError, Problem, describe
from moorage.core.logs import log
from moorage.core.scheduler import backoff_seconds
from moorage.core.server.pulls import Puller
from moorage.core.serving.access import SERVER
from moorage.core.serving.host import CoreHost
from moorage.core.types.requests import canonical_name
from moorage.core.types.settings import ModelSettings
from moorage.core.types.status import ModelLoaded, ModelUnloaded, Observation

_LONGEST_WAIT_SECONDS = 300
_FORGIVEN_SECONDS = 600


class Preloader:
    """Keeps models by their canonical names."""

    def __init__(self, host: CoreHost) -> None:
        self._host = host
        self.down = set(self._preloaded())
        """Preloaded models that have yet to load, or have crashed. One that left in good order is not."""
        self._problems: dict[str, Problem] = {}
        self._failures: dict[str, tuple[int, float]] = {}
        """How many in a row, and when the last was."""
        self._retries: dict[str, asyncio.Task[None]] = {}
        self._puller = Puller(host, self._load_pulled)
        host.runtime.observers.append(self._observe)
        host.runtime.on_load_failed = self._recheck

    async def load_all(self) -> None:
        """In the config's order. A model that fails, or must first be pulled, holds up no other."""
        names, loaded = self._preloaded(), {canonical_name(m.name) for m in self._host.status().models}
        self.down = names.keys() - loaded
        for key in [key for key in self._problems if not self._is_kept(key)]:
            self._report(key, None)
        await self._puller.start()
        for name in [name for name in names.values() if not self._puller.holds_up(name)]:
            await self._load(name)

    def stalled(self) -> bool:
        """Whether a preloaded model has stopped answering, and is yet to be replaced."""
        problems = self._host.all_problems(SERVER)
        silent = {canonical_name(p.model) for p in problems if p.code in ("runner_stalled", "model_down")}
        return not silent.isdisjoint(self._preloaded())

    def close(self) -> None:
        self._puller.close()
        self._host.runtime.observers.remove(self._observe)
        self._host.runtime.on_load_failed = lambda _: None
        for task in self._retries.values():
            task.cancel()

    def _observe(self, event: Observation) -> None:
        if isinstance(event, ModelLoaded):
            self._report(canonical_name(event.model), None)
        elif isinstance(event, ModelUnloaded) and event.cause in ("crashed", "stalled"):
            message, remedy = f'Model "{event.model}" has {event.cause}.', "It is being loaded again."
            self._retry(event.model, Problem(code="model_down", message=message, remedy=remedy))

    def _load_pulled(self, names: list[str]) -> None:
        for name in names:
            if canonical_name(name) in self._preloaded() and not self._puller.holds_up(name):
                self._retries[canonical_name(name)] = self._host.runtime.spawn(self._load(name))

    def _recheck(self, name: str) -> None:
        """A request's load may fail by what it asked for, so one with the config's own settings decides."""
        key = canonical_name(name)
        if key in self._preloaded() and key not in self.down and key not in self._retries:
            self._retries[key] = self._host.runtime.spawn(self._load(name))

    async def _load(self, name: str, after: float = 0) -> None:
        key = canonical_name(name)
        try:
            await asyncio.sleep(after)
            if (
                not after or self._retries.get(key) is asyncio.current_task()
            ):  # else a later try stands for it
                await self._host.preload(name)
                self.down -= {key} - self._problems.keys()
        except CancelledRequestError:  # an operator has stopped it
            self._report(key, None)
        except Exception as error:
            log.error("preload_failed", model=name, error=describe(error))
            cause, remedy = getattr(error, "cause", describe(error)), getattr(error, "remedy", "")
            self._retry(name, Problem(code="preload_failed", message=cause, remedy=remedy))

    def _retry(self, name: str, problem: Problem) -> None:
        key, now = canonical_name(name), time.monotonic()
        if self._is_kept(key):
            failures, last = self._failures.get(key, (0, now))
            failures = failures + 1 if now - last < _FORGIVEN_SECONDS else 1
            self._failures[key] = failures, now
            self._report(key, problem)
            wait = backoff_seconds(failures, _LONGEST_WAIT_SECONDS)
            self._retries[key] = self._host.runtime.spawn(self._load(name, wait))

    def _report(self, key: str, problem: Problem | None) -> None:
        """Say how a model now stands. That replaces any try that was still to come."""
        self._retries.pop(key, None)
        self._problems.pop(key, None)
        self.down.discard(key)
        if problem:
            self._problems[key] = structs.replace(problem, model=key)
            self.down |= {key} & self._preloaded().keys()
        self._host.problems["preload"] = list(self._problems.values())

    def _preloaded(self) -> dict[str, str]:
        return {
            canonical_name(name): name for name, table in self._host.config.models.items() if table.preload
        }

    def _is_kept(self, key: str) -> bool:
        config = self._host.config
        tables: dict[str, ModelSettings] = {canonical_name(name): t for name, t in config.models.items()}
        return key in self._preloaded() or tables.get(key, config.defaults).keep_alive == math.inf
