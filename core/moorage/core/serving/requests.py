"""The path of a request: through the plugins that wrap it, to its model, and back. Read it from the top."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from moorage.core.errors import (
    BadRequestError,
    CancelledRequestError,
    ChildCrashedError,
    MoorageError,
    OverloadedError,
)
from moorage.core.guards import AUTHENTICATE, WRAP_REQUEST
from moorage.core.serving import options
from moorage.core.serving.access import check_revised, hiding_folders, without_folders
from moorage.core.serving.catalog import Catalog
from moorage.core.serving.containment import Relay
from moorage.core.serving.instances import ModelInstance
from moorage.core.serving.models import ModelManager
from moorage.core.serving.runtime import Runtime
from moorage.core.serving.streams import Emit, EventStream, Outcome
from moorage.core.serving.tracker import RequestState, RequestTracker
from moorage.core.types.events import Event, Piece, Result, Started, Tokens, Warned
from moorage.core.types.host import Host
from moorage.core.types.placement import UNMEASURED
from moorage.core.types.requests import Caller, Request

_MAX_LEASES = 4
_RELOADS = {
    "adapters": "its adapters did not fit beside its weights",
    "changed": "its files or its settings had changed",
    "crashed": "its runner had crashed",
    "num_ctx": "the context that was asked for did not fit beside its weights",
    "num_gpu": "another request's num_gpu had kept layers off the GPUs",
}


class Preload(Request, frozen=True, kw_only=True, tag="preload"):
    """The server's own request, which no plugin wraps."""


