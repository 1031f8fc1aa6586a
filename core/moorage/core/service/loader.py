"""One load, from reading free memory to reading the placement back, with its second tries."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import structs

from moorage.core.children.pool import Children
from moorage.core.errors import MoorageError, NoBackendError, OutOfMemoryError, UnavailableError
from moorage.core.inventory.machine import Machine
from moorage.core.logs import log
from moorage.core.placing.checks import departure, draw
from moorage.core.placing.choice import Choice, Sizes, choose
from moorage.core.placing.probes import BACKEND_FAILURES, PlanCache, Probes, Wish
from moorage.core.registry import Registry
from moorage.core.runner.messages import Order
from moorage.core.service.berth import Berth
from moorage.core.service.remote import RemoteRunner
from moorage.core.types.events import Warned
from moorage.core.types.hardware import CPU, Inventory
from moorage.core.types.models import Model
from moorage.core.types.placement import Placement, Plan

_RETRIES = 3


class Neighbours(Protocol):
    """The other loaded models, as a load sees them."""

    def evictable(self) -> Mapping[str, Sizes]: ...

    def surplus(self) -> Sequence[str]:
        """Those that must go for one more model to be allowed, however much memory there is."""
        ...

    async def evict(self, names: Sequence[str], making_room_for: str) -> None: ...


class Loader:
    def __init__(self, machine: Machine, children: Children, registry: Registry) -> None:
        self._registry = registry
        self._machine = machine
        self._children = children
        self._plans = PlanCache()
        self.memory = asyncio.Lock()
        """Held from reading free memory until it is allocated, so that no byte is promised twice."""

    async def plan(self, wish: Wish, evictable: Mapping[str, Sizes], held: Sizes) -> Plan:
        """A plan with `held` taken off free memory; a negative size adds to it."""
        async with Probes(self._children, self._plans, self._machine) as probes:
            return (await self._choose(probes, wish, held, evictable)).plan

    async def load(self, model: Model, wish: Wish, neighbours: Neighbours) -> Berth:
        """Load `model` as `wish` has it, evicting what must go only once it is known to fit."""
        margin: Counter[str] = Counter()
        setbacks: list[Warned] = []
        doubted: tuple[object, MoorageError] | None = None
        while True:
            async with self.memory, Probes(self._children, self._plans, self._machine) as probes:
                if doubted and doubted[0] == _verdicts(probes.inventory):
                    raise doubted[1]  # the backend passed again, so the fault lies with the model
                choice = await self._choose(probes, wish, margin, neighbours.evictable())
                if not choice.plan.fits:
                    raise refusal(model, choice.plan.placement.reasons)
                victims = choice.victims or neighbours.surplus()
                try:
                    if not victims:
                        return await self._start(probes, model, wish, choice, setbacks)
                except (OutOfMemoryError, *BACKEND_FAILURES) as error:
                    setbacks.append(_setback(model, choice, error))
                    if len(setbacks) > _RETRIES:
                        raise
                    if isinstance(error, OutOfMemoryError):
                        margin.update(_margin(choice.plan.placement, len(setbacks)))
                    else:
                        self._machine.distrust(choice.plan.backend)
                        doubted = _verdicts(probes.inventory), error
            await neighbours.evict(victims, model.name)

    async def _choose(
        self, probes: Probes, wish: Wish, held: Sizes, evictable: Mapping[str, Sizes]
    ) -> Choice:
        taken = draw(held, probes.inventory.devices)
        free = {d.id: max(d.free_bytes - taken.get(d.id, 0), 0) for d in probes.inventory.devices}
        try:
            return await choose(probes, wish, free, evictable)
        except NoBackendError as error:
            raise NoBackendError(
                error.cause, f"{error.remedy} {self._registry.absentees()}".strip()
            ) from error
        finally:
            for backend, fault in probes.suspects.items():
                log.warning("planning_failed", backend=backend, error=str(fault), **fault.details)
                self._machine.distrust(backend)

    async def _start(
        self, probes: Probes, model: Model, wish: Wish, choice: Choice, setbacks: Sequence[Warned]
    ) -> Berth:
        plan = choice.plan
        order = Order(
            model=_with_bounded_cache(wish.model, choice),
            backend=choice.candidate.backend,
            devices=choice.devices,
            layout=plan.layout,
        )
        child, environment = await probes.runner_for(order)
        child.begin("moorage.core.runner.main", "host_model", order, environment)
        runner = RemoteRunner(child, order)
        try:
            measured = await runner.loaded()
            warnings = [*setbacks]
            if difference := departure(plan.placement, measured):
                log.warning("placement_differs", model=model.name, difference=difference)
                warnings.append(Warned("placement_differs", difference))
            reasons = (*plan.placement.reasons, *(warning.message for warning in warnings))
            if model.settings.placement == "gpu" and measured.gpu_layers < measured.layers:
                raise refusal(model, reasons)
        except BaseException:
            await runner.close(UnavailableError("The load was given up."))
            raise
        berth = Berth(
            model, wish, choice, runner, structs.replace(plan.placement, reasons=reasons), (*warnings,)
        )
        berth.record(measured)
        return berth


def _with_bounded_cache(model: Model, choice: Choice) -> Model:
    """No plan counts the prefix cache's RAM, which fills slowly; so it gets half of what the plan leaves."""
    free = next(device.free_bytes for device in choice.devices if device.id == CPU)
    left = max(free - draw(choice.plan.placement.bytes_by_device, choice.devices)[CPU], 0)
    settings = structs.replace(
        model.settings, prefix_cache_ram=min(model.settings.prefix_cache_ram, left // 2)
    )
    return structs.replace(model, settings=settings)


def _verdicts(inventory: Inventory) -> object:
    return [(device.id, device.backends) for device in inventory.devices]


def _margin(placement: Placement, failures: int) -> dict[str, int]:
    """More to leave free: none at first, as a new reading may explain the failure; then more each time."""
    on_gpus = {use.id: use.total_bytes for use in placement.devices if use.id != CPU}
    sizes = on_gpus or placement.bytes_by_device
    return {device: size * (failures - 1) // 8 for device, size in sizes.items()}


def _setback(model: Model, choice: Choice, error: MoorageError) -> Warned:
    log.warning(
        "load_retried", model=model.name, backend=choice.plan.backend, error=error.cause, **error.details
    )
    what = "ran out of memory" if isinstance(error, OutOfMemoryError) else "failed"
    return Warned(
        "load_replanned",
        f'A load on backend "{choice.plan.backend}" {what}, so the devices were read again and the model was '
        f"planned anew. {error.cause}",
    )


def refusal(model: Model, reasons: Sequence[str]) -> UnavailableError:
    under = ' under placement = "gpu"' if model.settings.placement == "gpu" else ""
    return UnavailableError(f'Model "{model.name}" cannot be loaded{under}.', " ".join(reasons))
