"""One job inside the batcher."""

import math
from collections.abc import Callable

from moorage.sdk import BadRequestError, Floats, Job, Logprob, ModelSettings, MoorageError, Usage, Warned
from moorage.sdk.batcher import _logprobs as logprobs
from moorage.sdk.batcher._host_cache import Saved
from moorage.sdk.batcher._ngram import NgramProposer
from moorage.sdk.batcher._output import Reason, Reply
from moorage.sdk.batcher._primitives import Sampler, Traits
from moorage.sdk.batcher._slots import Slot
from moorage.sdk.batcher._thinking import ThinkingLimit
from moorage.sdk.batcher._tokens import flatten

Clock = Callable[[], float]


class Request:
    """A job's tokens, sampler and reply. None of it is in the pool, so it survives being preempted."""

    def __init__(
        self, job: Job, sampler: Sampler, traits: Traits, settings: ModelSettings, clock: Clock
    ) -> None:
        self.tokens, self.images = flatten(job.prompt, traits.vocabulary)
        """The prompt, then the reply so far."""
        self.scope, self.reuses_prefix = job.scope, job.cache_prompt
        self.prompt_length = len(self.tokens)
        self.repeatable = sampler.repeatable
        self.seeded = job.options.seed not in (None, -1)
        self.over = False
        """Finished, failed or cancelled: it emits nothing more."""
        self.following = False
        """Held back, because a running request is reading the start of the same prompt."""
        self._job = job
        self._sampler = sampler
        self._clock = clock
        self.max_context = job.max_context
        self.saved: Saved | None = None
        """Its sequence, while it waits for a resized context."""
        self._reply = Reply(job, 0)
        self.bound(traits.context)
        # A fast-forwarded token has no row of logits to report or to process.
        needs_every_row = job.logprobs is not None or bool(job.logits_processors)
        self._fast_forward = settings.fast_forward and job.grammar is not None and not needs_every_row
        self._thinking = job.thinking_budget and ThinkingLimit(job.thinking_budget, job.tokenizer)
        self._cached: int | None = None
        self._seated_at = 0.0
        self._read_at: float | None = None
        self._warned = False
        if self._fast_forward and self.room > 1:
            self.tokens += sampler.fast_forward(self.room - 1)
        self.guesses = (
            NgramProposer(self.tokens, job.tokenizer.vocabulary.ends) if settings.speculation else None
        )

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.prompt_length + self._reply.limit - len(self.tokens)

    @property
    def may_grow(self) -> bool:
        return self.max_context > self._context

    @property
    def stalled(self) -> bool:
        """Whether the reply has reached the end of the context, and waits for that to grow."""
        return not self.room and self._reply.count > 0 and not self.over

    def bound(self, context: int) -> None:
        """Hold the reply to a context of this size. One that has stalled ends, if that is all it will get."""
        room, wanted = context - self.prompt_length, self._job.options.num_predict
        self._context = context
        self._reply.limit = room if wanted is None or wanted < 0 else min(wanted, room)
        if self.stalled:
            self._report()

    def seated(self, slot: Slot) -> None:
        self.saved = None
        slot.prompt_length = self.prompt_length
        if self._cached is None:
            self._cached = min(len(slot.tokens), self.prompt_length)
            self._seated_at = self._clock()

    def advance(self, logits: Floats) -> None:
        """Add the token that follows `logits`, and those that the grammar then forces."""
        if self._read_at is None:
            self._read_at = self._clock()
            self._report()
        if not self.over:
            try:
                self._sample(logits)
            except MoorageError as error:
                self.fail(error)

    def preempted(self) -> None:
        if not self._warned and not self.over:
            self._warned = True
            message = (
                "The context was full, so this reply paused for older ones. Raise `context` to avoid it."
            )
            self._job.emit(Warned("request_suspended", message))

    suspended = preempted  # its name in 0.1

    def fail(self, error: MoorageError) -> None:
        if not self.over:
            self.over = True
            self._job.emit(error.event())

    def _sample(self, logits: Floats) -> None:
        sampler, job, logprob = self._sampler, self._job, None
        own = None if job.logprobs is None else logprobs.log_softmax(logits)
        if job.logits_processors:
            for process in job.logits_processors.values():
                process(self.tokens[self.prompt_length :], logits)
        if self._thinking and (due := self._thinking.due()) is not None:
            logits.fill(-math.inf)  # through the sampler, so that its grammar and penalties follow
            logits[due] = 0
        try:
            token = sampler.sample(logits)
        except MoorageError as error:
            if job.logits_processors and logits.max() == -math.inf:
                raise _no_token_left(job) from error
            raise
        if own is not None and job.logprobs is not None:
            logprob = logprobs.describe(token, own, job.logprobs, job.tokenizer)
        self.tokens.append(token)
        if self._fast_forward and self.room:
            self.tokens += sampler.fast_forward(self.room)
        self._report(logprob)

    def _report(self, logprob: Logprob | None = None) -> None:
        """Pass on the tokens that the reply has not seen, and end it if one of them does."""
        reply = self._reply
        reason: Reason | None = None if reply.count < reply.limit else "length"
        for token in self.tokens[self.prompt_length + reply.count :]:
            reason = reply.add(token, logprob)
            if self._thinking:
                self._thinking.add(token)
            if reason or self.over:
                break
        if self._sampler.complete:
            reason = "stop"
        outgrown = reason == "length" and reply.limit != self._job.options.num_predict
        if reason and not self.over and not (outgrown and self.may_grow):
            self.over = True
            if outgrown:
                message = (
                    f"The reply was cut off at the end of the context of {self._context:,} tokens. "
                    "Raise `context`, or shorten the prompt."
                )
                self._job.emit(Warned("reply_truncated", message))
            reply.finish(reason, self._usage())

    def _usage(self) -> Usage:
        now = self._clock()
        read_at = now if self._read_at is None else self._read_at
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=self._cached or 0,
            completion_tokens=self._reply.count,
            prompt_seconds=read_at - self._seated_at,
            completion_seconds=now - read_at,
        )


def _no_token_left(job: Job) -> MoorageError:
    plugins = " or ".join(f'"{plugin}"' for plugin in job.logits_processors)
    return BadRequestError(
        f"Plugin {plugins} banned every token that the request allows next.",
        "Loosen the format or the tools, or ask the plugin to ban less.",
    )