class RequestHandler:
    def __init__(self, host: Host, runtime: Runtime, catalog: Catalog, models: ModelManager) -> None:
        self.tracker = RequestTracker(runtime.observe)
        self.refusal: MoorageError | None = None
        """Once set, it is the answer to every new request."""
        self.revised: dict[str, Caller | None] = {}
        """By request id: who its sender is now, where a reload has changed that."""
        self._host, self._runtime, self._catalog, self._models = host, runtime, catalog, models

    async def handle(self, request: Request, caller: Caller, emit: Emit = lambda _: None) -> Outcome:
        """Every request starts here, whatever its dialect or its kind."""
        if self.refusal:
            raise self.refusal.event().error()
        with hiding_folders(caller):
            return await self._handle(request, caller, emit)

    async def _handle(self, request: Request, caller: Caller, emit: Emit) -> Outcome:
        async with self.tracker.track(caller, request) as state:
            limits = self._runtime.config.limits
            options.check_limits(request := options.drop_old_images(request, limits.images), limits)
            announced = False

            def deliver(event: Event) -> None:
                nonlocal announced
                if isinstance(event, Warned):
                    if event in state.warnings:
                        return
                    self.tracker.warn(state, event)
                elif isinstance(event, Started):
                    if announced:  # a plugin has tried again
                        return
                    announced = state.running = True
                elif not announced and isinstance(event, Piece):  # a plugin answers by itself
                    announced = True
                    emit(Started(placement=UNMEASURED, prompt_tokens=0))
                emit(without_folders(event, caller) if isinstance(event, Warned | Started) else event)

            if not caller.may_use(request.model):  # a plugin may answer without ever resolving the model
                await self._catalog.resolve(request.model, caller)
            outcome = await self._wrap(state, [] if caller.via else self._wrappers(request), request, deliver)
            if not isinstance(outcome, Result):
                unseen = state.usage.completion_tokens - outcome.usage.completion_tokens
                if outcome.reason == "length" and state.passes == 1 and unseen > 0:
                    self.tracker.count(state, 0, -unseen)  # a plugin cut the reply, and the model was ahead
                deliver(Started(placement=UNMEASURED, prompt_tokens=outcome.usage.prompt_tokens))
                return outcome
            for warning in outcome.warnings:
                deliver(warning)
            placement, warnings = without_folders((outcome.placement, tuple(state.warnings)), caller)
            return structs.replace(outcome, placement=placement, warnings=warnings)

    def _wrappers(self, request: Request) -> list[str]:
        """Whoever authenticates callers also limits them, so no other plugin's `tryfirst` gets ahead."""
        plugins = self._runtime.plugins
        guards = {name: name in plugins.built_in for name in plugins.implementers(AUTHENTICATE)}
        wrappers = [] if isinstance(request, Preload) else plugins.implementers(WRAP_REQUEST)
        return sorted(wrappers, key=lambda name: (name in guards, guards.get(name)), reverse=True)

    async def _wrap(
        self, state: RequestState, plugins: Sequence[str], request: Request, emit: Emit
    ) -> Outcome:
        """Offer the request to each plugin in turn. One that wraps it reaches the rest by `call_next`."""
        if not plugins:
            async with state.turn:
                state.scheduled = True
                try:
                    return await self._schedule(state, request, emit)
                finally:
                    state.scheduled = False
        plugin, *rest = plugins
        streams: list[EventStream] = []
        is_over = False

        def call_next(request: Request) -> EventStream:
            if is_over:
                raise CancelledRequestError("The request has already ended.")
            streams.append(EventStream(partial(self._wrap, state, rest, request)))
            return streams[-1]

        def waits_for_a_model() -> bool:
            """Through `call_next`, or in a request of the plugin's own for the same caller."""
            return any(stream.is_producing for stream in streams) or self.tracker.has_scheduled_sibling(state)

        given = {"host": self._host, "request": request, "caller": state.caller, "call_next": call_next}
        try:
            with self._runtime.plugins.blaming(plugin, WRAP_REQUEST):
                if (answer := self._runtime.plugins.call(plugin, WRAP_REQUEST, **given)) is not None:
                    relay = Relay(emit, self._runtime.config.server.stall_timeout, waits_for_a_model)
                    if outcome := await relay.run(answer):
                        return outcome
        finally:
            is_over = True
            for stream in streams:
                stream.close()
            for stream in streams:
                await stream.aclose()
        return await self._wrap(state, rest, request, emit)

    async def _schedule(self, state: RequestState, asked: Request, emit: Emit) -> Outcome:
        """Find the model, wait for a slot on it, and run there; after a reload, if it needs one."""
        cause = "preload" if isinstance(asked, Preload) else "request"
        for _ in range(_MAX_LEASES):
            model = await self._catalog.loadable(asked.model, state.caller)
            state.name, state.running, state.started = model.name, False, False
            if state.caller.request_id in self.revised:
                check_revised(self.revised[state.caller.request_id], model)
            if fault := next((problem for problem in model.problems if problem.severity == "fault"), None):
                raise BadRequestError(fault.message, fault.remedy)
            request = options.resolve(asked, model, state.caller)
            state.takes_slot = request.takes_slot
            state.load = options.load_request(model, request.options, self._runtime.config, state.caller)
            state.load.cause, state.load.keep_alive = cause, asked.keep_alive

            before = list(self._models.instances.values())
            async with self._models.lease(state) as instance:
                if instance is None:
                    continue  # the config changed while it waited
                try:
                    reason = await self._models.reload_reason(instance, state.load, request.options.num_ctx)
                    if reason is None:
                        waited = instance not in before
                        state.load_seconds = state.seconds if waited else 0
                        for warning in (
                            *self._models.use(instance, state.load),
                            *options.warnings(asked, model, instance, state.caller, waited_for_load=waited),
                        ):
                            emit(warning)
                        options.check_lora(request, model, instance)
                        return await self._run(state, instance, request, emit)
                except ChildCrashedError:
                    # One that was already loaded may have died just before it was asked: try a new one.
                    if state.started or instance not in before:
                        raise
                    reason = "crashed"
                emit(Warned("model_reloaded", f"The model was reloaded: {_RELOADS[reason]}."))
                cause = reason
                self._models.replace(instance, reason)
        raise OverloadedError(f'Model "{asked.model}" keeps changing.', "Try again soon.", retry_after=1)

    async def _run(
        self, state: RequestState, instance: ModelInstance, request: Request, emit: Emit
    ) -> Outcome:
        """Serve the request, and count its tokens as they come: its caller may leave before the end."""
        state.running, earlier = True, state.usage
        state.passes += 1

        def count(event: Event) -> None:
            if isinstance(event, Piece):  # until the model gives its own count, a piece is a token
                state.first_token_seconds = state.first_token_seconds or state.seconds
                self.tracker.count(state, 0, 1)
            elif isinstance(event, Started):
                state.started, event = True, structs.replace(event, placement=instance.placement)
                self.tracker.claim_prompt(state)
                self.tracker.count(state, event.prompt_tokens, 0)
            emit(event)

        only_loads = type(request) in (Request, Preload)
        try:
            outcome = (
                Result()
                if only_loads
                else await instance.serve(request, state.load.model, state.caller, count)
            )
        except (asyncio.CancelledError, MoorageError) as error:
            began = state.started or isinstance(error, asyncio.CancelledError)
            if began and instance.load.external and state.usage.prompt_tokens == earlier.prompt_tokens:
                self.tracker.claim_prompt(state)
                self.tracker.count(state, instance.load.external.estimate_prompt(request), 0)
            raise
        usage = structs.replace(outcome.usage, load_seconds=state.load_seconds, total_seconds=state.seconds)
        if usage.completion_tokens or not isinstance(outcome, Tokens):  # a tokenizer's work is free
            prompt = earlier.prompt_tokens + usage.prompt_tokens
            completion = earlier.completion_tokens + usage.completion_tokens
            self.tracker.count(state, 0, completion - state.usage.completion_tokens)
            state.usage = structs.replace(usage, prompt_tokens=prompt, completion_tokens=completion)
        if isinstance(outcome, Result):
            outcome = structs.replace(outcome, placement=instance.placement)
        return structs.replace(outcome, usage=usage)
