"""One try at a load: read free memory, plan, start, and read the placement back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from msgspec import structs

from moorage.core.devices.matching import environment_for
from moorage.core.errors import CHILD_FAILURES, MoorageError, NoBackendError, OutOfMemoryError
from moorage.core.logs import log
from moorage.core.placement.candidates import allowed_gpus
from moorage.core.placement.plans import LoadPlan, Sizes, memory_cost, placement_mismatch
from moorage.core.placement.session import PlanCache, PlanningSession
from moorage.core.scheduler import choose_victims
from moorage.core.serving.instances import (
    ExternalInstance,
    LoadRequest,
    ModelInstance,
    RunnerInstance,
    load_refusal,
    wanted_cache_bytes,
)
from moorage.core.serving.ram import PROCESS_BYTES
from moorage.core.serving.runner_client import RunnerClient
from moorage.core.serving.runtime import Runtime
from moorage.core.types.events import Warned
from moorage.core.types.hardware import CPU, Device
from moorage.core.types.placement import UNMEASURED, Layout, Plan
from moorage.core.types.units import format_bytes

Evictable = Mapping[str, Sizes]
"""What the loaded models hold, the most expendable first."""

_RETRIES = 3
_NO_PLAN = "Another program serves it, so there is nothing to plan: its memory is known only once it runs."


class Room(NamedTuple):
    """How things stand with the other models."""

    evictable: Evictable
    surplus: Sequence[str]
    """Those that must go however much memory is free."""
    claims: Mapping[str, Mapping[str, float]]
    """By each load that is waiting, the bytes that must stay free for it."""


class Evict(NamedTuple):
    """These, perhaps none, must go before the next try."""

    victims: Sequence[str]


class Defer(NamedTuple):
    """It needs what this model's load has claimed."""

    behind: str


class Launch(NamedTuple):
    """There is room for an external model."""

    devices: Sequence[Device]
    environment: Mapping[str, str]


