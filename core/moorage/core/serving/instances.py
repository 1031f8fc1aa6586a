"""A load, and what it makes: a model in a runner of ours, or one that a plugin has opened."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from moorage.core import logits
from moorage.core.errors import MoorageError, OutOfMemoryError, Problem, UnavailableError, locate
from moorage.core.logs import log
from moorage.core.placement.plans import LoadPlan, annotated, memory_cost
from moorage.core.runner.protocol import (
    FIRST_NAME,
    AddName,
    Answered,
    DryRun,
    Generate,
    LimitCache,
    Measured,
    MovePrefixes,
    Occupancy,
    Outgrown,
    RemoveName,
    Resize,
)
from moorage.core.scheduler import ScheduledModel
from moorage.core.serving.containment import Relay, StalledError
from moorage.core.serving.identity import is_rewritten, same_adapters, same_definition, same_load
from moorage.core.serving.names import LoadedName
from moorage.core.serving.pace import Pace
from moorage.core.serving.prefix_folders import PrefixFolder
from moorage.core.serving.runner_client import RunnerClient
from moorage.core.serving.runtime import Runtime
from moorage.core.serving.streams import Emit, Outcome
from moorage.core.types.events import Finished, Warned
from moorage.core.types.external import ExternalModel
from moorage.core.types.hardware import CPU
from moorage.core.types.models import Model
from moorage.core.types.placement import Placement
from moorage.core.types.requests import Caller, GenerateRequest, Request
from moorage.core.types.settings import ModelSettings
from moorage.core.types.status import ContextResized

_STALL_NOTICE_SECONDS = 10
_CONTEXT_STEP = 256
_SAVE_SECONDS = 30
_EXTERNAL_STALL_TIMEOUTS = 10
"""A long prompt is read in silence. A runner that only burns CPU time gets as long."""


@dataclass
class LoadRequest:
    """One load, from the request that needs it to its last try. Equal ones ask for the same."""

    model: Model
    settings: ModelSettings
    """The model's, with the request's options where the config is silent."""
    context: int | None
    caller: Caller = field(compare=False)
    cause: str = field(default="request", compare=False)
    keep_alive: float | None = field(default=None, compare=False)
    key: str = field(default="", compare=False)
    """What the scheduler knows its instance by."""
    external: ExternalModel | None = field(default=None, compare=False)
    warnings: list[Warned] = field(default_factory=list, compare=False)
    """For the requests that wait for it."""
    margin: Counter[str] = field(default_factory=Counter, compare=False)
    """Bytes to leave free, after a try that ran out of memory."""
    last_failure: tuple[object, MoorageError] | None = field(default=None, compare=False)
    """After a try that crashed: which backends had passed validation, and the error."""
    claim: dict[str, float] | None = field(default=None, compare=False)
    """Once it waits for room or for a program: the bytes that are to be its, which on a GPU are all."""

    @property
    def holds_memory(self) -> bool:
        return self.external is None or self.external.memory != 0

    def check_policy(self, measured: Placement) -> None:
        if self.settings.placement == "gpu" and not 0 < measured.layers == measured.gpu_layers:
            raise load_refusal(self.model, *measured.reasons, 'To use it as it is, set placement = "auto".')


class ModelInstance(ScheduledModel, ABC):
    """A loaded model. Its `name` is its load's key, and `names` has those by which requests know it."""

    pid: int
    ended: asyncio.Future[MoorageError]
    """Why it serves no more."""
    cached_bytes = wanted_cache_bytes = 0
    """The host RAM that its cached prefixes take, and the most that they may."""
    swaps_adapters = False
    occupancy = Occupancy()
    _fallback_remedy = "`moorage plan {}` shows what would put it wholly on GPUs."

    def __init__(self, load: LoadRequest, placement: Placement) -> None:
        super().__init__(load.key, load.model.settings.parallel)
        self.load = load
        self.model = load.model
        self.names = {load.model.name: LoadedName(load.model)}
        """Never empty."""
        self.leases: dict[object, Model] = {}
        """The model of each request that it is serving."""
        self.placement = placement
        """The one measurement that every report is made from."""

    @property
    def label(self) -> str:
        """The name that stands for it in the log."""
        return next(iter(self.names))

    @property
    def expires(self) -> float:
        return max(each.expires for each in self.names.values())

    def serves(self, model: Model) -> bool:
        return same_load(self.model, model) and (self.swaps_adapters or same_adapters(self.model, model))

    def is_outdated_by(self, model: Model) -> bool:
        """Of a model that it does not serve: whether that is to replace it, as no other name needs it."""
        known = self.names.get(model.name)
        return known is not None and (len(self.names) == 1 or is_rewritten(known.model, model))

    async def prepare(self, model: Model) -> bool:
        """Get ready to serve a name. Return False if its adapters do not fit."""
        return True

    def free_unused(self) -> None:
        """Free what it holds for names that have gone or changed, once their requests have ended."""

    @abstractmethod
    async def serve(self, request: Request, model: Model, caller: Caller, emit: Emit) -> Outcome: ...

    async def limit_cache(self, size: int) -> None:
        """Return once its cached prefixes take no more than `size`."""

    async def save_prefixes(self, *, in_memory: bool) -> None:
        """Keep what it has cached for its next load. Called before an orderly `stop`."""

    @abstractmethod
    def stop(self, error: MoorageError) -> None:
        """Set `ended`. Whoever waits for that then calls `close`."""

    @abstractmethod
    async def close(self) -> None:
        """Wait until its memory is free."""

    @abstractmethod
    def warnings(self, name: str) -> Iterator[Warned]:
        """What each of its replies must say."""

    def problems(self, name: str) -> Iterator[Problem]:
        for warning in (warning for warning in self.warnings(name) if warning.code == "cpu_fallback"):
            remedy = self._fallback_remedy.format(name)
            yield Problem(code=warning.code, message=warning.message, remedy=remedy)


