"""The `Host` that plugins see, and the life of everything behind it."""

import asyncio
import math
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

from msgspec import structs

from moorage.core.children.pool import Children
from moorage.core.config.loading import Startup
from moorage.core.errors import CancelledRequestError, MoorageError, NotFoundError, Problem, UnavailableError
from moorage.core.inventory.machine import Machine
from moorage.core.logs import log
from moorage.core.runner import messages
from moorage.core.service.activity import Activity
from moorage.core.service.berth import Berth, same_load
from moorage.core.service.catalog import Catalog, canonical
from moorage.core.service.fetching import Fetches
from moorage.core.service.fleet import Fleet, RecalledError
from moorage.core.service.growth import Growth
from moorage.core.service.inference import Inference
from moorage.core.service.loader import Loader
from moorage.core.service.reply import ReplyStream
from moorage.core.service.wishes import wish_for
from moorage.core.types.events import Embeddings, Result, Scores
from moorage.core.types.hardware import Backend, Inventory
from moorage.core.types.host import Probe
from moorage.core.types.models import Model, Progress
from moorage.core.types.options import Options
from moorage.core.types.placement import Plan
from moorage.core.types.requests import Caller, EmbedRequest, GenerateRequest, Request, RerankRequest
from moorage.core.types.settings import CacheType, Config
from moorage.core.types.status import LoadedStatus, ModelLoaded, ModelUnloaded, Observation, Status

_A = TypeVar("_A")
_R = TypeVar("_R")
_SERVER = Caller(request_id="server", client="moorage")
_CONCURRENT_PLANS = 2  # each is a process that holds memory on every card
_FAR_FUTURE = 100 * 365 * 86400


