"""The loaded models: carries out the scheduler's decisions, and hands out leases."""

import asyncio
import dataclasses
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import Context
from datetime import UTC, datetime, timedelta
from typing import cast

from msgspec import structs

from moorage.core.errors import (
    CHILD_FAILURES,
    MoorageError,
    OverloadedError,
    Problem,
    UnavailableError,
    unexpected,
)
from moorage.core.logs import log
from moorage.core.placement.plans import Sizes, with_contexts
from moorage.core.process.child import with_log_tail
from moorage.core.scheduler import Admit, CancelLoad, Expire, Load, Preempt, Scheduler, Unload
from moorage.core.serving.access import keep_alives_after
from moorage.core.serving.attempts import Evictable, Retry, Room
from moorage.core.serving.backoff import CrashBackoff
from moorage.core.serving.identity import load_key, same_adapters
from moorage.core.serving.instances import (
    LoadRequest,
    ModelInstance,
    RunnerInstance,
    load_refusal,
    origin_of,
)
from moorage.core.serving.loader import Loader
from moorage.core.serving.names import LoadedName, renaming
from moorage.core.serving.runtime import Runtime
from moorage.core.serving.tracker import RequestState
from moorage.core.types.events import Warned
from moorage.core.types.external import ExternalModel
from moorage.core.types.host import Host
from moorage.core.types.models import Model
from moorage.core.types.placement import Plan
from moorage.core.types.requests import Caller
from moorage.core.types.status import LoadedStatus, LoadingStatus, ModelLoaded, ModelUnloaded

_FAR_FUTURE = 100 * 365 * 86400


