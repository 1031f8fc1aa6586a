"""API keys: who holds one, what they may use, and how much of it."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING

from moorage.sdk import Caller, Event, Events, Host, Observation, Request, RequestEnded, Result, hookimpl

if TYPE_CHECKING:
    from moorage.plugins.auth.guard import Guard


@hookimpl
async def moorage_lifespan(host: Host, serving: bool) -> "AsyncIterator[Guard | None]":
    if not serving:
        yield None
        return
    from moorage.plugins.auth.guard import Guard

    guard = Guard(host)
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
    state: "Guard | None", request: Request, caller: Caller, call_next: Callable[[Request], Events]
) -> AsyncIterator[Event | Result] | None:
    if not state or not (key := state.key_of(caller.key)):
        return None
    state.rates.admit(key, caller.request_id)
    return state.quotas.meter(key, caller, request, call_next) if key.tokens_per_day else None


@hookimpl
def moorage_observe(state: "Guard | None", event: Observation) -> None:
    if state and isinstance(event, RequestEnded):
        state.usage.charge(event)
