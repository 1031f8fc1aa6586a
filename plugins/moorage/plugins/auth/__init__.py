"""API keys: who holds one, what they may use, and how much of it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from moorage.sdk import (
    Caller,
    Command,
    Event,
    Events,
    Host,
    Observation,
    Request,
    RequestEnded,
    Result,
    Route,
    SharedState,
    hookimpl,
)

if TYPE_CHECKING:
    from moorage.plugins.auth.guard import Guard

_Metered = AsyncIterator[Event | Result] | None


@hookimpl
async def moorage_lifespan(host: Host, serving: bool) -> "AsyncIterator[Guard | None]":
    if not serving:
        yield None
        return
    from moorage.plugins.auth.guard import Guard

    guard = Guard(host)
    async with guard.others.sharing(guard.quotas.running) if guard.others else nullcontext():
        try:
            yield guard
        finally:
            await guard.usage.close()


@hookimpl
def moorage_authenticate(state: "Guard | None", headers: Mapping[str, str]) -> Caller | None:
    return state.identify(headers) if state else None


@hookimpl
def moorage_find_caller(state: "Guard | None", key: str) -> Caller | None:
    return state.find(key) if state else None


@hookimpl(tryfirst=True)
def moorage_wrap_request(
    host: Host,
    state: "Guard | None",
    request: Request,
    caller: Caller,
    call_next: Callable[[Request], Events],
) -> _Metered | Awaitable[_Metered]:
    if not state or not (key := state.key_of(caller.key)):
        return None

    def admit() -> _Metered:
        state.rates.admit(key, caller.request_id)
        return state.quotas.meter(key, caller, request, call_next) if key.tokens_per_day else None

    async def admit_everywhere(shared: SharedState) -> _Metered:
        await state.rates.admit_among_servers(shared, key, caller.request_id)
        return admit()

    return admit_everywhere(shared) if key.requests_per_minute and (shared := host.shared_state) else admit()


@hookimpl
def moorage_observe(state: "Guard | None", event: Observation) -> None:
    if state and isinstance(event, RequestEnded):
        state.usage.charge(event)
        if state.others:
            state.others.charge(event)


@hookimpl
def moorage_register_routes(host: Host, state: "Guard | None") -> Sequence[Route]:
    from moorage.plugins.auth.report import route

    return [route(host, state.others if state else None)]


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.auth.command import COMMAND

    return [COMMAND]
