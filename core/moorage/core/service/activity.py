"""Keeps account of requests: those under way, their warnings, and what each key has used."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec import structs

from moorage.core.errors import MoorageError
from moorage.core.logs import log
from moorage.core.types.events import Usage, Warned
from moorage.core.types.requests import Caller
from moorage.core.types.status import KeyUsage, Observation, RecentWarning, RequestEnded, RequestStatus

_RECENT_WARNINGS = 50
_RATE_SECONDS = 5


@dataclass(eq=False)
class Visit:
    """One request, from its arrival to its end."""

    caller: Caller
    kind: str
    on_warning: Callable[[Warned], None] | None
    scope: asyncio.Timeout
    """Expired to end the request from outside."""
    model: str = ""
    cause: str = ""
    """Why its model would be loaded."""
    keep_alive: float | None = None
    running: bool = False
    started: bool = False
    """Whether its reply has begun, after which it cannot be tried again."""
    warnings: list[Warned] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    began: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None
    load_seconds: float = 0
    interruption: MoorageError | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def interrupt(self, error: MoorageError) -> None:
        if self.interruption is None:
            self.interruption = error
            self.scope.reschedule(0)


class Activity:
    def __init__(self, observe: Callable[[Observation], None]) -> None:
        self.visits: set[Visit] = set()
        self.usage: dict[str, KeyUsage] = {}
        self.idle = asyncio.Event()
        self.idle.set()
        self._observe = observe
        self._warnings: dict[tuple[str, ...], RecentWarning] = {}
        self._tokens: deque[list[int]] = deque(maxlen=_RATE_SECONDS + 1)

    @asynccontextmanager
    async def visit(
        self, caller: Caller, kind: str, on_warning: Callable[[Warned], None] | None
    ) -> AsyncIterator[Visit]:
        visit = Visit(caller, kind, on_warning, asyncio.timeout(None))
        outcome = "failed"
        try:
            try:
                async with visit.scope:
                    self.visits.add(visit)
                    self.idle.clear()
                    yield visit
            except TimeoutError as timeout:
                raise visit.interruption or timeout from None
            outcome = "ok"
        except MoorageError as error:
            outcome = error.code
            raise
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self._end(visit, outcome)

    def warn(self, visit: Visit, warning: Warned) -> None:
        """Tell the caller every time, and the log once for each cause."""
        if warning in visit.warnings:
            return
        visit.warnings.append(warning)
        if visit.on_warning:
            visit.on_warning(warning)
        caller = visit.caller
        # A cut is one cause whatever its numbers; a field's fault is one cause for each field.
        detail = "" if warning.code.endswith("_truncated") else warning.message
        cause = (visit.model, caller.key, caller.client, warning.code, detail)
        earlier = self._warnings.pop(cause, None)
        if earlier is None:
            log.warning(warning.code, model=visit.model, message=warning.message, client=caller.client)
        self._warnings[cause] = RecentWarning(
            model=visit.model,
            key=caller.key,
            client=caller.client,
            code=warning.code,
            message=warning.message,
            count=earlier.count + 1 if earlier else 1,
            last_seen=datetime.now(UTC),
        )
        if len(self._warnings) > _RECENT_WARNINGS:
            del self._warnings[next(iter(self._warnings))]

    def count_piece(self, visit: Visit) -> None:
        """Until the engine gives its count, a reply is counted by its pieces, each a token or more."""
        visit.first_token_seconds = visit.first_token_seconds or visit.seconds
        visit.usage = structs.replace(visit.usage, completion_tokens=visit.usage.completion_tokens + 1)
        self._count_tokens(1)

    def settle(self, visit: Visit, usage: Usage) -> Usage:
        """Take the engine's count, and return it with the times that only the server knows."""
        self._count_tokens(usage.completion_tokens - visit.usage.completion_tokens)
        visit.usage = structs.replace(usage, load_seconds=visit.load_seconds, total_seconds=visit.seconds)
        return visit.usage

    def tokens_per_second(self) -> float:
        now = int(time.monotonic())
        recent = sum(tokens for second, tokens in self._tokens if now - _RATE_SECONDS <= second < now)
        return max(recent, 0) / _RATE_SECONDS

    def recent_warnings(self) -> tuple[RecentWarning, ...]:
        return tuple(reversed(self._warnings.values()))

    def requests(self) -> tuple[RequestStatus, ...]:
        return tuple(
            RequestStatus(
                id=visit.caller.request_id,
                model=visit.model,
                key=visit.caller.key,
                client=visit.caller.client,
                running=visit.running,
                seconds=round(visit.seconds, 3),
            )
            for visit in sorted(self.visits, key=lambda visit: visit.began)
        )

    def _count_tokens(self, tokens: int) -> None:
        second = int(time.monotonic())
        if not self._tokens or self._tokens[-1][0] != second:
            self._tokens.append([second, 0])
        self._tokens[-1][1] += tokens

    def _end(self, visit: Visit, outcome: str) -> None:
        self.visits.discard(visit)
        if not self.visits:
            self.idle.set()
        key, usage = visit.caller.key, visit.usage
        before = self.usage.get(key, KeyUsage())
        self.usage[key] = KeyUsage(
            requests=before.requests + 1,
            prompt_tokens=before.prompt_tokens + usage.prompt_tokens,
            completion_tokens=before.completion_tokens + usage.completion_tokens,
        )
        log.info(
            "request_ended",
            kind=visit.kind,
            model=visit.model,
            key=key,
            outcome=outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            seconds=round(visit.seconds, 3),
        )
        self._observe(
            RequestEnded(
                model=visit.model,
                kind=visit.kind,
                key=key,
                outcome=outcome,
                usage=usage,
                first_token_seconds=visit.first_token_seconds,
            )
        )