class ExternalInstance(ModelInstance):
    _fallback_remedy = "Check that the program that serves {} is built for these GPUs, and told to use them."

    def __init__(
        self, load: LoadRequest, external: ExternalModel, placement: Placement, runtime: Runtime
    ) -> None:
        super().__init__(load, placement)
        self.pid, self.ended, self._external = external.pid, asyncio.Future(), external
        self._runtime = runtime
        self._relays: set[Relay] = set()
        self._watcher = asyncio.create_task(self._watch())

    def serves(self, model: Model) -> bool:
        """Its plugin was given the whole model, once."""
        before = self.model
        is_same = (before.name, before.digest, before.template) == (model.name, model.digest, model.template)
        tables = [(each.settings.source, each.settings.template) for each in (before, model)]
        return is_same and tables[0] == tables[1] and super().serves(model)

    async def serve(self, request: Request, model: Model, caller: Caller, emit: Emit) -> Outcome:
        if isinstance(request, GenerateRequest) and request.takes_slot:
            plugins = self._runtime.plugins
            for warning in logits.skip_processors(
                plugins, plugins.implementers(logits.HOOK), request, self.model
            ):
                emit(warning)
        seconds = _EXTERNAL_STALL_TIMEOUTS * self._runtime.config.server.stall_timeout
        self._relays.add(relay := Relay(emit, seconds))
        try:
            outcome = await relay.run(self._external.serve(request, caller))
        except StalledError:
            cause = f'Model "{model.name}" stopped answering: it sent nothing for {seconds:g} s.'
            raise UnavailableError(cause, "If it is only slow, raise `stall_timeout`.") from None
        finally:
            self._relays.remove(relay)
        assert outcome
        return outcome

    def stop(self, error: MoorageError) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            for relay in self._relays:
                relay.stop(error)

    async def close(self) -> None:
        self._watcher.cancel()
        await self._external.close()

    def warnings(self, name: str) -> Iterator[Warned]:
        return iter(self._external.warnings)

    def problems(self, name: str) -> Iterator[Problem]:
        yield from super().problems(name)
        yield from self._external.problems

    async def _watch(self) -> None:
        try:
            self.stop(await self._external.wait())
        except Exception as error:
            self.stop(MoorageError(locate(error)))


