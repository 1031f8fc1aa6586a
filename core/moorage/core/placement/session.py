"""Plans one load: the best plan among the backends, and the fewest models to evict for it."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec import structs

from moorage.core.devices.manager import DeviceManager
from moorage.core.devices.matching import environment_for
from moorage.core.errors import CHILD_FAILURES, MoorageError, NoBackendError
from moorage.core.logs import log
from moorage.core.placement.candidates import Candidate, candidates, has_gpus, unusable_gpus, wants_cpu
from moorage.core.placement.plans import (
    LoadPlan,
    PlanArguments,
    Sizes,
    memory_cost,
    plan_model,
    with_contexts,
)
from moorage.core.process.child import Child
from moorage.core.process.pool import ChildPool
from moorage.core.scheduler import choose_victims
from moorage.core.types.hardware import CPU, Inventory
from moorage.core.types.models import Model
from moorage.core.types.placement import Plan, Shape
from moorage.core.types.units import MIB

PlanCache = dict[str, tuple[Plan, Shape]]
"""Plans that fitted, by all that went into them but free RAM, which is never the same twice."""

_CACHED_PLANS = 64
_GRAIN = 16 * MIB  # a card's free memory flickers by less
_TIMEOUTS = 4  # a search is many dry runs, where a validation is one sum


class PlanningSession:
    """Keeps a probe for each backend while budgets are tried. Use it as a context manager."""

    inventory: Inventory
    """Read on entering, while the first child starts."""
    may_time = False
    """Whether devices are timed for a prediction. A load does not wait for that, and uses what is known."""

    def __init__(self, children: ChildPool, devices: DeviceManager, cache: PlanCache) -> None:
        self._children, self._devices, self._cache = children, devices, cache
        self._unused: list[Child] = []
        self._probes: dict[str, tuple[Child, dict[str, str]]] = {}
        self._failed: dict[str, MoorageError] = {}
        """Backends that failed while planning, which are not asked again."""

    async def __aenter__(self) -> "PlanningSession":
        self._unused.append(await self._children.take())
        try:
            self.inventory = await self._devices.refresh()
        except BaseException:
            await self._unused.pop().close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(self._close_probes(), *map(self._children.give_back, self._unused))

    async def choose(
        self, model: Model, context: int | None, held: Sizes, evictable: Mapping[str, Sizes]
    ) -> LoadPlan:
        """A plan with `held` taken off free memory. One that can never fit names no victims.

        `evictable` has the most expendable model first.
        """
        devices, allowed = self.inventory.devices, candidates(model, self.inventory)
        taken = memory_cost(held, devices)
        free = {device.id: max(device.free_bytes - taken.get(device.id, 0), 0) for device in devices}
        holders = {
            name: memory_cost(with_contexts(sizes, devices), devices) for name, sizes in evictable.items()
        }
        # Not even a dry run can be made on a card that has no room for one more context.
        full = {
            d.id: d.free_bytes for d in devices if d.kind == "discrete" and d.free_bytes <= d.context_bytes
        }

        def budgets_without(gone: Iterable[str]) -> dict[str, int]:
            return {d: size + sum(holders[name].get(d, 0) for name in gone) for d, size in free.items()}

        async def without(gone: Iterable[str]) -> LoadPlan:
            return await self._best(model, context, allowed, budgets_without(gone) | full)

        chosen = await without(())
        if holders and not _is_ideal(chosen, allowed):
            utmost, names = await without(holders), list(holders)
            wanted = {device.id for _, offered in allowed for device in offered}
            blocker = next((name for name in names if holders[name].keys() & full.keys() & wanted), None)
            if (
                blocker
                and not _is_ideal(utmost, allowed)
                and _might_fit(utmost, wanted, budgets_without(names))
            ):
                chosen = structs.replace(chosen, victims=(blocker,))  # the next try can measure its card
            elif not utmost.plan.fits:
                chosen = utmost
            elif utmost.merit > chosen.merit:
                for count in range(1, len(names) + 1):
                    chosen = utmost if count == len(names) else await without(names[:count])
                    if chosen.merit >= utmost.merit:
                        break
                sizes = with_contexts(chosen.plan.placement.bytes_by_device, devices)
                need = memory_cost(sizes, devices, model.settings.reserve)
                victims = choose_victims(need, free, {name: holders[name] for name in names[:count]})
                chosen = structs.replace(chosen, victims=tuple(victims))
        return chosen if wants_cpu(model.settings) else self._explained(chosen)

    async def child_for(self, chosen: LoadPlan) -> tuple[Child, dict[str, str]]:
        """End the probes, and give a child that sees only the plan's cards, with its environment.

        A probe that was shown just those cards has paid for its imports and its driver, so it stays on.
        """
        environment = environment_for(chosen.devices, self.inventory.devices)
        child, shown = self._probes.get(chosen.backend.name, (None, None))
        kept = child if shown == environment else None
        await self._close_probes(keep=kept)
        self._probes.clear()
        return kept or await self._take(), environment

    async def _best(
        self, model: Model, context: int | None, allowed: list[Candidate], budgets: Sizes
    ) -> LoadPlan:
        for on_gpus in (True, False):
            asked = (self._ask(model, context, c, budgets) for c in allowed if has_gpus(c[1]) == on_gpus)
            plans = []
            for answer in await asyncio.gather(*asked, return_exceptions=True):
                if isinstance(answer, BaseException):
                    raise answer
                plans += [answer] if answer else []
            if plans:
                return max(plans, key=_preference)
        raise next(iter(self._failed.values()), None) or _no_backend(model, allowed, self.inventory)

    async def _ask(
        self, model: Model, context: int | None, candidate: Candidate, budgets: Sizes
    ) -> LoadPlan | None:
        """None if the backend cannot serve the model at all."""
        backend, offered = candidate
        if backend.name in self._failed:
            return None
        rooms = [
            (d.id, d.uuid, d.threads, d.context_bytes, d.id != CPU and budgets[d.id] // _GRAIN)
            for d in offered
        ]
        key = repr((model, context, backend, rooms, self.may_time))
        answer = self._cache.get(key)
        if answer is None or any(use.total_bytes > budgets[use.id] for use in answer[0].placement.devices):
            devices = tuple(structs.replace(d, free_bytes=budgets[d.id]) for d in offered)
            if (answer := await self._run_probe((model, context, backend, devices, self.may_time))) is None:
                return None
            if answer[0].fits and 2 * answer[0].placement.total_bytes < budgets[CPU]:  # so RAM shaped nothing
                self._cache[key] = answer
                if len(self._cache) > _CACHED_PLANS:
                    del self._cache[next(iter(self._cache))]
        return LoadPlan(model=model, backend=backend, offered=offered, plan=answer[0], shape=answer[1])

    async def _run_probe(self, arguments: PlanArguments) -> tuple[Plan, Shape] | None:
        _, _, backend, devices, _ = arguments
        if backend.name not in self._probes:
            self._probes[backend.name] = await self._take(), environment_for(devices, self.inventory.devices)
        child, environment = self._probes[backend.name]
        seconds = _TIMEOUTS * child.config.backends.probe_timeout
        try:
            return await child.call(plan_model, arguments, seconds=seconds, environment=environment)
        except CHILD_FAILURES as error:
            log.warning("planning_failed", backend=backend.name, error=str(error), **error.details)
            self._devices.invalidate(backend.name)
            self._failed[backend.name] = error
            return None

    def _explained(self, chosen: LoadPlan) -> LoadPlan:
        """Add what the planner could not know: the GPUs that it was never offered."""
        limit, placement = chosen.model.settings.gpu_layers, chosen.plan.placement
        short = placement.gpu_layers < (placement.layers if limit is None else min(limit, placement.layers))
        failed = [f'Backend "{name}" failed while planning: {error}' for name, error in self._failed.items()]
        missing = [*unusable_gpus(self.inventory), *failed]
        reasons = [*placement.reasons, *(missing if short else ())]
        plan = structs.replace(chosen.plan, placement=structs.replace(placement, reasons=tuple(reasons)))
        expected = (limit is None or short) and (bool(missing) or has_gpus(chosen.offered))
        return structs.replace(chosen, plan=plan, gpus_expected=expected)

    async def _take(self) -> Child:
        return self._unused.pop() if self._unused else await self._children.take()

    async def _close_probes(self, keep: Child | None = None) -> None:
        await asyncio.gather(*(child.close() for child, _ in self._probes.values() if child is not keep))


def _is_ideal(chosen: LoadPlan, allowed: list[Candidate]) -> bool:
    whole = chosen.merit == (True, chosen.shape.layers, 0, True)
    return chosen.plan.fits and (whole or not any(has_gpus(offered) for _, offered in allowed))


def _might_fit(best: LoadPlan, wanted: set[str], budgets: Sizes) -> bool:
    """Whether the model's size alone leaves hope. A larger one must evict nothing."""
    places = wanted - {CPU} if best.model.settings.placement == "gpu" else wanted
    return best.plan.fits or best.plan.placement.total_bytes <= sum(budgets[place] for place in places)


def _preference(chosen: LoadPlan) -> tuple[object, ...]:
    gpus = [device for device in chosen.devices if device.id != CPU]
    remote = {device.id for device in gpus if device.kind == "remote"}
    return (
        chosen.merit,
        -sum(share.layers for share in chosen.plan.layout.gpus if share.device in remote),
        chosen.plan.layout.context,
        -len(gpus),
        all(device.kind == "discrete" for device in gpus),
        min((device.bandwidth for device in gpus), default=0),
        all(device.id in chosen.backend.devices for device in gpus),  # its provider's own backend
        -len(chosen.offered),
    )


def _no_backend(model: Model, allowed: list[Candidate], inventory: Inventory) -> NoBackendError:
    if allowed:
        tried = ", ".join(backend.name for backend, _ in allowed)
        return NoBackendError(
            f'No backend ({tried}) can load model "{model.name}", whose format is {model.details.format}.',
            "Install a plugin with an engine for that format.",
        )
    faults = [f"{p.message} {p.remedy}" for p in inventory.all_problems() if p.severity == "fault"]
    return NoBackendError(
        f'No backend passed validation, so model "{model.name}" cannot load.',
        " ".join(faults) or "Run `moorage doctor` to see why.",
    )
