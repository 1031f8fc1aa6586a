"""Holds each key to its requests per minute and its tokens per day, by the key's name."""

import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from moorage.plugins.auth.sharing import SharedUsage
from moorage.plugins.auth.usage import UsageCounter
from moorage.sdk import (
    ApiKey,
    Caller,
    Event,
    Events,
    Failed,
    Finished,
    GenerateRequest,
    Piece,
    RateLimitError,
    Request,
    Result,
    SharedState,
    Started,
    UnavailableError,
    Usage,
    Warned,
    estimate_prompt_tokens,
)

_MINUTE, _DAY = 60, 86400
_WAIT_FOR_A_NEW_DAY = "Try again after midnight UTC, or have its `tokens_per_day` raised."
_OVERDRAFT = 64
"""The tokens beyond its quota that a key's running replies may share, so that a short one can end."""
_ESTIMATE_SLACK = 2
"""An estimate of a prompt's tokens is seldom more than this many times their number."""
_SHORTEST_CHOICE = 16
"""A request for several choices needs room for this many tokens in each, unless its token limit is lower."""


class RateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._requests: defaultdict[str, dict[str, float]] = defaultdict(dict)
        """When each request of the last minute was admitted, by its id, the oldest first."""

    def admit(self, key: ApiKey, request_id: str) -> None:
        """Raise `RateLimitError` if the key is over its rate. A request for several replies counts once."""
        if not key.requests_per_minute:
            return
        now, recent = self._clock(), self._requests[key.name]
        while recent and recent[oldest := next(iter(recent))] <= now - _MINUTE:
            del recent[oldest]
        if request_id not in recent and len(recent) >= key.requests_per_minute:
            raise _too_fast(key, [*recent.values()][-key.requests_per_minute] + _MINUTE - now)
        recent.setdefault(request_id, now)

    async def admit_among_servers(self, shared: SharedState, key: ApiKey, request_id: str) -> None:
        """As `admit`, over all the servers. While they cannot be asked, it refuses nothing."""
        with suppress(UnavailableError):
            limit, window = key.requests_per_minute, f"auth rate {key.name}"
            if limit and (seconds := await shared.admit(window, request_id, limit, _MINUTE)):
                raise _too_fast(key, seconds)


def _too_fast(key: ApiKey, seconds: float) -> RateLimitError:
    return RateLimitError(
        f'The key "{key.name}" has made its {key.requests_per_minute:,} requests for this minute.',
        f"Try again in {math.ceil(seconds)} s, or have its `requests_per_minute` raised.",
        retry_after=math.ceil(seconds),
    )