class RunnerInstance(ModelInstance):
    def __init__(
        self, load: LoadRequest, plan: LoadPlan, runner: RunnerClient, measured: Measured, runtime: Runtime
    ) -> None:
        super().__init__(load, annotated(measured.placement, plan.backend.name, plan.plan.placement))
        self.pid, self.ended, self.plan = runner.pid, runner.ended, plan
        self._runner, self._runtime, self._engine_warnings = runner, runtime, measured.warnings
        self._resizing, self._naming = asyncio.Lock(), asyncio.Lock()
        self.swaps_adapters = measured.swaps_adapters
        self._prepared, self._name_numbers = {FIRST_NAME: load.model}, count(FIRST_NAME + 1)
        """The names that the runner is ready to serve, by their numbers there."""
        self._folder = PrefixFolder(runtime.config.home, load.model.name, load.key)
        self._pace = Pace(self.placement.tokens_per_second or measured.tokens_per_second)
        self._begun = self._replying = 0
        self.background_slots = measured.background_slots
        self._resizes_live, self._saves_prefixes = measured.resizes_live, measured.saves_prefixes
        self.grows = plan.shape.has_kv_cache or measured.generates
        """Whether a larger context would let it take more. An encoder's is its longest input."""
        self._cache_limit = plan.model.settings.prefix_cache_ram
        self.wanted_cache_bytes = wanted_cache_bytes(load.model) if measured.saves_prefixes else 0
        runner.on_occupancy = partial(setattr, self, "occupancy")
        runner.on_cached = partial(setattr, self, "cached_bytes")
        runner.on_outgrown = lambda needed: runtime.spawn(self._grow_for_replies(needed))

    @property
    def max_context(self) -> int:
        """How far the context may grow."""
        fixed = self.model.settings.context is not None or not self.grows
        return max(self.placement.context, 0 if fixed else self.plan.shape.trained_context)

    async def prepare(self, model: Model) -> bool:
        if self._number_of(model) is None:  # Like a load, this outlives its caller.
            return await asyncio.shield(self._runtime.spawn(self._add_name(model)))
        return True

    def free_unused(self) -> None:
        for number, model in self._idle_names():
            if not (model.name in self.names and same_definition(self.names[model.name].model, model)):
                self._remove_name(number)

    async def serve(self, request: Request, model: Model, caller: Caller, emit: Emit) -> Outcome:
        name = self._number_of(model)
        assert name is not None
        if type(request) is not GenerateRequest:
            return await self._runner.submit(request, name, caller.priority, emit)
        self._begun, self._replying = self._begun + 1, self._replying + 1
        alone = self._begun if self._replying == 1 else None
        try:
            outcome = await self._generate(request, name, caller, emit)
        finally:
            self._replying -= 1
        if alone == self._begun and isinstance(outcome, Finished):
            self._pace.add(outcome.usage)
        return outcome

    async def _generate(self, request: GenerateRequest, name: int, caller: Caller, emit: Emit) -> Outcome:
        processors = logits.plugin_tables(self._runtime.plugins, self._runtime.config)
        task = Generate(
            request, caller.key, self.max_context, processors=processors, priority=caller.priority
        )
        while isinstance(outcome := await self._runner.generate(task, name, emit), Outgrown):
            if not await self.resize(outcome.context, "prompt", caller):
                message = f"The context stays at {self.placement.context:,}: no memory is free for more."
                emit(Warned("context_not_grown", message))
            task = structs.replace(task, may_refuse=False)  # grown or not, it must now make do
        return outcome

    def _number_of(self, model: Model) -> int | None:
        return next((number for number, each in self._prepared.items() if same_definition(each, model)), None)

    def _idle_names(self) -> list[tuple[int, Model]]:
        busy = list(self.leases.values())
        prepared = self._prepared.items()
        return [(n, model) for n, model in prepared if not any(same_definition(model, each) for each in busy)]

    async def _add_name(self, model: Model) -> bool:
        takes_memory = self.swaps_adapters and self._new_adapter_bytes(model)
        async with self._runtime.memory if takes_memory else nullcontext(), self._naming:
            if self._number_of(model) is not None:
                return True
            if takes_memory and not await self._make_room(self._new_adapter_bytes(model)):
                await asyncio.gather(*(self._remove_name(number) for number, _ in self._idle_names()))
                if not await self._make_room(self._new_adapter_bytes(model)):
                    return False
            number = next(self._name_numbers)
            await self._change_names(AddName(number, model))
            self._prepared[number] = model
        await asyncio.to_thread(self._folder.adopt, model.name)
        return True

    def _remove_name(self, number: int) -> asyncio.Task[None]:
        async def remove() -> None:
            with suppress(MoorageError):  # it has ended, and so holds nothing
                await self._change_names(RemoveName(number))

        del self._prepared[number]
        return self._runtime.spawn(remove())

    async def _change_names(self, task: AddName | RemoveName) -> None:
        self.placement = annotated(await self._runner.measure(task), self.plan.backend.name, self.placement)

    def _new_adapter_bytes(self, model: Model) -> int:
        loaded = {stamp for each in self._prepared.values() for stamp in each.adapter_stamps}
        files = zip(model.all_adapters, model.adapter_stamps, strict=True)
        with suppress(OSError):  # the engine says what is wrong with it
            return sum(Path(adapter.path).stat().st_size for adapter, stamp in files if stamp not in loaded)
        return 0

    async def _make_room(self, size: int) -> bool:
        """For adapters, which lie beside the layers. They may take half of what a plan keeps in reserve."""
        devices, ram = await self._runtime.devices.read(self.plan.devices), self._runtime.ram
        ram.measure(devices)
        sizes = {use.id: size * use.layers // self.placement.layers for use in self.placement.devices}
        need = memory_cost(sizes, devices, self.model.settings.reserve // 2)
        if any(need.get(d.id, 0) > d.free_bytes + ram.cached_bytes * (d.id == CPU) for d in devices):
            return False
        await ram.share_out(need[CPU])
        return True

    async def limit_cache(self, size: int) -> None:
        if size != self._cache_limit:
            shrinks, self._cache_limit = size < self._cache_limit, size
            done = self._runtime.spawn(self._send_limit(size))
            if shrinks:  # one that has stalled adds nothing to its cache, and must not hold up every load
                await asyncio.wait([done], timeout=_SAVE_SECONDS)

    async def _send_limit(self, size: int) -> None:
        with suppress(MoorageError):  # it has ended, and so holds nothing
            await self._runner.measure(LimitCache(size))

    async def restore_prefixes(self) -> None:
        await asyncio.to_thread(self._folder.adopt, self.model.name)
        with self._runtime.ram.parked.taking(self.model.name, self.name) as memory:
            await self._move_prefixes("restore", memory)

    async def save_prefixes(self, *, in_memory: bool) -> None:
        room = self.wanted_cache_bytes if in_memory else 0
        with self._runtime.ram.parked.filling(self.model.name, room, self.name) as memory:
            await self._move_prefixes("save", memory)
        self._folder.mark()

    async def _move_prefixes(self, direction: Literal["save", "restore"], memory: str | None) -> None:
        """A failure costs only the time to compute them again."""
        if self._saves_prefixes:
            try:
                async with asyncio.timeout(_SAVE_SECONDS):
                    await self._runner.measure(MovePrefixes(direction, memory, str(self._folder.path)))
            except (MoorageError, TimeoutError) as error:
                log.warning("prefixes_lost", model=self.label, direction=direction, error=repr(error))

    def stop(self, error: MoorageError) -> None:
        self._runner.stop(error)

    async def close(self) -> None:
        await self._runner.close()

    def warnings(self, name: str) -> Iterator[Warned]:
        placement = self.placement
        if on_cpu := placement.layers - placement.gpu_layers:
            part = f"{on_cpu} of its {placement.layers} layers"
        elif placement.cpu_experts and self.model.settings.cpu_experts is None:
            part = f"the experts of {placement.cpu_experts} layers"
        else:
            part = "its vision projector" if self.plan.plan.layout.projector == CPU else ""
        if part and self.plan.gpus_expected:
            summary = f'Model "{name}" runs {part} on the CPU.'
            yield Warned("cpu_fallback", " ".join([summary, *placement.reasons]))
        for problem in dict.fromkeys(kernel.problem for kernel in placement.kernels if kernel.problem):
            yield Warned(problem.code, problem.message)
        yield from self._engine_warnings

    def problems(self, name: str) -> Iterator[Problem]:
        yield from super().problems(name)
        yield from (kernel.problem for kernel in self.placement.kernels if kernel.problem)
        yield from self._pace.problems(name, self.placement)
        timeout = self._runner.stall_timeout
        if self._runner.silent_seconds >= min(_STALL_NOTICE_SECONDS, timeout / 2):
            yield Problem(
                code="runner_stalled",
                message=f'The runner of "{name}" (pid {self.pid}) makes no progress.',
                remedy=f"It is replaced once that has lasted {timeout:g} s (`stall_timeout`).",
            )

    async def resize(self, needed: int, cause: str, caller: Caller) -> bool:
        """Rebuild the context beside the weights, and say whether it now holds `needed`.

        An engine may have to wait for its running replies. That lasts `queue_timeout` at most, ends if the
        caller leaves, and holds up no other model. The resize itself outlives its caller, as a load does.
        """
        async with self._resizing:
            if self.placement.context < needed:
                async with aclosing(self._contexts_that_fit(needed, cause)) as contexts:
                    worth_waiting = await anext(contexts, None)
                if worth_waiting:
                    async with self._between_replies(self._runtime.config.server.queue_timeout):
                        await asyncio.shield(self._rebuild(needed, cause, caller))
        return self.placement.context >= needed

    async def _grow_for_replies(self, needed: int) -> None:
        try:
            with suppress(MoorageError):  # the runner has ended, or a probe failed: the replies make do
                await self.resize(needed, "reply", Caller(request_id=""))
        finally:
            with suppress(MoorageError):
                await self._runner.measure(Answered())

    def _between_replies(self, seconds: float) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self._resizes_live else self._runner.paused(seconds)

    async def _rebuild(self, needed: int, cause: str, caller: Caller) -> None:
        origin = origin_of(caller)
        contexts = self._contexts_that_fit(needed, cause)
        async with self._between_replies(math.inf), self._runtime.memory, aclosing(contexts):
            async for context, more_ram in contexts:
                with suppress(OutOfMemoryError):
                    await self._runtime.ram.share_out(more_ram)
                    before, measured = self.placement, await self._runner.measure(Resize(context))
                    self.placement = annotated(measured, self.plan.backend.name, before)
                    facts: dict[str, Any] = {"model": self.label, "cause": cause}
                    log.info("context_resized", **facts, before=before.context, context=context)
                    self._runtime.observe(ContextResized(**facts, placement=self.placement, **origin))
                    break
            await self._runtime.ram.share_out()

    async def _contexts_that_fit(self, needed: int, cause: str) -> AsyncGenerator[tuple[int, int], None]:
        """Each with the RAM that it takes beyond the present one's.

        A prompt or a reply gets a power of two if it can, so that it seldom asks again.
        """
        ample = min(1 << (needed - 1).bit_length(), self.max_context)
        snug = min(-(-needed // _CONTEXT_STEP) * _CONTEXT_STEP, self.max_context)
        devices = await self._runtime.devices.read(self.plan.devices)
        held = memory_cost(self.placement.bytes_by_device, devices)
        room = {device.id: device.free_bytes + held.get(device.id, 0) for device in devices}
        self._runtime.ram.measure(devices)
        room[CPU] += self._runtime.ram.cached_bytes
        copies = self._running_bytes(needed, cause)
        for context in dict.fromkeys([snug] if cause == "num_ctx" else [ample, snug]):
            sizes = (await self._runner.measure(DryRun(context))).bytes_by_device
            need = memory_cost(sizes, devices, self.model.settings.reserve)
            need[CPU] += copies
            if context > self.placement.context and all(size <= room.get(d, 0) for d, size in need.items()):
                yield context, need[CPU] - held[CPU]

    def _running_bytes(self, needed: int, cause: str) -> int:
        """The most that the running replies take in RAM, where they wait while the context is rebuilt."""
        if not self._resizes_live or self._replying <= (cause == "prompt"):
            return 0
        kv_bytes, context = sum(use.kv_bytes for use in self.placement.devices), self.placement.context
        return kv_bytes * needed // context if cause == "reply" else kv_bytes


def wanted_cache_bytes(model: Model) -> int:
    return model.settings.prefix_cache_ram if model.settings.prefix_cache else 0


def origin_of(caller: Caller) -> dict[str, Any]:
    """What an observation says of the request behind some work that starts now."""
    return {
        "request_id": caller.request_id,
        "traceparent": caller.traceparent,
        "started_at": datetime.now(UTC),
    }


def load_refusal(model: Model, *reasons: str) -> UnavailableError:
    under = ' under placement = "gpu"' if model.settings.placement == "gpu" else ""
    return UnavailableError(f'Model "{model.name}" cannot be loaded{under}.', " ".join(reasons))
