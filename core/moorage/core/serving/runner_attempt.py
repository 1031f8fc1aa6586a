"""Plans a model for a runner, starts that, and reads the placement back."""

from contextlib import AsyncExitStack

from msgspec import structs

from moorage.core.errors import CHILD_FAILURES, MoorageError, NoBackendError, OutOfMemoryError
from moorage.core.logs import log
from moorage.core.placement.plans import LoadPlan, Sizes, memory_cost, placement_mismatch
from moorage.core.placement.session import PlanningSession
from moorage.core.serving.attempts import Evictable, Retry, Room, claim
from moorage.core.serving.instances import (
    LoadRequest,
    RunnerInstance,
    load_refusal,
    wanted_cache_bytes,
)
from moorage.core.serving.ram import PROCESS_BYTES
from moorage.core.serving.runner_client import RunnerClient
from moorage.core.serving.runtime import Runtime
from moorage.core.types.events import Warned
from moorage.core.types.hardware import CPU

_RETRIES = 3


class RunnerAttempt:
    _chosen: LoadPlan

    def __init__(self, load: LoadRequest, runtime: Runtime, session: PlanningSession) -> None:
        self._load, self._runtime, self._session = load, runtime, session
        self._proved = [(device.id, device.backends) for device in session.inventory.devices]

    async def choose(self, held: Sizes, evictable: Evictable) -> LoadPlan:
        load, session = self._load, self._session
        model = structs.replace(load.model, settings=load.settings)
        held = {**held, CPU: held.get(CPU, 0) + PROCESS_BYTES - self._runtime.ram.cached_bytes}
        try:
            return await session.choose(model, load.context, held, evictable)
        except NoBackendError as error:
            remedy = f"{error.remedy} {self._runtime.plugins.inactive()}".strip()
            raise NoBackendError(error.cause, remedy) from error

    async def place(self, room: Room) -> Retry | None:
        load = self._load
        if load.last_failure and load.last_failure[0] == self._proved:
            raise load.last_failure[1]  # the backend passed again, so the fault lies with the model
        chosen = await self.choose(load.margin, room.evictable)
        if behind := _conflicting_load(chosen, room):
            gpus = (device for device in chosen.offered if device.id != CPU)
            claimed = {gpu.id: gpu.total_bytes for gpu in gpus if room.conflicting_load([gpu], {})}
            best, chosen = chosen, await self.choose({**load.margin, **claimed}, {})
            if chosen.merit < best.merit or _conflicting_load(chosen, room):
                return Retry(behind=behind)
        if not chosen.plan.fits and not chosen.victims:
            raise load_refusal(load.model, *chosen.plan.placement.reasons)
        if victims := chosen.victims or room.surplus:
            freed = (device for name in chosen.victims for device in room.evictable[name])
            load.claim = claim([*(d.id for d in chosen.devices), *freed], _cost(chosen)[CPU])
            return Retry(evict=victims)
        self._chosen = chosen
        return None

    async def start(self, undo: AsyncExitStack) -> RunnerInstance | Retry:
        try:
            return await self._start(undo)
        except (OutOfMemoryError, *CHILD_FAILURES) as error:
            if len(self._load.warnings) >= _RETRIES:
                raise
            self._prepare_retry(error)
            return Retry()

    async def _start(self, undo: AsyncExitStack) -> RunnerInstance:
        load, session, chosen = self._load, self._session, self._chosen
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
        load.check_policy(instance.placement)
        await instance.restore_prefixes()
        return instance

    def _prepare_retry(self, error: MoorageError) -> None:
        load, chosen = self._load, self._chosen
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
            load.last_failure = self._proved, error
        cause = error.cause.replace(f' of model "{load.model.name}"', "")  # its other names are told too
        message = (
            f'A load on backend "{backend}" {"ran out of memory" if out_of_memory else "failed"}, so the '
            f"devices were read again and the model was planned anew. {cause}"
        )
        load.warnings.append(Warned("load_replanned", message))


def _cost(chosen: LoadPlan) -> Sizes:
    return memory_cost(chosen.plan.placement.bytes_by_device, chosen.offered)


def _conflicting_load(chosen: LoadPlan, room: Room) -> str | None:
    """A plan that is not wholly on GPUs might be, once the cards that it was offered are unclaimed."""
    placement = chosen.plan.placement
    whole = chosen.plan.fits and placement.gpu_layers == placement.layers and not placement.cpu_experts
    return room.conflicting_load(chosen.devices if whole else chosen.offered, _cost(chosen))


def _with_cache_of(chosen: LoadPlan, share: int) -> LoadPlan:
    settings = structs.replace(chosen.model.settings, prefix_cache_ram=share)
    return structs.replace(chosen, model=structs.replace(chosen.model, settings=settings))