@dataclass(eq=False)
class _InFlight:
    """A request that has yet to be charged."""

    events: Events
    prompt: object
    """Choices that share a prompt have the same."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    started: bool = False
    stopped: bool = False


@dataclass
class _Group:
    """The requests of one HTTP request, one for each choice and prompt. They are admitted as a whole."""

    allowance: int
    """What the key had left when the first came."""
    estimates: dict[object, int] = field(default_factory=dict)
    """The tokens of each prompt."""
    started: set[object] = field(default_factory=set)
    """The prompts that a model has accepted."""
    flights: set[_InFlight] = field(default_factory=set)

    def waiting_tokens(self) -> int:
        return sum(self.estimates[prompt] for prompt in {each.prompt for each in self.flights} - self.started)


class TokenQuotas:
    """Counts the requests in flight too, so that a quota holds however many of them run at once."""

    def __init__(self, usage: UsageCounter, clock: Callable[[], float], others: SharedUsage | None) -> None:
        self._usage, self._clock, self._others = usage, clock, others
        self._groups: defaultdict[str, dict[str, _Group]] = defaultdict(dict)
        """By the key's name, and then by request id."""
        self._uncharged: defaultdict[str, int] = defaultdict(int)
        """The tokens that their requests have used so far."""

    def running(self) -> dict[str, int]:
        """For each key that has requests in flight, the tokens that those have used so far."""
        return {name: self._uncharged[name] for name, groups in self._groups.items() if groups}

    async def meter(
        self, key: ApiKey, caller: Caller, request: Request, call_next: Callable[[Request], Events]
    ) -> AsyncIterator[Event | Result]:
        """Pass the request on if the key has tokens for it, and end its reply when they run out."""
        await self._usage.refresh(key.name)
        if self._others:
            await self._others.refresh(key.name)
        group = self._groups[key.name].get(request_id := caller.request_id) or self._new_group(key)
        prompt = (isinstance(request, GenerateRequest) and request.prompt_id) or object()
        if prompt not in group.estimates:
            self._admit(key, group, request, prompt)
        events = call_next(structs.replace(request, max_prompt_tokens=group.allowance))
        self._groups[key.name][request_id] = group
        group.flights.add(flight := _InFlight(events, prompt))
        try:
            self._stop_waiting(key)
            async for event in events:
                is_stopped = isinstance(event, Failed) and flight.stopped
                if is_stopped and not (group.started and type(request) is GenerateRequest):
                    raise self._spent(key)
                if is_stopped or (
                    isinstance(event, Piece) and flight.completion_tokens and self._left(key) <= -_OVERDRAFT
                ):
                    if caller.preemptible:  # It is sent again, to be answered whole.
                        raise self._spent(key)
                    yield Warned("quota_spent", f"The reply was cut short. {self._spent(key).cause}")
                    usage = Usage(
                        prompt_tokens=flight.prompt_tokens, completion_tokens=flight.completion_tokens
                    )
                    yield Finished(reason="length", usage=usage)
                    return
                if (
                    isinstance(event, Failed)
                    and event.code == RateLimitError.code
                    and "prompt_tokens" in event.details
                ):
                    raise self._too_long(key, group, f"{event.details['prompt_tokens']:,}")
                self._count(key, group, flight, event)
                yield event
        finally:
            group.flights.remove(flight)
            if not group.flights:
                del self._groups[key.name][request_id]
            self._uncharged[key.name] -= flight.prompt_tokens + flight.completion_tokens

    def _new_group(self, key: ApiKey) -> _Group:
        if (left := self._left(key)) <= 0:
            raise self._spent(key)
        if sum(other.waiting_tokens() for other in self._groups[key.name].values()) >= _ESTIMATE_SLACK * left:
            cause = f'The key "{key.name}" has {left:,} tokens left today, and earlier requests need them.'
            raise RateLimitError(cause, "Send fewer at once.", retry_after=1)
        return _Group(left)

    def _admit(self, key: ApiKey, group: _Group, request: Request, prompt: object) -> None:
        estimate = estimate_prompt_tokens(request)
        if (total := sum(group.estimates.values()) + estimate) > _ESTIMATE_SLACK * group.allowance:
            raise self._too_long(key, group, f"about {total:,}")
        if isinstance(request, GenerateRequest) and request.choices > 1:
            limit = request.options.num_predict
            each = _SHORTEST_CHOICE if limit is None or limit < 0 else min(limit, _SHORTEST_CHOICE)
            if (needed := total + request.choices * each) > group.allowance:
                raise self._refusal(
                    f"With `n` = {request.choices}, the request needs at least {needed:,} tokens, "
                    f'and "{key.name}" has {group.allowance:,} left today.',
                    "Lower `n`, or try again after midnight UTC.",
                )
        group.estimates[prompt] = estimate

    def _count(self, key: ApiKey, group: _Group, flight: _InFlight, event: Event | Result) -> None:
        """Until the model gives its own count, a piece of a reply is a token."""
        if isinstance(event, Started):
            flight.started = True
            if flight.prompt not in group.started:
                group.started.add(flight.prompt)
                flight.prompt_tokens = event.prompt_tokens or group.estimates[flight.prompt]
                self._uncharged[key.name] += flight.prompt_tokens
        elif isinstance(event, Piece):
            flight.completion_tokens += 1
            self._uncharged[key.name] += 1
        else:
            return
        self._stop_waiting(key)

    def _stop_waiting(self, key: ApiKey) -> None:
        if self._left(key) <= 0:
            for flight in (each for group in self._groups[key.name].values() for each in group.flights):
                if not flight.started and not flight.stopped:
                    flight.stopped = True
                    flight.events.close()

    def _left(self, key: ApiKey) -> int:
        elsewhere = self._others.today(key.name) if self._others else 0
        return (key.tokens_per_day or 0) - self._usage.today(key.name) - self._uncharged[key.name] - elsewhere

    def _spent(self, key: ApiKey) -> RateLimitError:
        return self._refusal(f'The key "{key.name}" has used its {key.tokens_per_day:,} tokens for today.')

    def _too_long(self, key: ApiKey, group: _Group, tokens: str) -> RateLimitError:
        return self._refusal(
            f'The request has {tokens} tokens, and "{key.name}" has {group.allowance:,} left today.'
        )

    def _refusal(self, cause: str, remedy: str = _WAIT_FOR_A_NEW_DAY) -> RateLimitError:
        return RateLimitError(cause, remedy, retry_after=math.ceil(_DAY - self._clock() % _DAY))