class ModelManager:
    """The scheduler knows a load and its instance by a key, which all names for the same weights share."""

    def __init__(self, host: Host, runtime: Runtime) -> None:
        self._host, self._runtime, self._loader = host, runtime, Loader(runtime)
        self._scheduler: Scheduler[RequestState, ModelInstance] = Scheduler()
        self.instances = self._scheduler.models
        runtime.ram.holders = self.instances
        self.backoff = CrashBackoff()
        self._loading: dict[str, tuple[LoadRequest, asyncio.Task[None]]] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        """Loads that have yet to give their memory back."""
        self._replaced: dict[str, LoadedName] = {}
        """The names of instances that a request had to reload, for their successors to take over."""
        self._reapers: dict[str, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        runtime.devices.held = lambda: sum(
            (Counter(each.placement.bytes_by_device) for each in self.instances.values()), Counter[str]()
        )
        self._closed = False

    @asynccontextmanager
    async def lease(self, state: RequestState) -> AsyncIterator[ModelInstance | None]:
        """Wait for the model and a slot, which are held until the block ends. None: resolve it again."""
        load, model, instance = state.load, state.load.model, None
        state.deadline = time.monotonic() + self._runtime.config.server.queue_timeout
        state.admitted = asyncio.Future()
        for each in self._holders(model.name):
            if not _is_due_to(each, model):
                self._drop_name(each, model.name, "changed")
        if not (key := self._present_key(model)):
            load.external = self._open_external(model)
        self._submit(state, key or self._new_key(load))
        try:
            self._step()
            if (admitted := await state.admitted) and _is_due_to(admitted, model):
                instance, admitted.leases[state] = admitted, model
            with renaming((instance or load).model.name, model.name):
                yield instance
        finally:
            self._scheduler.release(state, now := time.monotonic())
            if instance:
                del instance.leases[state]
                if model.name in instance.names:
                    instance.names[model.name].last_used = now
                instance.free_unused()
            self._step()

    async def reload_reason(
        self, instance: ModelInstance, load: LoadRequest, num_ctx: int | None
    ) -> str | None:
        """Why a request needs another instance than this. None if it will do, as it is or resized."""
        if not instance.serves(load.model):
            return "changed"
        if not isinstance(instance, RunnerInstance):
            return None
        placement, wanted = instance.placement, load.settings.gpu_layers
        held_back = instance.load.settings.gpu_layers == placement.gpu_layers < placement.layers
        has_gpus = any(d.usable and d.kind != "cpu" for d in self._runtime.devices.inventory.devices)
        if held_back and has_gpus and (wanted is None or wanted > placement.gpu_layers):
            return "num_gpu"
        needed = min(num_ctx or 0, instance.max_context)
        if not await instance.prepare(load.model):
            reason, context = "adapters", load.context
        elif needed <= placement.context or await instance.resize(needed, "num_ctx", load.caller):
            return None
        else:
            reason, context = "num_ctx", needed
        plan = await self.plan(dataclasses.replace(load, context=context), {})
        if not plan.fits:  # keep what is loaded: a reload would only lose it
            raise load_refusal(load.model, *plan.placement.reasons)
        return reason

    async def plan(self, load: LoadRequest, held: Sizes) -> Plan:
        """Where a model would go if it were loaded afresh, in place of its present instance if it has one."""
        load.external = self._open_external(load.model)
        key = self._present_key(load.model) or self._new_key(load)
        own = self.instances[key].placement.bytes_by_device if key in self.instances else {}
        own = with_contexts(own, self._runtime.devices.inventory.devices)
        others = {
            next(filter(load.caller.may_use, each.names), each.label): each.placement.bytes_by_device
            for each in self._scheduler.evictable()
            if each.name != key
        }
        return await self._loader.plan(
            load, {d: held.get(d, 0) - own.get(d, 0) for d in {*held, *own}}, others
        )

    def use(self, instance: ModelInstance, load: LoadRequest) -> list[Warned]:
        """Have an instance keep a request's name, as the request defines it and for as long as it asks."""
        model, known = load.model, instance.names.get(load.model.name)
        if known is None:
            self._add_name(instance, self._replaced.pop(model.name, LoadedName(model)), load.caller)
        is_retrained = known and not same_adapters(known.model, model)
        self.keep_alive(instance, model, load.caller, load.keep_alive)
        said = "The model's adapters were reloaded: its files or its settings had changed."
        return [Warned("model_reloaded", said)] if is_retrained else []

    def keep_alive(self, instance: ModelInstance, model: Model, caller: Caller, asked: float | None) -> None:
        """Apply a request's `keep_alive`. The config overrides it, and naming none shortens nothing."""
        known, default = instance.names[model.name], self._runtime.config.server.default_keep_alive
        known.model, known.keep_alives = model, keep_alives_after(known.keep_alives, caller, asked, default)
        self._step()

    def let_go(self, instance: ModelInstance, name: str, caller: Caller) -> bool:
        """Drop the caller's wish that a model stay loaded, and return whether nobody else has one."""
        if not any(keep_alives_after(instance.names[name].keep_alives, caller, 0, 0).values()):
            return True
        self.keep_alive(instance, instance.names[name].model, caller, 0)
        return False

    def unload(self, name: str, cause: str, *, serve_waiting: bool = True) -> asyncio.Future[object]:
        """Unload a model once its work is done; or only forget its name, if another has the same weights.

        The result is ready when it has gone.
        """
        leaving = []
        self._replaced.pop(name, None)
        for instance in self._holders(name):
            if len(instance.names) > 1:
                self._drop_name(instance, name, cause)
            else:
                self._scheduler.retire(instance.name, cause, serve_waiting=serve_waiting)
                leaving.append(asyncio.shield(self._reapers[instance.name]))
        self._step()
        return asyncio.ensure_future(asyncio.gather(*leaving))

    def replace(self, instance: ModelInstance, cause: str) -> None:
        """Have an instance make way for a new one."""
        self._replaced |= instance.names
        if self.instances.get(instance.name) is instance:
            self._scheduler.retire(instance.name, cause, serve_waiting=False)
            self._step()

    def loaded(self) -> dict[str, ModelInstance]:
        """By each name that is loaded."""
        return {name: instance for instance in self.instances.values() for name in instance.names}

    def waiting(self) -> list[RequestState]:
        return self._scheduler.waiting()

    def pending(self) -> list[Model]:
        """The models that are being loaded, reloaded or waited for, as they were resolved."""
        loads = [*(load for load, _ in self._loading.values()), *(s.load for s in self._scheduler.waiting())]
        models = [*(each.model for each in self._replaced.values()), *(load.model for load in loads)]
        return list({model.name: model for model in models}.values())

    def cancel_pending(self, name: str, error: MoorageError | None) -> None:
        """End any load of a model. Its waiting requests fail with `error`, or with none resolve it again."""
        self._replaced.pop(name, None)
        for state in (state for state in self._scheduler.waiting() if state.name == name):
            self._scheduler.release(state, time.monotonic())
            _refuse(state, error)
        for key in [key for key, (load, _) in self._loading.items() if load.model.name == name]:
            self._scheduler.load_failed(key, lambda _: False)
            self._cancel_load(key)
        self._step()

    def status(self) -> tuple[LoadedStatus, ...]:
        running = (each for each in self.instances.values() if not each.ended.done())
        return tuple(status for each in running for status in self._describe(each))

    def loading(self) -> tuple[LoadingStatus, ...]:
        return tuple(
            LoadingStatus(
                name=name,
                stage="evicting"
                if load.victims & self.instances.keys()
                else "starting"
                if load.non_blocking
                else "loading",
                seconds=round(time.monotonic() - load.began, 3),
                waiting=waiting,
            )
            for key, load in self._scheduler.loads.items()
            for name, waiting in ({self._label(key): 0} | self._waiting_by_name(key)).items()
        )

    def problems(self) -> list[Problem]:
        loaded = self.loaded().items()
        own = (structs.replace(p, model=name) for name, each in loaded for p in each.problems(name))
        return [*self.backoff.problems(), *own]

    async def close(self, error: MoorageError) -> None:
        """Unload every model, and load no more."""
        self._closed = True
        for name in list(self._loading):
            self._cancel_load(name)
        self._runtime.ram.parked.trim(0)
        saves = (each.save_prefixes(in_memory=False) for each in self.instances.values())
        await asyncio.gather(*saves, return_exceptions=True)
        for name, instance in self.instances.items():
            self._scheduler.retire(name, "shutdown")
            instance.stop(error)
        await asyncio.gather(*self._reapers.values(), *self._cancelled, return_exceptions=True)

    def _holders(self, name: str) -> list[ModelInstance]:
        return [instance for instance in self.instances.values() if name in instance.names]

    def _present_key(self, model: Model) -> str | None:
        """Of the instance or the load that has the model's name, if its requests belong there."""
        held = (instance.name for instance in self._holders(model.name) if _is_due_to(instance, model))
        loading = (key for key, (load, _) in self._loading.items() if load.model.name == model.name)
        return next(held, None) or next(loading, None)

    def _new_key(self, load: LoadRequest) -> str:
        if load.external:
            return f"external {load.model.name}"
        shared, apart = load_key(load.model), load_key(load.model, with_adapters=True)
        is_taken = shared in self.instances and not self.instances[shared].serves(load.model)
        return apart if is_taken or apart in self.instances else shared

    def _submit(self, state: RequestState, key: str) -> None:
        most = self._runtime.config.server.max_queue
        state.model, state.load.key, state.needs_memory = key, key, state.load.holds_memory
        if refused := self._scheduler.submit(state, most):
            cause = f"The queue is full: {most} requests are waiting."
            _refuse(refused, OverloadedError(cause, "Try again soon, or raise `max_queue`.", retry_after=1))

    def _label(self, key: str) -> str:
        """The name that stands for a load or an instance in the log. It is empty once that has ended."""
        if key in self._loading:
            return self._loading[key][0].model.name
        return self.instances[key].label if key in self.instances else ""

    def _waiting_by_name(self, key: str) -> Counter[str]:
        return Counter(state.name for state in self._scheduler.waiting(key))

    def _add_name(self, instance: ModelInstance, known: LoadedName, caller: Caller) -> None:
        name, facts = known.model.name, {"placement": instance.placement, "seconds": 0, **origin_of(caller)}
        instance.names[name] = known
        log.info("model_shared", model=name, shared_with=instance.label, pid=instance.pid)
        self._runtime.observe(ModelLoaded(model=name, cause="shared", **facts))

    def _drop_name(self, instance: ModelInstance, name: str, cause: str) -> None:
        del instance.names[name]
        instance.free_unused()
        log.info("model_released", model=name, cause=cause, shared_with=instance.label)
        self._runtime.observe(ModelUnloaded(model=name, cause=cause))

    def _expire_names(self, now: float) -> float:
        """Drop the idle names that have had their time, but no last one. Return when the next will have."""
        soonest = math.inf
        for instance in (each for each in self.instances.values() if len(each.names) > 1):
            busy = {state.name for state in cast(set[RequestState], instance.running)}
            for name, known in sorted(instance.names.items(), key=lambda item: item[1].expires):
                if known.expires > now:
                    soonest = min(soonest, known.expires)
                elif name not in busy and len(instance.names) > 1:
                    self._drop_name(instance, name, "idle")
        return soonest

    def _step(self) -> None:
        """Carry out what the scheduler decides. Called after every change, and at its next deadline."""
        if self._timer:
            self._timer.cancel()
        if self._closed:
            return
        now, settings = time.monotonic(), self._runtime.config.server
        for instance in self.instances.values():
            instance.pinned = any(each.pinned for each in instance.names.values())
        for decision in self._scheduler.schedule(now):
            match decision:
                case Admit(state) if not state.admitted.done():
                    state.admitted.set_result(self.instances[state.model])
                case Expire(state):
                    cause = f"The request waited {settings.queue_timeout:g} s for its turn."
                    remedy = "Try again, or raise `queue_timeout`."
                    _refuse(state, OverloadedError(cause, remedy, retry_after=5))
                case Preempt(state):
                    cause = "There is no room for the model beside another that is in use."
                    state.abort(
                        OverloadedError(cause, "It has to wait until that one is idle.", retry_after=5)
                    )
                case CancelLoad(name):
                    self._cancel_load(name)
                case Load(name):
                    loads = [state.load for state in self._scheduler.waiting(name)]
                    # One that forced a reload goes first: another's plan might not suit it either.
                    load = min(loads, key=lambda each: each.cause in ("request", "preload"))
                    self._loading[name] = load, self._runtime.spawn(self._load(load), load.caller.request_id)
                case Unload(name):
                    self._runtime.spawn(_unload(self.instances[name]))
        wait = min(self._scheduler.next_deadline() - now, self._expire_names(now) - now, 3600)
        self._timer = asyncio.get_running_loop().call_later(wait, self._step, context=Context())

    async def _load(self, load: LoadRequest) -> None:
        name, began, origin = load.model.name, time.monotonic(), origin_of(load.caller)
        log.info("model_loading", model=name, cause=load.cause)
        try:
            self.backoff.check(load.model, began)
            load.external, load.claim = load.external or self._open_external(load.model), None
            result: ModelInstance | Retry | Exception = await self._make_room_and_start(load)
        except Exception as error:
            result = error
        if asyncio.current_task() in self._cancelled:  # just as it ended, or a plugin swallowed that
            if isinstance(result, ModelInstance):
                await result.close()
            return
        del self._loading[load.key]
        if isinstance(result, ModelInstance):
            facts = {"placement": result.placement, "seconds": time.monotonic() - began, **origin}
            self._register(result, ModelLoaded(model=name, cause=load.cause, **facts))
        elif isinstance(result, Retry):
            assert result.behind
            log.info("load_deferred", model=name, behind=self._label(result.behind))
            self._scheduler.defer(load.key, result.behind)
        else:
            self._load_failed(load, result)
        self._step()

    async def _make_room_and_start(self, load: LoadRequest) -> ModelInstance | Retry:
        """A `Retry` that it returns names the load to wait behind."""
        key, lock = load.key, AsyncExitStack()

        async def unlock() -> None:
            await lock.aclose()
            self._scheduler.loads[key].non_blocking = True
            self._step()

        while True:
            if load.holds_memory and self._cancelled:
                await asyncio.wait(self._cancelled)
            async with lock:
                await lock.enter_async_context(self._runtime.memory if load.holds_memory else nullcontext())
                room = self._room(load)
                result = room if isinstance(room, Retry) else await self._loader.try_load(load, room, unlock)
            if isinstance(result, ModelInstance) or result.behind:
                return result
            await self._evict([victim for victim in result.evict if victim in self.instances], key)

    def _open_external(self, model: Model) -> ExternalModel | None:
        plugins, hook = self._runtime.plugins, "moorage_open_model"
        opened = (plugins.call(p, hook, host=self._host, model=model) for p in plugins.implementers(hook))
        return next((external for external in opened if external is not None), None)

    def _evictable(self) -> Evictable:
        return {instance.name: instance.placement.bytes_by_device for instance in self._scheduler.evictable()}

    def _room(self, load: LoadRequest) -> Room | Retry:
        """A claim counts towards `max_loaded_models`; a model that holds no memory here does not."""
        evictable, claims = self._evictable(), {}
        for name, (other, _) in self._loading.items():
            if other is not load and other.claim is not None:
                freed = [evictable.get(victim, {}) for victim in self._scheduler.loads[name].victims]
                claims[name] = {
                    d: max(n - sum(f.get(d, 0) for f in freed), 0) for d, n in other.claim.items()
                }
        limit = self._runtime.config.server.max_loaded_models
        holders = [name for name, each in self.instances.items() if each.load.holds_memory]
        if not limit or not load.holds_memory or (excess := len(holders) + len(claims) + 1 - limit) <= 0:
            return Room(evictable, (), claims)
        spare = [name for name in evictable if name in holders]
        if claims and (excess > len(spare) or any(self.instances[name].unload_cause for name in spare)):
            return Retry(behind=next(iter(claims)))
        if excess > len(spare):
            cause = f"`max_loaded_models` is {limit}, and the loaded models are pinned."
            raise UnavailableError(cause, 'Raise it, or take `keep_alive = "forever"` off one of them.')
        return Room(evictable, spare[:excess], claims)

    async def _evict(self, names: Sequence[str], making_room_for: str) -> None:
        self._scheduler.evict(names, making_room_for)
        self._step()
        for name in names if making_room_for in self._loading else ():  # the scheduler may have refused
            log.info("model_evicting", model=self._label(name), making_room_for=self._label(making_room_for))
        if names:
            await asyncio.wait([self._reapers[name] for name in names])

    def _register(self, instance: ModelInstance, event: ModelLoaded) -> None:
        placement, load, name = instance.placement, instance.load, event.model
        self.backoff.clear(name)
        self._scheduler.loaded(instance, time.monotonic())
        self._reapers[instance.name] = asyncio.create_task(self._reap(instance), context=Context())
        log.info(
            "model_loaded",
            model=name,
            cause=event.cause,
            backend=instance.plan.backend.name if isinstance(instance, RunnerInstance) else None,
            gpu_layers=placement.gpu_layers,
            layers=placement.layers,
            context=placement.context,
            pid=instance.pid,
            seconds=round(event.seconds, 3),
        )
        self._runtime.observe(event)
        if earlier := self._replaced.pop(name, None):
            instance.names[name].keep_alives = earlier.keep_alives
        for known in [each for each in self._replaced.values() if instance.serves(each.model)]:
            self._add_name(instance, self._replaced.pop(known.model.name), load.caller)
        self.keep_alive(instance, load.model, load.caller, load.keep_alive)

    async def _reap(self, instance: ModelInstance) -> None:
        """Wait for an instance's end, asked for or not, and take it off the books once its memory is free."""
        name, cause = instance.name, "crashed"
        try:
            try:
                cause = self._cause_of_end(instance, await instance.ended)
            finally:
                self._scheduler.retire(name, cause, serve_waiting=False)
                await instance.close()
        except Exception:  # a plugin's fault must not keep the name taken for ever
            log.exception("unload_raised", model=instance.label)
        del self._reapers[name]
        self._scheduler.unloaded(name)
        for state in () if instance.load.external else self._scheduler.waiting(name):
            if not instance.serves(state.load.model):  # It waited for this one to make way.
                self._scheduler.release(state, time.monotonic())
                self._submit(state, self._new_key(state.load))
        for each in instance.names:
            log.info("model_unloaded", model=each, cause=cause)
            self._runtime.observe(ModelUnloaded(model=each, cause=cause))
        if not self._closed:
            self._runtime.children.hasten_spare()
            self._runtime.spawn(self._share_ram())
        self._step()

    async def _share_ram(self) -> None:
        """Give the caches what a model has left, or what was set aside for one that did not load."""
        async with self._runtime.memory:
            await self._runtime.ram.share_out()

    def _cause_of_end(self, instance: ModelInstance, error: MoorageError) -> str:
        if instance.unload_cause and not isinstance(error, CHILD_FAILURES):
            return instance.unload_cause
        log.error("runner_lost", model=instance.label, error=error.cause, **error.details)
        if isinstance(instance, RunnerInstance):
            self._runtime.devices.invalidate(instance.plan.backend.name)
        return "stalled" if error.code == "child_timeout" else "crashed"

    def _cancel_load(self, name: str) -> None:
        load, task = self._loading.pop(name)
        log.info("load_stopped", model=load.model.name)
        self._cancelled.add(task)
        task.add_done_callback(self._cancelled.discard)
        task.cancel()

    def _load_failed(self, load: LoadRequest, error: Exception) -> None:
        """Those who asked for the same fail with it. Another's context or layers may well fit."""
        model = load.model
        if not isinstance(error, MoorageError):
            log.error("load_raised", model=model.name, exc_info=error)
            error = unexpected(error)
        log.error("load_failed", model=model.name, error=str(error), **error.details)
        if isinstance(error, CHILD_FAILURES):
            cause = with_log_tail(error)
            self.backoff.crashed(model, cause, time.monotonic())
            error = MoorageError(f'Model "{model.name}" could not be loaded. {cause}', error.remedy)
        for state in self._scheduler.load_failed(load.key, lambda state: state.load == load):
            _refuse(state, error)
        self._replaced.pop(model.name, None)
        self._runtime.on_load_failed(model.name)
        self._runtime.spawn(self._share_ram())

    def _describe(self, instance: ModelInstance) -> Iterator[LoadedStatus]:
        running = Counter(state.name for state in cast(set[RequestState], instance.running))
        waiting, names = self._waiting_by_name(instance.name), tuple(instance.names)
        for at, (name, known) in enumerate(instance.names.items()):
            left = known.keep_alive if running[name] else known.expires - time.monotonic()
            yield LoadedStatus(
                name=name,
                digest=known.model.digest,
                details=known.model.details,
                pid=instance.pid,
                placement=instance.placement,
                expires_at=datetime.now(UTC) + timedelta(seconds=left) if left < _FAR_FUTURE else None,
                running=running[name],
                waiting=waiting[name],
                kv_cache_tokens=instance.occupancy.kv_cache_tokens,
                paused=instance.occupancy.paused,
                shared_with=names[:at],
            )


def _is_due_to(instance: ModelInstance, model: Model) -> bool:
    """Whether a request for the model belongs with this instance: to run on it, or to have it replaced."""
    return instance.serves(model) or instance.is_outdated_by(model)


async def _unload(instance: ModelInstance) -> None:
    try:
        await instance.save_prefixes(in_memory=True)
    finally:
        instance.stop(UnavailableError(f'Model "{instance.model.name}" was unloaded.', "Try again."))


def _refuse(state: RequestState, error: MoorageError | None) -> None:
    if state.admitted.done():
        return
    if error:
        state.admitted.set_exception(error.event().error())  # a copy, as each gets a traceback of its own
    else:
        state.admitted.set_result(None)
