"""The `Host` that plugins see, and the life of everything behind it."""

import asyncio
import inspect
import math
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar, cast

from msgspec import structs

from moorage.core.config.loading import Startup
from moorage.core.devices.kernels import with_kernels
from moorage.core.errors import (
    CancelledRequestError,
    MoorageError,
    NotFoundError,
    Problem,
    UnavailableError,
    describe,
    notice,
)
from moorage.core.guards import GUARD_HOOKS
from moorage.core.placement import drafts
from moorage.core.plugins import PLUGIN_FAULTS
from moorage.core.process.child import Child
from moorage.core.progress import reporting
from moorage.core.serving import options
from moorage.core.serving.access import (
    SERVER,
    asking,
    check_revised,
    is_open,
    visible_problems,
    with_aliased_models,
    without_folders,
)
from moorage.core.serving.catalog import Catalog
from moorage.core.serving.identity import same_adapters, same_load
from moorage.core.serving.models import ModelManager
from moorage.core.serving.requests import Preload, RequestHandler
from moorage.core.serving.runtime import Runtime
from moorage.core.serving.streams import EventStream
from moorage.core.types import requests
from moorage.core.types.events import Embeddings, Result, Scores, Tokens
from moorage.core.types.extensions import Route
from moorage.core.types.hardware import Backend, Inventory
from moorage.core.types.host import Probe, Reply, SharedState
from moorage.core.types.models import Model, Progress
from moorage.core.types.placement import Plan
from moorage.core.types.requests import Caller, Request, canonical_name
from moorage.core.types.settings import CacheType, Config
from moorage.core.types.status import Status

_A = TypeVar("_A")
_R = TypeVar("_R")

_CONCURRENT_PLANS = 2  # each is a process that holds memory on every card


