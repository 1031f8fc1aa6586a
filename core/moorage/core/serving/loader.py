"""Plans and loads a model of either kind. Nothing is evicted until the model is known to fit."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import structs

from moorage.core.placement.plans import Sizes
from moorage.core.placement.session import PlanCache, PlanningSession
from moorage.core.serving.attempts import Attempt, Evictable, Retry, Room
from moorage.core.serving.external_attempt import ExternalAttempt
from moorage.core.serving.instances import (
    LoadRequest,
    ModelInstance,
)
from moorage.core.serving.runner_attempt import RunnerAttempt
from moorage.core.serving.runtime import Runtime
from moorage.core.types.placement import UNMEASURED, Layout, Plan

_NO_PLAN = "Another program serves it, so there is nothing to plan: its memory is known only once it runs."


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
            chosen = await RunnerAttempt(load, self._runtime, session).choose(held, evictable)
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

    async def try_load(
        self, load: LoadRequest, room: Room, unlock: Callable[[], Awaitable[None]]
    ) -> ModelInstance | Retry:
        """Call it under the memory lock, which `unlock` releases early."""
        async with AsyncExitStack() as undo:
            async with self._attempt(load, unlock) as attempt:
                result = await attempt.place(room) or await attempt.start(undo)
            if isinstance(result, ModelInstance):
                undo.pop_all()
            return result

    @asynccontextmanager
    async def _attempt(
        self, load: LoadRequest, unlock: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Attempt]:
        if load.external:
            yield ExternalAttempt(load, self._runtime, unlock)
        else:
            async with self._session() as session:
                yield RunnerAttempt(load, self._runtime, session)

    def _session(self) -> PlanningSession:
        return PlanningSession(self._runtime.children, self._runtime.devices, self._plans)