class Loader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._plans: PlanCache = {}

    async def plan(self, load: LoadRequest, held: Sizes, evictable: Evictable) -> Plan:
        """A plan with `held` taken off free memory; a negative size adds to it."""
        if load.external:
            placement = structs.replace(UNMEASURED, reasons=(_NO_PLAN,))
            return Plan(layout=Layout(context=0), placement=placement, fits=True)
        async with self._session() as session:
            session.may_time = True
            chosen = await self._choose(session, load, held, evictable)
        if not chosen.victims:
            return chosen.plan
        names = dict.fromkeys(
            name if load.caller.may_use(name) else "other models" for name in chosen.victims
        )
        reasons = (
            *chosen.plan.placement.reasons,
            f"To make room, {', '.join(names)} must be unloaded first.",
        )
        return structs.replace(chosen.plan, placement=structs.replace(chosen.plan.placement, reasons=reasons))

    async def try_load(self, load: LoadRequest, room: Room) -> ModelInstance | Evict | Defer | Launch:
        """Call it under the memory lock. Nothing is evicted until the model is known to fit."""
        if load.external:
            return await self._place_external(load, load.external.memory, room)
        async with AsyncExitStack() as undo:
            async with self._session() as session:
                result = await self._load_runner(session, load, room, undo)
            if isinstance(result, ModelInstance):
                undo.pop_all()
            return result

    async def launch(self, load: LoadRequest, launch: Launch) -> ExternalInstance:
        """Start an external model. That may take minutes, so its claim guards its memory, and no lock."""
        assert load.external
        try:
            placement = await load.external.start(*launch)
            if load.settings.placement == "gpu" and not 0 < placement.layers == placement.gpu_layers:
                raise load_refusal(
                    load.model, *placement.reasons, 'To use it as it is, set placement = "auto".'
                )
            return ExternalInstance(load, load.external, placement, self._runtime)
        except BaseException:
            await load.external.close()
            raise

    async def _load_runner(
        self, session: PlanningSession, load: LoadRequest, room: Room, undo: AsyncExitStack
    ) -> ModelInstance | Evict | Defer:
        proved = [(device.id, device.backends) for device in session.inventory.devices]
        if load.suspicion and load.suspicion[0] == proved:
            raise load.suspicion[1]  # the backend passed again, so the fault lies with the model
        chosen = await self._choose(session, load, load.margin, room.evictable)
        if rival := _rival_of(chosen, room):
            claimed = {d.id: d.total_bytes for d in chosen.offered if d.id != CPU and _rival([d], {}, room)}
            best, chosen = chosen, await self._choose(session, load, {**load.margin, **claimed}, {})
            if chosen.merit < best.merit or _rival_of(chosen, room):
                return Defer(rival)
        if not chosen.plan.fits and not chosen.victims:
            raise load_refusal(load.model, *chosen.plan.placement.reasons)
        if victims := chosen.victims or room.surplus:
            freed = (device for name in chosen.victims for device in room.evictable[name])
            load.claim = _claim([*(d.id for d in chosen.devices), *freed], _cost(chosen)[CPU])
            return Evict(victims)
        try:
            return await self._start_runner(session, load, chosen, undo)
        except (OutOfMemoryError, *CHILD_FAILURES) as error:
            if len(load.warnings) >= _RETRIES:
                raise
            self._prepare_retry(load, chosen, error, proved)
            return Evict(())

    async def _start_runner(
        self, session: PlanningSession, load: LoadRequest, chosen: LoadPlan, undo: AsyncExitStack
    ) -> RunnerInstance:
        ram = self._runtime.ram
        ram.measure(session.inventory.devices)
        share = await ram.share_out(_cost(chosen)[CPU] + PROCESS_BYTES, wanted_cache_bytes(load.model))
        child, environment = await session.child_for(chosen)
        runner = RunnerClient(child, _with_cache_of(chosen, share), environment)
        undo.push_async_callback(runner.close)
        measured = await runner.loaded()
        if mismatch := placement_mismatch(chosen.plan.placement, measured.placement):
            log.warning("placement_differs", model=load.model.name, difference=mismatch)
            load.warnings.append(Warned("placement_differs", mismatch))
        instance = RunnerInstance(load, chosen, runner, measured, self._runtime)
        reasons = (*instance.placement.reasons, *(warning.message for warning in load.warnings))
        instance.placement = structs.replace(instance.placement, reasons=reasons)
        if load.settings.placement == "gpu" and instance.placement.gpu_layers < instance.placement.layers:
            raise load_refusal(load.model, *reasons)
        await instance.restore_prefixes()
        return instance

    def _prepare_retry(
        self, load: LoadRequest, chosen: LoadPlan, error: MoorageError, proved: object
    ) -> None:
        backend, sizes = chosen.backend.name, chosen.plan.placement.bytes_by_device
        log.warning(
            "load_retried", model=load.model.name, backend=backend, error=error.cause, **error.details
        )
        # An engine may abort, with those words, where it finds no scratch memory for its first decode.
        out_of_memory = isinstance(error, OutOfMemoryError) or "out of memory" in str(
            error.details.get("log")
        )
        if out_of_memory:
            # No margin at first, as a new reading may explain the failure; then more each time.
            sizes = {device: size for device, size in sizes.items() if device != CPU} or sizes
            load.margin.update({device: size * len(load.warnings) // 8 for device, size in sizes.items()})
        else:
            self._runtime.devices.invalidate(backend)
            load.suspicion = proved, error
        message = (
            f'A load on backend "{backend}" {"ran out of memory" if out_of_memory else "failed"}, so the '
            f"devices were read again and the model was planned anew. {error.cause}"
        )
        load.warnings.append(Warned("load_replanned", message))

    async def _place_external(
        self, load: LoadRequest, need: int | None, room: Room
    ) -> Evict | Defer | Launch:
        if need == 0:
            return Launch((), {})
        inventory = await self._runtime.devices.refresh()
        # It brings its own backend, so a card that none of ours can drive may still serve it.
        gpus = [
            d for d in allowed_gpus(load.model, inventory, proved=False) if d.wanted and d.kind != "remote"
        ]
        devices, ram = [*(d for d in inventory.devices if d.id == CPU), *gpus], 0 if gpus else need or 0
        if rival := _rival(devices, {CPU: ram}, room):
            return Defer(rival)
        load.claim = _claim((gpu.id for gpu in gpus), ram)
        reclaimable = 0 if gpus else self._runtime.ram.cached_bytes
        if victims := _make_room(load, need, gpus or devices, room.evictable, reclaimable) or room.surplus:
            return Evict(victims)
        self._runtime.ram.measure(inventory.devices)
        await self._runtime.ram.share_out(ram)
        return Launch(devices, environment_for(gpus, inventory.devices))

    def _session(self) -> PlanningSession:
        return PlanningSession(self._runtime.children, self._runtime.devices, self._plans)

    async def _choose(
        self, session: PlanningSession, load: LoadRequest, held: Sizes, evictable: Evictable
    ) -> LoadPlan:
        model = structs.replace(load.model, settings=load.settings)
        held = {**held, CPU: held.get(CPU, 0) + PROCESS_BYTES - self._runtime.ram.cached_bytes}
        try:
            return await session.choose(model, load.context, held, evictable)
        except NoBackendError as error:
            remedy = f"{error.remedy} {self._runtime.plugins.inactive()}".strip()
            raise NoBackendError(error.cause, remedy) from error


def _claim(devices: Iterable[str], ram: int) -> dict[str, float]:
    return dict.fromkeys(devices, math.inf) | {CPU: ram}


def _cost(chosen: LoadPlan) -> Sizes:
    return memory_cost(chosen.plan.placement.bytes_by_device, chosen.offered)


def _rival(devices: Sequence[Device], cost: Sizes, room: Room) -> str | None:
    """The load that would be left short, if `cost` were taken from these devices."""
    left = {device.id: device.free_bytes - cost.get(device.id, 0) for device in devices}
    short = (name for name, claim in room.claims.items() if any(left.get(d, n) < n for d, n in claim.items()))
    return next(short, None)


def _rival_of(chosen: LoadPlan, room: Room) -> str | None:
    """A plan that is not wholly on GPUs might be, once the cards that it was offered are unclaimed."""
    placement = chosen.plan.placement
    whole = chosen.plan.fits and placement.gpu_layers == placement.layers and not placement.cpu_experts
    return _rival(chosen.devices if whole else chosen.offered, _cost(chosen), room)


def _make_room(
    load: LoadRequest, need: int | None, devices: list[Device], evictable: Evictable, reclaimable: int
) -> list[str]:
    """The models to evict for an external one. If its size is unknown, it gets its cards to itself."""
    ids = {device.id for device in devices}
    holders = {
        name: {"all": sum(sizes.get(device, 0) for device in ids)}
        for name, sizes in evictable.items()
        if ids & sizes.keys()
    }
    if need is None:
        return [] if CPU in ids else list(holders)
    free = reclaimable + sum(device.free_bytes for device in devices)
    if need > (most := free + sum(held["all"] for held in holders.values())):
        sizes = f"It needs {format_bytes(need)}, and at most {format_bytes(most)} can be freed"
        raise load_refusal(load.model, f"{sizes} on {', '.join(sorted(ids))}.")
    return choose_victims({"all": need}, {"all": free}, holders)


def _with_cache_of(chosen: LoadPlan, share: int) -> LoadPlan:
    settings = structs.replace(chosen.model.settings, prefix_cache_ram=share)
    return structs.replace(chosen, model=structs.replace(chosen.model, settings=settings))
