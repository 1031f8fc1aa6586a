"""Times a model through ordinary requests, so that its settings and any draft count as they do in use."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from msgspec import Struct

from moorage.plugins.control import wire
from moorage.plugins.control.printing import Style
from moorage.plugins.control.session import Session
from moorage.plugins.control.wording import where
from moorage.sdk import UNMEASURED, Failed, Finished, Options, Started, Usage, Warned
from moorage.sdk.terminal import show_progress

_REPLY_TOKENS = 96
_PROMPT_WORDS = 480
"""With a template, about the 512 tokens that a plan's prediction is for."""
_STREAMS = 4
_WORDS = (
    *("house", "river", "night", "stone", "light", "bird", "road", "tree", "ship", "king", "door", "fire"),
    *("horse", "water", "field", "town", "wind", "book", "child", "moon", "hill", "rain", "gold", "wall"),
)
"""Each is one token in most vocabularies."""


class Speeds(Struct, frozen=True, kw_only=True):
    """None where there is no prediction, or nothing was measured."""

    model: str
    runs_on: str
    tokens_per_second: float | None
    predicted_tokens_per_second: float | None
    prompt_tokens_per_second: float | None
    predicted_prompt_tokens_per_second: float | None
    four_streams_tokens_per_second: float | None


async def measure(session: Session, model: str, rounds: int, *, streams: bool) -> Speeds:
    await session.describe(model)  # Planning an unknown name would ask a registry.
    await show_progress(session.prepare(model))
    plan, benchmark = await session.plan(model), _Benchmark(session, model)
    await benchmark.ask("Hello.", 1)

    async def median(once: Callable[[], Awaitable[float | None]]) -> float | None:
        rates = [rate for _ in range(rounds) if (rate := await once())]
        return round(statistics.median(rates), 2) if rates else None

    return Speeds(
        model=model,
        runs_on=where(benchmark.placement),
        tokens_per_second=await median(benchmark.one_reply),
        predicted_tokens_per_second=plan.tokens_per_second,
        prompt_tokens_per_second=await median(benchmark.prompt),
        predicted_prompt_tokens_per_second=plan.prompt_tokens_per_second,
        four_streams_tokens_per_second=await median(benchmark.replies_at_once) if streams else None,
    )


class _Benchmark:
    """Every prompt is new, so that none comes from the prefix cache."""

    def __init__(self, session: Session, model: str) -> None:
        self._session, self._model = session, model
        self._style = Style(wrap=False, verbose=False, thinking=False)
        self.placement = UNMEASURED

    async def one_reply(self) -> float | None:
        usage = await self._story()
        return _rate(usage.completion_tokens, usage.completion_seconds)

    async def replies_at_once(self) -> float | None:
        started = time.perf_counter()
        usages = await asyncio.gather(*(self._story() for _ in range(_STREAMS)))
        return _rate(sum(usage.completion_tokens for usage in usages), time.perf_counter() - started)

    async def prompt(self) -> float | None:
        words = min(_PROMPT_WORDS, self.placement.context // 2 or _PROMPT_WORDS)
        usage = await self.ask(" ".join(random.choices(_WORDS, k=words)), 1)
        return _rate(usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds)

    async def ask(self, text: str, tokens: int) -> Usage:
        turn, options = (
            wire.ChatMessage(role="user", content=text),
            Options(num_predict=tokens, temperature=1),
        )
        body, usage = wire.ChatBody(model=self._model, messages=(turn,), options=options), Usage()
        async with aclosing(self._session.chat(body)) as events:
            async for event in events:
                match event:
                    case Started():
                        self.placement = event.placement
                    case Warned():
                        self._style.warn(event)
                    case Failed():
                        raise event.error()
                    case Finished():
                        usage = event.usage
        return usage

    async def _story(self) -> Usage:
        subjects = "a {}, a {} and a {}".format(*random.sample(_WORDS, 3))
        return await self.ask(f"Write a long story about {subjects}.", _REPLY_TOKENS)


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if seconds else None
