"""Serves a request: finds its model, takes a lease, and runs it on the runner."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import structs

from moorage.core.errors import BadRequestError, MoorageError, OverloadedError
from moorage.core.placing.probes import Wish
from moorage.core.runner import messages
from moorage.core.service import wishes
from moorage.core.service.activity import Activity, Visit
from moorage.core.service.berth import Berth
from moorage.core.service.fleet import Claim, Fleet
from moorage.core.service.loader import refusal
from moorage.core.types.events import Embeddings, Event, Finished, Result, Scores, Started, Usage, Warned
from moorage.core.types.models import Model
from moorage.core.types.requests import Caller, EmbedRequest, GenerateRequest, Request, RerankRequest
from moorage.core.types.settings import Limits

_O = TypeVar("_O", bound=messages.Outcome)
_P = TypeVar("_P", Embeddings, Scores)
_RELOADS = 4


class Inference:
    def __init__(
        self,
        limits: Limits,
        fleet: Fleet,
        activity: Activity,
        resolve: Callable[[str, Caller], Awaitable[Model]],
    ) -> None:
        self.limits = limits
        self.closed: MoorageError | None = None
        """Once set, it is the answer to every new request."""
        self._fleet = fleet
        self._activity = activity
        self._resolve = resolve

    async def generate(
        self, request: GenerateRequest, caller: Caller, emit: Callable[[Event], None]
    ) -> Finished:
        async with self._serving(request, caller, "generate", emit) as (visit, model, berth):
            pieces = 0

            def relay(event: Event) -> None:
                nonlocal pieces
                if isinstance(event, Warned):
                    self._activity.warn(visit, event)
                elif isinstance(event, Started):
                    visit.usage = Usage(prompt_tokens=event.prompt_tokens)
                    emit(structs.replace(event, placement=berth.placement))
                else:
                    visit.first_token_seconds = visit.first_token_seconds or visit.seconds
                    pieces += 1
                    self._activity.count_tokens(1)
                    emit(event)

            try:
                finished = await self._fit_and_run(wishes.completed(request, model), caller, berth, relay)
            finally:  # an unfinished reply is counted by its pieces, each of which took a token or more
                visit.usage = structs.replace(visit.usage, completion_tokens=pieces)
            self._activity.count_tokens(finished.usage.completion_tokens - pieces)
            return structs.replace(finished, usage=_timed(visit, finished.usage))

    async def pool(self, request: EmbedRequest | RerankRequest, caller: Caller, kind: type[_P]) -> _P:
        warnings: list[Warned] = []
        name = "embed" if isinstance(request, EmbedRequest) else "rerank"
        async with self._serving(request, caller, name, warnings.append) as (visit, _, berth):
            result = await berth.runner.ask(request, kind)
            for warning in result.warnings:
                self._activity.warn(visit, warning)
            usage = _timed(visit, result.usage)
            return structs.replace(result, placement=berth.placement, usage=usage, warnings=tuple(warnings))

    async def count_tokens(self, request: GenerateRequest, caller: Caller) -> Result:
        warnings: list[Warned] = []
        async with self._serving(request, caller, "count_tokens", warnings.append) as (_, model, berth):
            counted = await berth.runner.ask(
                messages.CountTokens(wishes.completed(request, model)), messages.Counted
            )
            return Result(
                placement=berth.placement, usage=Usage(prompt_tokens=counted.tokens), warnings=(*warnings,)
            )

    async def ask(self, model: str, caller: Caller, task: messages.Task, kind: type[_O]) -> _O:
        name = type(task).__name__.lower()
        async with self._serving(Request(model=model), caller, name, lambda _: None) as (_, _, berth):
            return await berth.runner.ask(task, kind)

    async def load(self, request: Request, caller: Caller, kind: str = "load") -> Result:
        warnings: list[Warned] = []
        async with self._serving(request, caller, kind, warnings.append) as (visit, _, berth):
            return Result(placement=berth.placement, usage=_timed(visit, Usage()), warnings=tuple(warnings))

    async def _fit_and_run(
        self, request: GenerateRequest, caller: Caller, berth: Berth, relay: Callable[[Event], None]
    ) -> Finished:
        async def attempt(max_context: int) -> Finished | messages.Outgrown:
            task = messages.Generate(request=request, scope=caller.key, max_context=max_context)
            return await berth.runner.generate(task, relay)

        outcome = await attempt(berth.max_context)
        if isinstance(outcome, messages.Outgrown):
            await self._fleet.grow(berth, outcome.context, "prompt")
            outcome = await attempt(0)
        assert isinstance(outcome, Finished)
        return outcome

    @asynccontextmanager
    async def _serving(
        self, request: Request, caller: Caller, kind: str, on_warning: Callable[[Warned], None]
    ) -> AsyncIterator[tuple[Visit, Model, Berth]]:
        if self.closed:
            raise self.closed.event().error()
        async with self._activity.visit(caller, kind, on_warning) as visit:
            wishes.check_limits(request, self.limits)
            async with self._leased(request, visit) as (model, berth):
                visit.running = True
                for warning in _standing_warnings(request, model, berth):
                    self._activity.warn(visit, warning)
                yield visit, model, berth

    @asynccontextmanager
    async def _leased(self, request: Request, visit: Visit) -> AsyncIterator[tuple[Model, Berth]]:
        """A lease on a runner that suits the request, which may mean replacing the one that is loaded."""
        cause, keep_alive = "preload" if visit.kind == "preload" else "request", request.keep_alive
        for _ in range(_RELOADS):
            model = await self._resolve(request.model, visit.caller)
            visit.model = model.name
            _check_sound(model)
            wish = wishes.wish_for(model, request.options, self._fleet.settings)
            claim = Claim(
                model=model.name,
                owner=visit.caller.key,
                takes_slot=visit.kind == "generate",
                resolved=model,
                wish=wish,
                cause=cause,
                keep_alive=keep_alive,
            )
            before = self._fleet.berths.get(model.name)
            async with self._fleet.lease(claim) as berth:
                if berth is not before:
                    visit.load_seconds = visit.seconds
                    for warning in berth.load_warnings:
                        self._activity.warn(visit, warning)
                self._fleet.keep(model, keep_alive)
                asked = wishes.effective_options(request.options, model).num_ctx
                reload = await self._reason_to_reload(berth, model, asked)
                if reload is None:
                    yield model, berth
                    return
                cause = reload
                if cause == "num_ctx":
                    message = f"The model was reloaded: a context of {asked} did not fit beside its weights."
                    self._activity.warn(visit, Warned("model_reloaded", message))
                if self._fleet.berths.get(model.name) is berth:
                    keep_alive = self._fleet.scheduler.residents[model.name].keep_alive
                    self._fleet.retire(model.name, cause, serve_waiting=False)
        raise OverloadedError(f'Model "{request.model}" keeps changing.', "Try again soon.", retry_after=1)

    async def _reason_to_reload(self, berth: Berth, model: Model, num_ctx: int | None) -> str | None:
        if berth.runner.ended.done():
            return "crashed"
        if not berth.serves(model):
            return "changed"
        needed = min(num_ctx or 0, berth.max_context)
        if needed > berth.placement.context and not await self._fleet.grow(berth, needed, "num_ctx"):
            plan = await self._fleet.plan(Wish(model, needed))
            if not plan.fits:  # keep what is loaded: a reload would only lose it
                raise refusal(model, plan.placement.reasons)
            return "num_ctx"
        return None


def _standing_warnings(request: Request, model: Model, berth: Berth) -> Iterator[Warned]:
    yield from request.warnings
    yield from filter(None, [berth.fallback()])
    yield from (Warned(problem.code, f"{problem.message} {problem.remedy}") for problem in model.problems)
    yield from wishes.yielded(request, model, berth)


def _check_sound(model: Model) -> None:
    for problem in model.problems:
        if problem.severity == "fault":
            raise BadRequestError(problem.message, problem.remedy)


def _timed(visit: Visit, usage: Usage) -> Usage:
    visit.usage = structs.replace(usage, load_seconds=visit.load_seconds, total_seconds=visit.seconds)
    return visit.usage
