"""Holds each key to its requests per minute and its tokens per day, by the key's name."""

import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from moorage.plugins.auth.usage import UsageCounter
from moorage.sdk import (
    ApiKey,
    Event,
    Events,
    Failed,
    Finished,
    Piece,
    RateLimitError,
    Request,
    Result,
    Started,
    Usage,
    Warned,
    estimate_prompt_tokens,
)

_MINUTE, _DAY = 60, 86400
_OVERDRAFT = 64
"""The tokens beyond its quota that a key's running replies may share, so that a short one can end."""
_ESTIMATE_SLACK = 2
"""An estimate of a prompt's tokens is seldom more than this many times their number."""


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
            wait = math.ceil([*recent.values()][-key.requests_per_minute] + _MINUTE - now)
            raise RateLimitError(
                f'The key "{key.name}" has made its {key.requests_per_minute:,} requests for this minute.',
                f"Try again in {wait} s, or have its `requests_per_minute` raised.",
                retry_after=wait,
            )
        recent.setdefault(request_id, now)


@dataclass(eq=False)
class _InFlight:
    """A request that has yet to be charged."""

    events: Events
    estimate: int
    """Its prompt's tokens, until the model has counted them. Then it is 0."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    started: bool = False
    refusal: RateLimitError | None = None


class TokenQuotas:
    """Counts the requests in flight too, so that a quota holds however many of them run at once."""

    def __init__(self, usage: UsageCounter, clock: Callable[[], float]) -> None:
        self._usage, self._clock = usage, clock
        self._in_flight: defaultdict[str, set[_InFlight]] = defaultdict(set)
        self._uncharged: defaultdict[str, int] = defaultdict(int)
        """The tokens that those requests have used so far."""

    async def meter(
        self, key: ApiKey, request: Request, call_next: Callable[[Request], Events]
    ) -> AsyncIterator[Event | Result]:
        """Pass the request on if the key has tokens for it, and end its reply when they run out."""
        await self._usage.refresh(key.name)
        self._check(key, estimate := estimate_prompt_tokens(request))
        flight = _InFlight(call_next(request), estimate)
        self._in_flight[key.name].add(flight)
        try:
            async for event in flight.events:
                if isinstance(event, Failed) and flight.refusal:
                    raise flight.refusal
                if isinstance(event, Piece) and flight.completion_tokens and self._left(key) <= -_OVERDRAFT:
                    yield Warned("quota_spent", f"The reply was cut short. {self._spent(key).cause}")
                    usage = Usage(
                        prompt_tokens=flight.prompt_tokens, completion_tokens=flight.completion_tokens
                    )
                    yield Finished(reason="length", usage=usage)
                    return
                self._count(key, flight, event)
                yield event
        finally:
            self._in_flight[key.name].remove(flight)
            self._uncharged[key.name] -= flight.prompt_tokens + flight.completion_tokens

    def _check(self, key: ApiKey, estimate: int) -> None:
        if (left := self._left(key)) <= 0:
            raise self._spent(key)
        if estimate > _ESTIMATE_SLACK * left:
            raise self._refusal(
                f'The request has about {estimate:,} tokens, and "{key.name}" has {left:,} left today.'
            )
        if sum(other.estimate for other in self._in_flight[key.name]) >= _ESTIMATE_SLACK * left:
            cause = f'The key "{key.name}" has {left:,} tokens left today, and earlier requests need them.'
            raise RateLimitError(cause, "Send fewer at once.", retry_after=1)

    def _count(self, key: ApiKey, flight: _InFlight, event: Event | Result) -> None:
        """Until the model gives its own count, a piece of a reply is a token."""
        if isinstance(event, Started):
            flight.started, flight.prompt_tokens = True, event.prompt_tokens or flight.estimate
            flight.estimate = 0
            self._uncharged[key.name] += flight.prompt_tokens
        elif isinstance(event, Piece):
            flight.completion_tokens += 1
            self._uncharged[key.name] += 1
        else:
            return
        if self._left(key) <= 0:
            for waiting in (
                each for each in self._in_flight[key.name] if not each.started and not each.refusal
            ):
                waiting.refusal = self._spent(key)
                waiting.events.close()

    def _left(self, key: ApiKey) -> int:
        return (key.tokens_per_day or 0) - self._usage.today(key.name) - self._uncharged[key.name]

    def _spent(self, key: ApiKey) -> RateLimitError:
        return self._refusal(f'The key "{key.name}" has used its {key.tokens_per_day:,} tokens for today.')

    def _refusal(self, cause: str) -> RateLimitError:
        remedy = "Try again after midnight UTC, or have its `tokens_per_day` raised."
        return RateLimitError(cause, remedy, retry_after=math.ceil(_DAY - self._clock() % _DAY))
