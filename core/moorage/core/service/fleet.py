"""The loaded models: carries out the scheduler's decisions, and hands out leases."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass, field

from moorage.core.errors import MoorageError, OverloadedError, UnavailableError
from moorage.core.inventory.machine import Machine
from moorage.core.logs import log, request_id
from moorage.core.placing.choice import Sizes
from moorage.core.placing.probes import BACKEND_FAILURES, Wish
from moorage.core.registry import unexpected
from moorage.core.scheduler import EVICTED, Abandon, Expire, Grant, Load, Scheduler, Ticket, Unload
from moorage.core.service.backoff import Backoff
from moorage.core.service.berth import Berth
from moorage.core.service.loader import Loader
from moorage.core.types.models import Model
from moorage.core.types.placement import Plan
from moorage.core.types.settings import ServerSettings
from moorage.core.types.status import ModelLoaded, ModelUnloaded, Observation


class RecalledError(UnavailableError):
    """The config changed while a request waited, so it must find its model again."""

    code = "recalled"


@dataclass(eq=False, kw_only=True)
class Claim(Ticket):
    """A ticket, with what it takes to load its model."""

    resolved: Model
    wish: Wish
    cause: str = "request"
    keep_alive: float | None = None
    request_id: str | None = field(default_factory=request_id.get)
    granted: asyncio.Future[Berth] = field(default_factory=asyncio.Future)


class Fleet:
    def __init__(
        self,
        settings: ServerSettings,
        machine: Machine,
        loader: Loader,
        observe: Callable[[Observation], None],
    ) -> None:
        self.settings = settings
        self.scheduler = Scheduler()
        self.berths: dict[str, Berth] = {}
        self.backoff = Backoff()
        self._machine = machine
        self._loader = loader
        self._observe = observe
        self._loading: tuple[Claim, asyncio.Task[None]] | None = None
        self._departures: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    @asynccontextmanager
    async def lease(self, claim: Claim) -> AsyncIterator[Berth]:
        """Wait for the model and a slot. The model stays loaded until the block ends."""
        claim.deadline = time.monotonic() + self.settings.queue_timeout
        if refused := self.scheduler.submit(claim, self.settings.max_queue):
            cause = f"The queue is full: {self.settings.max_queue} requests are waiting."
            _refuse(refused, OverloadedError(cause, "Try again soon, or raise `max_queue`.", retry_after=1))
        try:
            self._advance()
            yield await claim.granted
        finally:
            self.scheduler.release(claim, time.monotonic())
            self._advance()

    def keep(self, model: Model, asked: float | None) -> None:
        """Apply a request's `keep_alive`. The config overrides it, and naming none shortens nothing."""
        if resident := self.scheduler.residents.get(model.name):
            configured = model.settings.keep_alive
            unasked = max(resident.keep_alive, self.settings.default_keep_alive)
            resident.keep_alive = next(value for value in (configured, asked, unasked) if value is not None)
            resident.pinned = configured == math.inf
        self._advance()

    def retire(self, name: str, cause: str, *, serve_waiting: bool = True) -> asyncio.Future[None]:
        """Have a loaded model leave once its work is done. The result is ready when it has gone."""
        self.scheduler.retire(name, cause, serve_waiting=serve_waiting)
        self._advance()
        return asyncio.shield(self._departures[name])

    def replace(self, berth: Berth, cause: str) -> float | None:
        """Have a runner make way for a new one. Returns its keep-alive, which the new one should inherit."""
        name = berth.model.name
        if self.berths.get(name) is not berth:
            return None
        self.retire(name, cause, serve_waiting=False)
        return self.scheduler.residents[name].keep_alive

    def expected(self) -> list[Model]:
        """The models that are being loaded or waited for, as they were resolved."""
        claims = [*([self._loading[0]] if self._loading else []), *self.scheduler.waiting]
        return list({claim.model: claim.resolved for claim in claims if isinstance(claim, Claim)}.values())

    def recall(self, name: str, error: MoorageError) -> None:
        """End any load of a model, and with `error` the requests that wait for it."""
        for ticket in [ticket for ticket in self.scheduler.waiting if ticket.model == name]:
            self.scheduler.release(ticket, time.monotonic())
            _refuse(ticket, error)
        if self.scheduler.loading == name:
            self.scheduler.load_failed()
            self._stop_load()
        self._advance()

    async def plan(self, wish: Wish) -> Plan:
        """Where a model would go if it were loaded afresh, in place of its present runner if it has one."""
        name = wish.model.name
        own = self.berths[name].placement.bytes_by_device if name in self.berths else {}
        others = {other: sizes for other, sizes in self.evictable().items() if other != name}
        return await self._loader.plan(wish, others, held={device: -size for device, size in own.items()})

    def has_gpus(self) -> bool:
        return any(device.usable and device.kind != "cpu" for device in self._machine.current.devices)

    def evictable(self) -> dict[str, Sizes]:
        return {name: self.berths[name].placement.bytes_by_device for name in self.scheduler.evictable()}

    def surplus(self) -> Sequence[str]:
        limit = self.settings.max_loaded_models
        excess = len(self.berths) + 1 - limit if limit else 0
        evictable = self.scheduler.evictable()
        if excess > len(evictable):
            raise UnavailableError(
                f"`max_loaded_models` is {limit}, and the loaded models are pinned.",
                'Raise it, or take `keep_alive = "forever"` off one of them.',
            )
        return evictable[: max(excess, 0)]

    async def evict(self, names: Sequence[str], making_room_for: str) -> None:
        present = [name for name in names if name in self.berths]
        for name in present:
            log.info("model_evicting", model=name, making_room_for=making_room_for)
        await asyncio.gather(*(self.retire(name, EVICTED) for name in present))

    async def close(self, error: MoorageError) -> None:
        """End every runner, and with `error` every request."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        for ticket in self.scheduler.waiting:
            _refuse(ticket, error)
        for name, berth in self.berths.items():
            self.scheduler.retire(name, "shutdown")
            berth.runner.end(error)
        for task in self._tasks - set(self._departures.values()):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _advance(self) -> None:
        if self._closed:
            return
        now = time.monotonic()
        for decision in self.scheduler.advance(now):
            match decision:
                case Grant(Claim(granted=granted) as claim) if not granted.done():
                    granted.set_result(self.berths[claim.model])
                case Expire(ticket):
                    cause = f"The request waited {self.settings.queue_timeout:g} s for its turn."
                    _refuse(
                        ticket, OverloadedError(cause, "Try again, or raise `queue_timeout`.", retry_after=5)
                    )
                case Abandon():
                    self._stop_load()
                case Load(name):
                    first = next(
                        t for t in self.scheduler.waiting if isinstance(t, Claim) and t.model == name
                    )
                    self._loading = first, self._spawn(self._load(first), first.request_id)
                case Unload(name):
                    self.berths[name].runner.end(
                        UnavailableError(f'Model "{name}" was unloaded.', "Try again.")
                    )
        if self._timer:
            self._timer.cancel()
        wait = min(self.scheduler.next_deadline() - now, 3600)
        self._timer = asyncio.get_running_loop().call_later(wait, self._advance, context=Context())

    def _stop_load(self) -> None:
        if self._loading:
            (claim, task), self._loading = self._loading, None
            log.info("load_stopped", model=claim.model)
            task.cancel()

    async def _load(self, claim: Claim) -> None:
        model, began = claim.resolved, time.monotonic()
        log.info("model_loading", model=model.name, cause=claim.cause)
        try:
            self.backoff.check(model, began)
            berth = await self._loader.load(model, claim.wish, self)
        except Exception as error:
            self._loading = None
            self._load_failed(claim, error)
        else:
            self._loading = None
            self._moor(berth, claim, time.monotonic() - began)

    def _load_failed(self, claim: Claim, error: Exception) -> None:
        """Those who asked for the same fail with it. Another's context or layers may well fit."""
        model = claim.resolved
        if not isinstance(error, MoorageError):
            log.error("load_raised", model=model.name, exc_info=error)
            error = unexpected(error)
        log.error("load_failed", model=model.name, error=str(error), **error.details)
        if isinstance(error, BACKEND_FAILURES):
            self.backoff.crashed(model, error, time.monotonic())
            last_words = "\n".join(str(error.details.get("log", "")).splitlines()[-3:])
            error = MoorageError(
                f'Model "{model.name}" could not be loaded. {error.cause}',
                f"Its last log lines:\n{last_words}" if last_words else error.remedy,
            )
        for ticket in self.scheduler.load_failed(lambda t: isinstance(t, Claim) and t.wish == claim.wish):
            _refuse(ticket, error)
        self._advance()

    def _moor(self, berth: Berth, claim: Claim, seconds: float) -> None:
        model, placement = berth.model, berth.placement
        self.backoff.clear(model.name)
        self.berths[model.name] = berth
        self.scheduler.loaded(slots=model.settings.parallel, keep_alive=0, pinned=False, now=time.monotonic())
        self._departures[model.name] = self._spawn(self._see_off(berth), None)
        log.info(
            "model_loaded",
            model=model.name,
            cause=claim.cause,
            backend=berth.choice.plan.backend,
            gpu_layers=placement.gpu_layers,
            layers=placement.layers,
            context=placement.context,
            pid=berth.runner.pid,
            seconds=round(seconds, 3),
        )
        self._observe(ModelLoaded(model=model.name, cause=claim.cause, placement=placement, seconds=seconds))
        self.keep(model, claim.keep_alive)

    async def _see_off(self, berth: Berth) -> None:
        """Wait for a runner's end, asked for or not, and take it off the books once its memory is free."""
        name = berth.model.name
        error = await berth.runner.ended
        cause = self.scheduler.residents[name].leaving
        if isinstance(error, BACKEND_FAILURES) or cause is None:
            cause = "stalled" if error.code == "child_timeout" else "crashed"
            log.error("runner_lost", model=name, error=error.cause, **error.details)
            self._machine.distrust(berth.choice.plan.backend)
        self.scheduler.retire(name, cause, serve_waiting=False)
        await berth.runner.close(error)
        del self.berths[name], self._departures[name]
        self.scheduler.unloaded(name)
        log.info("model_unloaded", model=name, cause=cause)
        self._observe(ModelUnloaded(model=name, cause=cause))
        self._advance()

    def _spawn(self, work: Coroutine[None, None, None], for_request: str | None) -> asyncio.Task[None]:
        context = Context()
        context.run(request_id.set, for_request)
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _refuse(ticket: Ticket, error: MoorageError) -> None:
    if isinstance(ticket, Claim) and not ticket.granted.done():
        ticket.granted.set_exception(error.event().error())
