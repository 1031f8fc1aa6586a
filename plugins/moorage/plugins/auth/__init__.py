"""API keys: who holds one, what they may use, and how much of it."""

from collections.abc import AsyncIterator, Mapping

from moorage.plugins.auth.guard import Guard
from moorage.sdk import Caller, Host, Observation, RequestEnded, hookimpl


@hookimpl
async def moorage_lifespan(host: Host, serving: bool) -> AsyncIterator[Guard | None]:
    guard = Guard(host) if serving else None
    try:
        yield guard
    finally:
        if guard:
            guard.quotas.save()


@hookimpl
def moorage_authenticate(state: Guard | None, headers: Mapping[str, str]) -> Caller | None:
    return state.identify(headers) if state else None


@hookimpl(tryfirst=True)
def moorage_wrap_request(state: Guard | None, caller: Caller) -> None:
    if state and (key := state.key_of(caller.key)):
        state.quotas.admit(key, caller.request_id)


@hookimpl
def moorage_observe(state: Guard | None, event: Observation) -> None:
    if state and isinstance(event, RequestEnded) and (key := state.key_of(event.key)):
        state.quotas.spend(key, event.usage.prompt_tokens + event.usage.completion_tokens)
