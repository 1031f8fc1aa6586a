"""The one object that stands for a request, and the books that are kept on all of them."""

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
from moorage.core.scheduler import ScheduledRequest
from moorage.core.serving.instances import LoadRequest, ModelInstance
from moorage.core.types.events import Usage, Warned
from moorage.core.types.requests import Caller, GenerateRequest, Request
from moorage.core.types.status import KeyUsage, Observation, RecentWarning, RequestEnded, RequestStatus

_RECENT_WARNINGS = 50
_RECENT_PROMPTS = 1024
_RATE_SECONDS = 5


@dataclass(eq=False, kw_only=True)
class RequestState(ScheduledRequest):
    """One request, from its arrival to its end. It is also what the scheduler queues."""

    caller: Caller
    kind: str
    name: str = ""
    """Of its model, once that is found. `model` is the key of the instance that serves it."""
    began: float = field(default_factory=time.monotonic)
    load: LoadRequest = field(init=False)
    """What to load, if its model is not loaded."""
    admitted: asyncio.Future[ModelInstance | None] = field(init=False)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """A plugin may pass a request on more than once, and each pass waits for the one before."""
    scheduled: bool = False
    """Whether it has passed the plugins, and waits for its model or runs on it."""
    running: bool = False
    started: bool = False
    """Whether its reply has begun, after which it cannot be tried again."""
    usage: Usage = field(default_factory=Usage)
    passes: int = 0
    """How many times it has run on a model."""
    prompt_id: str = ""
    repeats_prompt: bool = False
    """Whether another choice with its `prompt_id` is charged for the prompt."""
    first_token_seconds: float | None = None
    load_seconds: float = 0
    warnings: list[Warned] = field(default_factory=list)
    scope: asyncio.Timeout | None = None
    """Set while it runs. It holds the request's task, whose exception may hold this state."""
    abort_error: MoorageError | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def abort(self, error: MoorageError) -> None:
        """End the request from outside."""
        if self.scope and self.abort_error is None:
            self.abort_error = error
            self.scope.reschedule(0)


class RequestTracker:
    def __init__(self, observe: Callable[[Observation], None]) -> None:
        self.active: set[RequestState] = set()
        self.usage: dict[str, KeyUsage] = {}
        self.warnings: dict[tuple[str, ...], RecentWarning] = {}
        """The latest last."""
        self.idle = asyncio.Event()
        self.idle.set()
        self._observe = observe
        self._charged_prompts: deque[str] = deque(maxlen=_RECENT_PROMPTS)
        """A choice that came by way of another server may arrive after the first has started, or ended."""
        self._tokens: deque[list[int]] = deque(maxlen=_RATE_SECONDS + 1)

    @asynccontextmanager
    async def track(self, caller: Caller, request: Request) -> AsyncIterator[RequestState]:
        state = RequestState(caller=caller, kind=request.kind, owner=caller.key, priority=caller.priority)
        state.preemptible = caller.preemptible
        if isinstance(request, GenerateRequest) and request.prompt_id:
            state.prompt_id, state.repeats_prompt = (
                request.prompt_id,
                request.prompt_id in self._charged_prompts,
            )
        outcome, started_at = "failed", datetime.now(UTC)
        try:
            try:
                async with asyncio.timeout(None) as state.scope:
                    self.active.add(state)
                    self.idle.clear()
                    yield state
            except TimeoutError as timeout:
                raise state.abort_error or timeout from None
            outcome = "ok"
        except (MoorageError, asyncio.CancelledError) as error:
            outcome = error.code if isinstance(error, MoorageError) else "cancelled"
            raise
        finally:
            state.scope = None
            self._end(state, outcome, started_at)

    def warn(self, state: RequestState, warning: Warned) -> None:
        """Keep a warning for `moorage ps`, and log it once for each cause."""
        state.warnings.append(warning)
        caller, (code, message) = state.caller, (warning.code, warning.message)
        # A cut is one cause whatever its numbers; a field's fault is one cause for each field.
        cause = (state.name, caller.key, caller.client, code, "" if code.endswith("_truncated") else message)
        earlier = self.warnings.pop(cause, None)
        if earlier is None:
            log.warning(code, model=state.name, message=message, client=caller.client)
        self.warnings[cause] = RecentWarning(
            model=state.name,
            key=caller.key,
            client=caller.client,
            code=code,
            message=message,
            count=earlier.count + 1 if earlier else 1,
            last_seen=datetime.now(UTC),
        )
        if len(self.warnings) > _RECENT_WARNINGS:
            del self.warnings[next(iter(self.warnings))]

    def count(self, state: RequestState, prompt_tokens: int, completion_tokens: int) -> None:
        """Add to what a request has used."""
        state.usage = structs.replace(
            state.usage,
            prompt_tokens=state.usage.prompt_tokens + prompt_tokens,
            completion_tokens=state.usage.completion_tokens + completion_tokens,
        )
        second = int(time.monotonic())
        if not self._tokens or self._tokens[-1][0] != second:
            self._tokens.append([second, 0])
        self._tokens[-1][1] += completion_tokens

    def claim_prompt(self, state: RequestState) -> None:
        """Have this choice charged for the prompt that it shares, unless another already is."""
        if state.prompt_id and not state.repeats_prompt:
            self._charged_prompts.append(state.prompt_id)
            for other in self.active - {state}:
                other.repeats_prompt |= other.prompt_id == state.prompt_id

    def has_scheduled_sibling(self, state: RequestState) -> bool:
        """Whether another request of the same HTTP exchange is at a model."""
        request_id = state.caller.request_id
        return any(s.scheduled and s.caller.request_id == request_id for s in self.active if s is not state)

    def tokens_per_second(self) -> float:
        now = int(time.monotonic())
        recent = sum(tokens for second, tokens in self._tokens if now - _RATE_SECONDS <= second < now)
        return max(recent, 0) / _RATE_SECONDS

    def requests(self) -> tuple[RequestStatus, ...]:
        return tuple(
            RequestStatus(
                id=state.caller.request_id,
                model=state.name,
                key=state.caller.key,
                client=state.caller.client,
                running=state.running,
                seconds=round(state.seconds, 3),
                priority=state.caller.priority,
            )
            for state in sorted(self.active, key=lambda state: state.began)
        )

    def _end(self, state: RequestState, outcome: str, started_at: datetime) -> None:
        self.active.discard(state)
        if not self.active:
            self.idle.set()
        key, usage = state.caller.key, state.usage
        if state.repeats_prompt:
            usage = structs.replace(usage, prompt_tokens=0, cached_tokens=0)
        before = self.usage.get(key, KeyUsage())
        self.usage[key] = KeyUsage(
            requests=before.requests + 1,
            prompt_tokens=before.prompt_tokens + usage.prompt_tokens,
            completion_tokens=before.completion_tokens + usage.completion_tokens,
        )
        facts = {"kind": state.kind, "model": state.name, "key": key, "outcome": outcome}
        tokens = {
            name: getattr(usage, name) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
        }
        tokens |= {"estimated": True} if usage.estimated else {}
        log.info(
            "request_ended", **facts, **tokens, seconds=round(state.seconds, 3), address=state.caller.address
        )
        ended = RequestEnded(
            **facts,
            usage=usage,
            first_token_seconds=state.first_token_seconds,
            request_id=state.caller.request_id,
            traceparent=state.caller.traceparent,
            started_at=started_at,
        )
        self._observe(ended)
