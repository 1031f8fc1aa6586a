"""Serves a request: finds its model, takes a lease, and runs it on the runner."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

from msgspec import structs

from moorage.core.errors import BadRequestError, ChildCrashedError, MoorageError, OverloadedError
from moorage.core.placing.probes import Wish
from moorage.core.runner import messages
from moorage.core.service import wishes
from moorage.core.service.activity import Activity, Visit
from moorage.core.service.berth import Berth
from moorage.core.service.fleet import Claim, Fleet, RecalledError
from moorage.core.service.growth import Growth
from moorage.core.service.loader import refusal
from moorage.core.service.relay import Relay
from moorage.core.types.events import Embeddings, Event, Finished, Result, Scores, Usage, Warned
from moorage.core.types.models import Model
from moorage.core.types.requests import Caller, EmbedRequest, GenerateRequest, Request, RerankRequest
from moorage.core.types.settings import Limits

_T = TypeVar("_T")
_O = TypeVar("_O", bound=messages.Outcome)
_P = TypeVar("_P", Embeddings, Scores)
_R = TypeVar("_R", bound=Result)
_LEASES = 4
_RELOADS = {
    "changed": "its files or its settings had changed",
    "crashed": "its runner had crashed",
    "num_ctx": "the context that was asked for did not fit beside its weights",
    "num_gpu": "another request's num_gpu had kept layers off the GPUs",
}

Work = Callable[[Visit, Model, Berth], Awaitable[_T]]


class Inference:
    def __init__(
        self,
        limits: Limits,
        fleet: Fleet,
        growth: Growth,
        activity: Activity,
        resolve: Callable[[str, Caller], Awaitable[Model]],
    ) -> None:
        self.limits = limits
        self.closed: MoorageError | None = None
        """Once set, it is the answer to every new request."""
        self._fleet = fleet
        self._growth = growth
        self._activity = activity
        self._resolve = resolve

    async def generate(
        self, request: GenerateRequest, caller: Caller, emit: Callable[[Event], None]
    ) -> Finished:
        async def work(visit: Visit, model: Model, berth: Berth) -> Finished:
            task = messages.Generate(wishes.completed(request, model), caller.key, berth.max_context)
            with closing(Relay(self._activity, visit, berth, emit)) as relay:
                while isinstance(outcome := await berth.runner.generate(task, relay), messages.Outgrown):
                    if not await self._grow(berth, outcome.context, "prompt"):
                        cause = (
                            f"The context stays at {berth.placement.context:,}: no memory is free for more."
                        )
                        self._activity.warn(visit, Warned("context_not_grown", cause))
                    task = structs.replace(task, max_context=0)  # grown or not, it must now make do
                relay.release()
            return structs.replace(outcome, usage=self._activity.settle(visit, outcome.usage))

        return await self._serve(request, caller, "generate", work, emit)

    async def pool(self, request: EmbedRequest | RerankRequest, caller: Caller, kind: type[_P]) -> _P:
        async def work(visit: Visit, model: Model, berth: Berth) -> _P:
            overflow = model.settings.overflow
            task = structs.replace(request, truncate=overflow == "truncate") if overflow else request
            return self._completed(await berth.runner.ask(task, kind), visit, berth)

        return await self._serve(request, caller, "embed" if kind is Embeddings else "rerank", work)

    async def count_tokens(self, request: GenerateRequest, caller: Caller) -> Result:
        async def work(visit: Visit, model: Model, berth: Berth) -> Result:
            counted = await berth.runner.ask(
                messages.CountTokens(wishes.completed(request, model)), messages.Counted
            )
            usage = Usage(prompt_tokens=counted.tokens)  # for the caller only: counting uses no tokens
            return Result(placement=berth.placement, usage=usage, warnings=tuple(visit.warnings))

        return await self._serve(request, caller, "count_tokens", work)

    async def ask(self, model: str, caller: Caller, task: messages.Task, kind: type[_O]) -> _O:
        name = type(task).__name__.lower()
        return await self._serve(
            Request(model=model), caller, name, lambda _v, _m, berth: berth.runner.ask(task, kind)
        )

    async def load(self, request: Request, caller: Caller, kind: str = "load") -> Result:
        async def work(visit: Visit, _: Model, berth: Berth) -> Result:
            return self._completed(Result(placement=berth.placement), visit, berth)

        return await self._serve(request, caller, kind, work)

    def _completed(self, result: _R, visit: Visit, berth: Berth) -> _R:
        for warning in result.warnings:
            self._activity.warn(visit, warning)
        usage = self._activity.settle(visit, result.usage)
        return structs.replace(result, placement=berth.placement, usage=usage, warnings=tuple(visit.warnings))

    async def _serve(
        self,
        request: Request,
        caller: Caller,
        kind: str,
        work: Work[_T],
        on_warning: Callable[[Warned], None] | None = None,
    ) -> _T:
        """Do `work` under a lease on a runner that suits the request, replacing the loaded one if need be."""
        if self.closed:
            raise self.closed.event().error()
        async with self._activity.visit(caller, kind, on_warning) as visit:
            wishes.check_limits(request, self.limits)
            visit.cause, visit.keep_alive = "preload" if kind == "preload" else "request", request.keep_alive
            for _ in range(_LEASES):
                with suppress(RecalledError):
                    return await self._attempt(request, visit, work)
            raise OverloadedError(
                f'Model "{request.model}" keeps changing.', "Try again soon.", retry_after=1
            )

    async def _attempt(self, request: Request, visit: Visit, work: Work[_T]) -> _T:
        claim = await self._claim(request, visit)
        model, before = claim.resolved, self._fleet.berths.get(claim.model)
        async with self._fleet.lease(claim) as berth:
            self._fleet.keep(model, visit.keep_alive)
            try:
                cause = await self._reason_to_reload(request, claim, berth)
                if cause is None:
                    self._begin(request, visit, model, berth, waited_for_load=berth is not before)
                    return await work(visit, model, berth)
            except ChildCrashedError:
                # One that was already loaded may have died just before it was asked: try a new one.
                if visit.started or berth is not before:
                    raise
                cause = "crashed"
            self._activity.warn(
                visit, Warned("model_reloaded", f"The model was reloaded: {_RELOADS[cause]}.")
            )
            visit.cause, visit.keep_alive = cause, self._fleet.replace(berth, cause) or visit.keep_alive
        raise RecalledError("The model must be reloaded.")

    async def _claim(self, request: Request, visit: Visit) -> Claim:
        model = await self._resolve(request.model, visit.caller)
        visit.model, visit.running = model.name, False
        if fault := next((problem for problem in model.problems if problem.severity == "fault"), None):
            raise BadRequestError(fault.message, fault.remedy)
        return Claim(
            model=model.name,
            owner=visit.caller.key,
            takes_slot=visit.kind == "generate",
            resolved=model,
            wish=wishes.wish_for(model, request.options, self._fleet.settings),
            cause=visit.cause,
            keep_alive=visit.keep_alive,
        )

    async def _reason_to_reload(self, request: Request, claim: Claim, berth: Berth) -> str | None:
        """None if the runner will do, as it is or resized."""
        model = claim.resolved
        if not berth.serves(model):
            return "changed"
        if berth.is_held_back(claim.wish) and self._fleet.has_gpus():
            return "num_gpu"
        needed = min(wishes.effective_options(request.options, model).num_ctx or 0, berth.max_context)
        if needed <= berth.placement.context or await self._grow(berth, needed, "num_ctx"):
            return None
        plan = await self._fleet.plan(Wish(claim.wish.model, needed))
        if not plan.fits:  # keep what is loaded: a reload would only lose it
            raise refusal(model, plan.placement.reasons)
        return "num_ctx"

    async def _grow(self, berth: Berth, needed: int, cause: str) -> bool:
        return await self._growth.grow(berth, needed, cause, self._fleet.settings.queue_timeout)

    def _begin(
        self, request: Request, visit: Visit, model: Model, berth: Berth, *, waited_for_load: bool
    ) -> None:
        visit.running = True
        if waited_for_load:
            visit.load_seconds = visit.seconds
        for warning in (*(berth.load_warnings if waited_for_load else ()), *_standing(request, model, berth)):
            self._activity.warn(visit, warning)


def _standing(request: Request, model: Model, berth: Berth) -> Iterator[Warned]:
    yield from request.warnings
    yield from filter(None, [berth.fallback()])
    yield from (Warned(problem.code, f"{problem.message} {problem.remedy}") for problem in model.problems)
    yield from wishes.yielded(request, model, berth)
