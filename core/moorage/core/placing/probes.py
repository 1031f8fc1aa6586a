"""The children that plan one load: one for each backend, kept while budgets are tried."""

import asyncio
from collections.abc import Mapping

from msgspec import Struct, structs

from moorage.core.children.pool import Children
from moorage.core.children.process import Child
from moorage.core.errors import BackendError, ChildCrashedError, ChildTimeoutError, MoorageError
from moorage.core.inventory.machine import Machine
from moorage.core.inventory.matching import environment_for
from moorage.core.placing.candidates import Candidate
from moorage.core.placing.probe import Answer, Question, plan_model
from moorage.core.runner.messages import Order
from moorage.core.types.hardware import CPU, Inventory
from moorage.core.types.models import Model
from moorage.core.types.units import MIB

BACKEND_FAILURES = (BackendError, ChildCrashedError, ChildTimeoutError)
"""Failures that cast doubt on a backend or its devices, and call for another validation."""

_TIMEOUTS = 4  # a search is many dry runs, where a validation is one sum
_CACHED_PLANS = 64
_GRAIN = 16 * MIB  # a card's free memory flickers by less


class Wish(Struct, frozen=True):
    """A model to place, with the context that a request asked for."""

    model: Model
    context: int | None = None


class PlanCache:
    """Plans that fitted, by all that went into them. Free RAM is never the same twice, so it is checked."""

    def __init__(self) -> None:
        self._answers: dict[str, Answer] = {}

    def get(self, question: Question) -> Answer | None:
        answer = self._answers.get(self._key(question))
        budgets = {device.id: device.free_bytes for device in question.devices}
        if answer and all(use.total_bytes <= budgets[use.id] for use in answer.plan.placement.devices):
            return answer
        return None

    def put(self, question: Question, answer: Answer) -> None:
        ram = next(device.free_bytes for device in question.devices if device.id == CPU)
        if answer.plan.fits and 2 * answer.plan.placement.total_bytes < ram:  # so RAM shaped nothing
            self._answers[self._key(question)] = answer
            if len(self._answers) > _CACHED_PLANS:
                del self._answers[next(iter(self._answers))]

    @staticmethod
    def _key(question: Question) -> str:
        devices = [
            (d.id, d.uuid, d.threads, d.id != CPU and d.free_bytes // _GRAIN) for d in question.devices
        ]
        return repr((question.model, question.context, question.backend, devices))


class Probes:
    inventory: Inventory
    """Read on entering, while the first child starts."""

    def __init__(self, children: Children, cache: PlanCache, machine: Machine) -> None:
        self._machine = machine
        self._unused: list[Child] = []
        self.suspects: dict[str, MoorageError] = {}
        """Backends that failed while planning, which are not asked again."""
        self._children = children
        self._cache = cache
        self._open: dict[str, tuple[Child, dict[str, str]]] = {}

    async def __aenter__(self) -> "Probes":
        self._unused.append(await self._children.take())
        try:
            self.inventory = await self._machine.refresh()
        except BaseException:
            await self._unused.pop().close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(self._close(), *map(self._children.give_back, self._unused))

    async def ask(self, candidate: Candidate, wish: Wish, budgets: Mapping[str, int]) -> Answer | None:
        """None if the backend cannot serve the model at all."""
        backend = candidate.backend
        if backend.name in self.suspects:
            return None
        devices = tuple(
            structs.replace(device, free_bytes=budgets[device.id]) for device in candidate.devices
        )
        question = Question(model=wish.model, context=wish.context, backend=backend, devices=devices)
        if answer := self._cache.get(question):
            return answer
        if backend.name not in self._open:
            environment = environment_for(candidate.devices, self.inventory.devices)
            self._open[backend.name] = await self._take(), environment
        child, environment = self._open[backend.name]
        seconds = _TIMEOUTS * child.config.backends.probe_timeout
        try:
            answer = await child.call(plan_model, question, seconds=seconds, environment=environment)
        except BACKEND_FAILURES as error:
            self.suspects[backend.name] = error
            return None
        if answer:
            self._cache.put(question, answer)
        return answer

    async def runner_for(self, order: Order) -> tuple[Child, dict[str, str]]:
        """End the probes, and give a child that sees only the order's cards, with its environment.

        A probe that was shown just those cards has paid for its imports and its driver, so it stays on.
        """
        environment = environment_for(order.devices, self.inventory.devices)
        child, shown = self._open.get(order.backend.name, (None, None))
        if child is None or shown != environment:
            await self._close()
            return await self._take(), environment
        await self._close(keep=child)
        self._open.clear()
        return child, environment

    async def _take(self) -> Child:
        return self._unused.pop() if self._unused else await self._children.take()

    async def _close(self, keep: Child | None = None) -> None:
        await asyncio.gather(*(child.close() for child, _ in self._open.values() if child is not keep))