class Service:
    """Implements `Host`, which documents the methods that they share. Use it as a context manager."""

    def __init__(self, startup: Startup) -> None:
        config, self.registry = startup.config, startup.registry
        self.startup = startup
        self.children = Children(config)
        self.machine = Machine(config, self.children, self.registry)
        self.activity = Activity(self._observe)
        self.problems: dict[str, list[Problem]] = {}
        """What went wrong with the server itself, by topic, until that is mended."""
        self._catalog = Catalog(config, self.registry)
        self._loader = Loader(self.machine, self.children, self.registry)
        self._fleet = Fleet(config.server, self.machine, self._loader, self._observe)
        growth = Growth(self.machine, self._loader.memory, self._observe)
        self._inference = Inference(config.limits, self._fleet, growth, self.activity, self.resolve)
        self._fetches = Fetches()
        self._failed_preloads: dict[str, Problem] = {}
        self._first_look: asyncio.Future[Inventory] | None = None
        self._later_look: asyncio.Future[Inventory] | None = None
        self._planning = asyncio.Semaphore(_CONCURRENT_PLANS)

    async def __aenter__(self) -> "Service":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.drain(0)
        for look in filter(None, (self._first_look, self._later_look)):
            look.cancel()
            await asyncio.wait([look])
        await self.children.close()

    @property
    def config(self) -> Config:
        return self.startup.config

    def generate(self, request: GenerateRequest, caller: Caller) -> ReplyStream:
        return ReplyStream(partial(self._inference.generate, request, caller))

    async def embed(self, request: EmbedRequest, caller: Caller) -> Embeddings:
        return await self._inference.pool(request, caller, Embeddings)

    async def rerank(self, request: RerankRequest, caller: Caller) -> Scores:
        return await self._inference.pool(request, caller, Scores)

    async def count_tokens(self, request: GenerateRequest, caller: Caller) -> Result:
        return await self._inference.count_tokens(request, caller)

    async def tokenize(self, model: str, text: str, caller: Caller) -> Sequence[int]:
        return (await self._inference.ask(model, caller, messages.Tokenize(text), messages.Tokenized)).tokens

    async def detokenize(self, model: str, tokens: Sequence[int], caller: Caller) -> str:
        task = messages.Detokenize(tuple(tokens))
        return (await self._inference.ask(model, caller, task, messages.Detokenized)).text

    async def load(self, request: Request, caller: Caller) -> Result:
        return await self._inference.load(request, caller)

    async def unload(self, model: str, caller: Caller) -> Sequence[str]:
        # By its loaded name first: a model that has been removed from the disk can still be stopped.
        name = next((name for name in self._fleet.berths if canonical(name) == canonical(model)), None)
        name = name or (await self.resolve(model, caller)).name
        if name not in self._fleet.berths:
            if caller.admin:
                self._fleet.recall(name, CancelledRequestError(f'The load of model "{name}" was stopped.'))
            return []
        if self._catalog.settings_for(name).keep_alive == math.inf:
            return [f'Model "{name}" stays loaded: the config has keep_alive = "forever" for it.']
        await self._fleet.retire(name, "stopped")
        return []

    async def resolve(self, reference: str, caller: Caller) -> Model:
        return await asyncio.to_thread(self._catalog.resolve, reference, allow_paths=caller.local)

    async def models(self) -> Sequence[Model]:
        models, self.problems["catalog"] = await asyncio.to_thread(self._catalog.models)
        self._fleet.backoff.keep_only(models)
        return models

    def fetch(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        source = self._catalog.source_of(reference)

        def start() -> AsyncIterator[Progress]:
            steps: AsyncIterator[Progress] | None = self.registry.first(
                "moorage_fetch_model", host=self, reference=source, allowed_hosts=self._allowed_hosts(caller)
            )
            if steps is None:
                missing = self.registry.missing("moorage_fetch_model", f'fetch "{source}"')
                raise NotFoundError(missing.cause, f"Check its spelling. {missing.remedy}")
            return steps

        return self._fetches.join(f"{caller.local} {canonical(source)}", start)

    async def plan(
        self,
        reference: str,
        caller: Caller,
        *,
        context: int | None = None,
        parallel: int | None = None,
        kv_cache: CacheType | None = None,
    ) -> Plan:
        with tempfile.TemporaryDirectory(prefix="moorage-plan-") as folder:
            model = await self._resolve_or_preview(reference, caller, folder)
            given = {"context": context, "parallel": parallel, "kv_cache": kv_cache}
            settings = structs.replace(
                model.settings, **{key: value for key, value in given.items() if value}
            )
            async with self._planning:
                return await self._fleet.plan(
                    wish_for(structs.replace(model, settings=settings), Options(), self.config.server)
                )

    async def plan_preloads(self, freed: Mapping[str, int]) -> dict[str, Plan]:
        """Plan the preloaded models in their order, each in what the earlier ones leave, plus `freed`."""
        plans: dict[str, Plan] = {}
        held = Counter({device: -size for device, size in freed.items()})
        for name in self._preloads():
            wish = wish_for(await self.resolve(name, _SERVER), Options(), self.config.server)
            plans[name] = plan = await self._loader.plan(wish, {}, held)
            held.update(plan.placement.bytes_by_device if plan.fits else {})
        return plans

    async def inventory(self) -> Inventory:
        return await self.machine.refresh()

    async def surveyed(self) -> None:
        """Wait until the machine has been looked at once. While a fault stands, begin another look."""
        self._first_look = self._first_look or asyncio.ensure_future(self.machine.refresh())
        await asyncio.shield(self._first_look)
        if self.machine.due_another_look and (self._later_look is None or self._later_look.done()):
            self._later_look = asyncio.ensure_future(self.machine.refresh())

    def cancel(self, request_id: str, caller: Caller) -> bool:
        own = (visit for visit in self.activity.visits if caller.admin or visit.caller.key == caller.key)
        visits = [visit for visit in own if visit.caller.request_id == request_id]
        for visit in visits:
            visit.interrupt(CancelledRequestError("The request was cancelled through the API."))
        return bool(visits)

    async def validate(self, backend: Backend) -> Inventory:
        return await self.machine.trial(backend)

    def status(self) -> Status:
        berths = self._fleet.berths.values()
        problems = [
            *self.machine.current.all_problems(),
            *self.registry.problems,
            *self.startup.problems,
            *(problem for topic in self.problems.values() for problem in topic),
            *self._failed_preloads.values(),
            *self._fleet.backoff.problems(),
            *(problem for berth in berths for problem in berth.problems()),
        ]
        return Status(
            devices=self.machine.current.devices,
            models=tuple(self._describe(berth) for berth in berths if not berth.runner.ended.done()),
            requests=self.activity.requests(),
            warnings=self.activity.recent_warnings(),
            usage=dict(self.activity.usage),
            problems=tuple(dict.fromkeys(problems)),
            tokens_per_second=self.activity.tokens_per_second(),
        )

    async def in_child(
        self,
        function: Callable[[Probe, _A], _R],
        argument: _A,
        *,
        seconds: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> _R:
        return await self.children.call(function, argument, seconds=seconds, on_progress=on_progress)

    async def preload(self) -> None:
        """Load what the config wants loaded. A model that fails is a problem, and costs no other."""
        self._failed_preloads.clear()
        for name in self._preloads():
            try:
                await self._inference.load(Request(model=name), _SERVER, "preload")
            except MoorageError as error:
                log.error("preload_failed", model=name, error=str(error))
                problem = Problem(code="preload_failed", message=error.cause, remedy=error.remedy)
                self._failed_preloads[canonical(name)] = problem

    async def reconfigure(self, startup: Startup) -> None:
        """Put new settings in force, unloading only the models that they change."""
        config = startup.config
        self.startup = startup
        self.children.config = self.machine.config = config
        self._fleet.settings, self._inference.limits = config.server, config.limits
        self._catalog = Catalog(config, self.registry)
        for expected in self._fleet.expected():
            model = await self._resolve_if_present(expected.name)
            if model is None or not same_load(model, expected):
                self._fleet.recall(expected.name, RecalledError("The config has changed."))
        for name, berth in list(self._fleet.berths.items()):
            model = await self._resolve_if_present(name)
            if model is None or not berth.serves(model):
                self._fleet.replace(berth, "config")
            elif model.settings.keep_alive != berth.model.settings.keep_alive:
                berth.model = model
                self._fleet.keep(model, config.server.default_keep_alive)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give those under way `seconds` to finish, and end the rest with an error."""
        stopping = UnavailableError("The server is shutting down.", "Try again when it is back.")
        self._inference.closed = stopping
        self.problems["draining"] = [Problem(code="draining", message=stopping.cause, remedy=stopping.remedy)]
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self.activity.idle.wait()
        for visit in self.activity.visits:
            visit.interrupt(stopping)
        self._fetches.fail(stopping)
        await self.activity.idle.wait()
        await self._fleet.close(stopping)

    async def _resolve_if_present(self, name: str) -> Model | None:
        with suppress(MoorageError):
            return await self.resolve(name, _SERVER)
        return None

    async def _resolve_or_preview(self, reference: str, caller: Caller, folder: str) -> Model:
        try:
            return await self.resolve(reference, caller)
        except NotFoundError:
            preview = self.registry.first(
                "moorage_preview_model",
                host=self,
                reference=self._catalog.source_of(reference),
                allowed_hosts=self._allowed_hosts(caller),
                folder=folder,
            )
            if preview is None:
                raise
        model: Model = await preview
        return structs.replace(model, settings=self._catalog.settings_for(reference))

    def _allowed_hosts(self, caller: Caller) -> Sequence[str] | None:
        return None if caller.local else self.config.server.pull_hosts

    def _preloads(self) -> list[str]:
        return [name for name, settings in self.config.models.items() if settings.preload]

    def _describe(self, berth: Berth) -> LoadedStatus:
        model, scheduler = berth.model, self._fleet.scheduler
        resident = scheduler.residents[model.name]
        left = resident.keep_alive if resident.leases else resident.expires - time.monotonic()
        return LoadedStatus(
            name=model.name,
            digest=model.digest,
            details=model.details,
            pid=berth.runner.pid,
            placement=berth.placement,
            expires_at=datetime.now(UTC) + timedelta(seconds=left) if left < _FAR_FUTURE else None,
            running=len(resident.leases),
            waiting=sum(ticket.model == model.name for ticket in scheduler.waiting),
        )

    def _observe(self, event: Observation) -> None:
        if isinstance(event, ModelLoaded):
            self._failed_preloads.pop(canonical(event.model), None)
        elif isinstance(event, ModelUnloaded) and event.cause != "shutdown":
            self.children.hasten_spare()
        for _ in self.registry.each("moorage_observe", event=event):
            pass