class CoreHost:
    """Implements `Host`, which documents the methods that they share. Use it as a context manager."""

    def __init__(self, startup: Startup, *, serving: bool = False, url: str = "") -> None:
        self.startup, self.plugins, self.runtime = startup, startup.plugins, Runtime(startup)
        self.problems: dict[str, list[Problem]] = {}
        """What went wrong with the server itself, by topic, until that is mended."""
        self.routes: Mapping[str, Sequence[Route]] = {}
        self.dropped_lines: Callable[[], int] = int
        self._serving, self.url = serving, url
        self._catalog = Catalog(self, self.runtime)
        self._models = ModelManager(self, self.runtime)
        self._requests = RequestHandler(self, self.runtime, self._catalog, self._models)
        self._tracker, self.revised = self._requests.tracker, self._requests.revised
        self._refresh: asyncio.Task[None] | None = None
        self.has_inventory = False
        self._planning = asyncio.Semaphore(_CONCURRENT_PLANS)

    async def __aenter__(self) -> "CoreHost":
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.runtime.children.close)
            for plugin in reversed(self.plugins.implementers("moorage_lifespan")):
                await stack.enter_async_context(self._lifespan(plugin))
            stack.push_async_callback(self.drain, 0)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def config(self) -> Config:
        return self.runtime.config

    @property
    def shared_state(self) -> SharedState | None:
        return next((shared for _, shared in self.plugins.call_each("moorage_share_state")), None)

    def find_caller(self, key: str) -> Caller | None:
        for plugin in self.plugins.implementers(hook := "moorage_find_caller"):
            with self.plugins.blaming(plugin, hook):
                if caller := self.plugins.call(plugin, hook, host=self, key=key):
                    return with_aliased_models(caller, self.config)
        return Caller(admin=True) if not key and is_open(self.config, self.plugins) else None

    def submit(self, request: Request, caller: Caller) -> EventStream:
        return EventStream(partial(self._requests.handle, request, caller))

    async def ask(self, request: Request, caller: Caller) -> Result:
        return await self._result(request, caller, request.result_type)

    def generate(self, request: requests.GenerateRequest, caller: Caller) -> Reply:
        return cast(Reply, self.submit(request, caller))

    async def embed(self, request: requests.EmbedRequest, caller: Caller) -> Embeddings:
        return await self._result(request, caller, Embeddings)

    async def rerank(self, request: requests.RerankRequest, caller: Caller) -> Scores:
        return await self._result(request, caller, Scores)

    async def count_tokens(self, request: requests.GenerateRequest, caller: Caller) -> Result:
        return await self._result(requests.CountTokensRequest(**structs.asdict(request)), caller, Result)

    async def tokenize(self, model: str, text: str, caller: Caller) -> Sequence[int]:
        return (await self._result(requests.TokenizeRequest(model=model, text=text), caller, Tokens)).tokens

    async def detokenize(self, model: str, tokens: Sequence[int], caller: Caller) -> str:
        request = requests.DetokenizeRequest(model=model, tokens=tuple(tokens))
        return (await self._result(request, caller, Tokens)).text

    async def load(self, request: Request, caller: Caller) -> Result:
        bare = Request(**{name: getattr(request, name) for name in Request.__struct_fields__})
        return await self._result(bare, caller, Result)

    async def unload(self, model: str, caller: Caller) -> Sequence[str]:
        # By its loaded name first: a model that has been removed from the disk can still be stopped.
        loaded = (name for name in self._models.loaded() if canonical_name(name) == canonical_name(model))
        name = next(filter(caller.may_use, loaded), None) or (await self.resolve(model, caller)).name
        if (instance := self._models.loaded().get(name)) is None:
            if caller.admin:
                stopped = CancelledRequestError(f'The load of model "{name}" was stopped.')
                self._models.cancel_pending(name, stopped)
        elif self._catalog.resolver.settings_for(name).keep_alive == math.inf:
            return [f'Model "{name}" stays loaded: the config has keep_alive = "forever" for it.']
        elif not self._models.let_go(instance, name, caller):
            return [
                f'Model "{name}" stays loaded: others are using it, and only an admin may unload it then.'
            ]
        else:
            await self._models.unload(name, "stopped")
        return []

    async def resolve(self, reference: str, caller: Caller) -> Model:
        try:
            return await self._catalog.resolve(reference, caller)
        except NotFoundError:
            model = await asyncio.to_thread(self._catalog.resolver.stand_in_for, reference)
            if model is None or not caller.may_use(model.name):
                raise
            return model

    async def models(self, caller: Caller | None = None) -> Sequence[Model]:
        caller = caller or asking.get()
        models, self.problems["catalog"] = await asyncio.to_thread(self._catalog.resolver.list_models)
        self._models.backoff.keep_only(models)
        return [
            structs.replace(model, problems=without_folders(model.problems, caller))
            for model in models
            if caller.may_use(model.name)
        ]

    async def check_template(self, template: str) -> None:
        await asyncio.to_thread(self.plugins.call_first, "moorage_check_template", template=template)

    def fetch(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        return self._catalog.fetch(reference, caller)

    def prepare(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        return reporting(partial(self._catalog.loadable, reference, caller))

    async def plan(
        self,
        reference: str,
        caller: Caller,
        *,
        context: int | None = None,
        parallel: int | None = None,
        kv_cache: CacheType | None = None,
        held: Mapping[str, int] | None = None,
    ) -> Plan:
        given = {"context": context, "parallel": parallel, "kv_cache": kv_cache}
        with tempfile.TemporaryDirectory(prefix="moorage-plan-") as folder:
            model = await self._catalog.plannable(reference, caller, folder)
            settings = structs.replace(model.settings, **{key: given[key] for key in given if given[key]})
            model = structs.replace(model, settings=settings)
            plan = await self._plan(model, caller, held or {})
        if held is None and drafts.could_use_draft(model, plan):
            with suppress(MoorageError):  # another model's fault must not cost this one its plan
                plan = await self._with_draft_advice(model, plan, caller)
        return without_folders(plan, caller)

    async def inventory(self, *, kernels: bool = False) -> Inventory:
        inventory = await self.runtime.devices.refresh()
        inventory = await with_kernels(self.config, inventory) if kernels else inventory
        return without_folders(inventory, asking.get())

    async def validate(self, backend: Backend) -> Inventory:
        return await self.runtime.devices.try_backend(backend)

    def status(self, caller: Caller | None = None) -> Status:
        caller = caller or asking.get()
        status = Status(
            devices=self.runtime.devices.inventory.devices,
            models=self._models.status(),
            loading=self._models.loading(),
            requests=self._tracker.requests(),
            warnings=tuple(reversed(self._tracker.warnings.values())),
            usage=dict(self._tracker.usage),
            problems=self.all_problems(caller),
            tokens_per_second=self._tracker.tokens_per_second(),
            log_lines_dropped=self.dropped_lines(),
        )
        return without_folders(status.visible_to(caller), caller)

    def all_problems(self, caller: Caller) -> tuple[Problem, ...]:
        """Those of the machine name no model or key, and explain where every caller's models run."""
        problems = [
            *self.plugins.problems,
            *self.startup.problems,
            *(problem for topic in self.problems.values() for problem in topic),
            *self._models.problems(),
        ]
        if lines := self.dropped_lines():
            remedy = "See that whatever takes the server's standard error is running, and has room."
            problems.append(notice("log_lines_dropped", f"The log has lost {lines:,} lines.", remedy))
        machine = self.runtime.devices.inventory.all_problems()
        return without_folders(tuple(dict.fromkeys([*machine, *visible_problems(problems, caller)])), caller)

    def set_problems(self, topic: str, problems: Sequence[Problem]) -> None:
        self.problems[f"plugin {topic}"] = list(problems)

    def cancel(self, request_id: str, caller: Caller) -> bool:
        own = (state for state in self._tracker.active if caller.admin or state.caller.key == caller.key)
        states = [state for state in own if state.caller.request_id == request_id]
        for state in states:
            state.abort(CancelledRequestError("The request was cancelled through the API."))
        return bool(states)

    async def in_child(
        self,
        function: Callable[[Probe, _A], _R],
        argument: _A,
        *,
        seconds: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> _R:
        child = await Child.spawn(self.config)
        try:
            return await child.call(function, argument, seconds=seconds, on_progress=on_progress)
        finally:
            await child.close()

    async def devices_known(self) -> bool:
        """Wait for the first inventory, and say whether it was had. While a fault stands, begin another."""
        refresh = self._refresh
        if not refresh or (refresh.done() and (self.runtime.devices.refresh_due or not self.has_inventory)):
            refresh = self._refresh = self.runtime.spawn(self._read_devices())
        if not self.has_inventory:
            await asyncio.wait([refresh])
        return self.has_inventory

    async def preload(self, name: str) -> None:
        await self._requests.handle(Preload(model=name), SERVER)

    def configure(self, startup: Startup) -> None:
        self.startup = startup
        self.runtime.configure(startup.config)

    def revise(self, request_id: str, caller: Caller | None) -> None:
        """A new config has made `caller` of a request's sender. What is not running yet must suit that."""
        self.revised[request_id] = caller
        for state in self._models.waiting():
            try:
                if state.caller.request_id == request_id:
                    check_revised(caller, state.load.model)
            except MoorageError as error:
                state.abort(error)

    async def unload_changed(self) -> None:
        """Unload the models that the settings in force would load differently, and no others."""
        for pending in self._models.pending():
            model = await self._resolved_again(pending.name)
            if not (model and same_load(model, pending) and same_adapters(model, pending)):
                self._models.cancel_pending(pending.name, None)
        for name, instance in self._models.loaded().items():
            model = await self._resolved_again(name)
            if self._models.loaded().get(name) is not instance:
                continue
            if not (model and instance.serves(model)):
                self._models.unload(name, "config", serve_waiting=False)
            elif model.settings.keep_alive != instance.names[name].model.settings.keep_alive:
                self._models.keep_alive(instance, model, SERVER, self.config.server.default_keep_alive)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give those under way `seconds` to finish, and end the rest with an error."""
        stopping = UnavailableError("The server is shutting down.", "Try again when it is back.")
        self._requests.refusal = stopping
        self.problems["draining"] = [Problem(code="draining", message=stopping.cause, remedy=stopping.remedy)]
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self._tracker.idle.wait()
        for state in self._tracker.active:
            state.abort(stopping)
        self._catalog.fetches.fail(stopping)
        await self._tracker.idle.wait()
        await self._models.close(stopping)
        await self.runtime.cancel_background()

    async def _read_devices(self) -> None:
        try:
            await self.runtime.devices.refresh()
            self.has_inventory, self.problems["devices"] = True, []
        except Exception as error:
            cause = f"The devices could not be read: {describe(error)}."
            remedy = "It is tried again. If this lasts, check the limits on processes, files and memory."
            self.problems["devices"] = [Problem(code="devices_unread", message=cause, remedy=remedy)]

    async def _plan(self, model: Model, caller: Caller, held: Mapping[str, int]) -> Plan:
        load = options.load_request(model, model.settings.options.over(model.options), self.config, caller)
        async with self._planning:
            return await self._models.plan(load, held)

    async def _with_draft_advice(self, model: Model, plan: Plan, caller: Caller) -> Plan:
        """Only one candidate is planned, in the memory that `plan` leaves and with the model's settings."""
        if (draft := drafts.best_draft(model, await self.models(caller))) is None:
            return plan
        placement = plan.placement
        settings = structs.replace(
            model.settings,
            adapters=(),
            context=placement.context,
            gpu_layers=None if placement.gpu_layers else 0,
        )
        with tempfile.TemporaryDirectory(prefix="moorage-plan-") as folder:
            draft = await self._catalog.plannable(draft.name, caller, folder)
            draft = structs.replace(draft, settings=settings, projector=None, adapters=(), draft=None)
            beside = await self._plan(draft, caller, placement.bytes_by_device)
        advice = f"{placement.advice} {drafts.draft_advice(draft.name, plan, beside)}".strip()
        return structs.replace(plan, placement=structs.replace(placement, advice=advice))

    async def _result(self, request: Request, caller: Caller, kind: type[_R]) -> _R:
        outcome = await self._requests.handle(request, caller)
        if not isinstance(outcome, kind):
            cause = f'A plugin answered a "{request.kind}" request with {type(outcome).__name__}.'
            raise MoorageError(cause, f"It must give {kind.__name__}, or pass such requests on.")
        return outcome

    async def _resolved_again(self, name: str) -> Model | None:
        with suppress(MoorageError):
            return await self._catalog.loadable(name, SERVER)
        return None

    @asynccontextmanager
    async def _lifespan(self, plugin: str) -> AsyncIterator[None]:
        """A plugin that cannot start is left out; but a server never runs without one that guards it."""
        hook, stack = "moorage_lifespan", AsyncExitStack()
        try:
            if (life := self.plugins.call(plugin, hook, host=self, serving=self._serving)) is not None:
                life = asynccontextmanager(lambda: life)() if inspect.isasyncgen(life) else life
                self.plugins.states[plugin] = await stack.enter_async_context(life)
        except PLUGIN_FAULTS as error:
            self.plugins.report_exception(plugin, hook, error)
            if self._serving and any(plugin in self.plugins.implementers(guard) for guard in GUARD_HOOKS):
                cause = f'Plugin "{plugin}" guards requests, and could not start: {describe(error)}'
                raise MoorageError(cause) from error
            self.plugins.unregister(plugin)
        try:
            yield
        finally:
            try:
                await stack.aclose()
            except PLUGIN_FAULTS as error:
                self.plugins.report_exception(plugin, hook, error)
