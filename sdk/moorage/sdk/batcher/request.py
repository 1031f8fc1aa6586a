"""One job inside the batcher."""

from collections.abc import Callable

from moorage.sdk import Floats, Job, Logprob, ModelSettings, MoorageError, Usage, Warned
from moorage.sdk.batcher import logprobs
from moorage.sdk.batcher.drafts import Guesses
from moorage.sdk.batcher.primitives import Sampler, Traits
from moorage.sdk.batcher.reply import Reason, Reply
from moorage.sdk.batcher.slots import Slot
from moorage.sdk.batcher.tokens import flatten

Clock = Callable[[], float]


class Request:
    """A job's tokens, sampler and reply. None of it is in the pool, so it survives being suspended."""

    def __init__(
        self, job: Job, sampler: Sampler, traits: Traits, settings: ModelSettings, clock: Clock
    ) -> None:
        self.tokens, self.images = flatten(job.prompt, traits.vocabulary)
        """The prompt, then the reply so far."""
        self.scope = job.scope
        self.prompt_length = len(self.tokens)
        self.repeatable = sampler.repeatable
        self.over = False
        """Finished, failed or cancelled: it emits nothing more."""
        self.following = False
        """Held back, because a running request is reading the start of the same prompt."""
        self._job = job
        self._sampler = sampler
        self._clock = clock
        room, wanted = traits.context - self.prompt_length, job.options.num_predict
        self._reply = Reply(job, room if wanted is None or wanted < 0 else min(wanted, room))
        # A forced token has no row of logits, and so no log-probability to report.
        self._fast_forward = settings.fast_forward and job.grammar is not None and job.logprobs is None
        self._cached: int | None = None
        self._seated_at = 0.0
        self._read_at: float | None = None
        self._warned = False
        if self._fast_forward and self.room > 1:
            self.tokens += sampler.fast_forward(self.room - 1)
        self.guesses = Guesses(self.tokens, job.tokenizer.vocabulary.ends) if settings.speculation else None

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.prompt_length + self._reply.limit - len(self.tokens)

    def seated(self, slot: Slot) -> None:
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

    def suspended(self) -> None:
        if not self._warned and not self.over:
            self._warned = True
            message = (
                "The context was full, so this reply paused for older ones. Raise `context` to avoid it."
            )
            self._job.emit(Warned("request_suspended", message))

    def fail(self, error: MoorageError) -> None:
        if not self.over:
            self.over = True
            self._job.emit(error.event())

    def _sample(self, logits: Floats) -> None:
        sampler, job, logprob = self._sampler, self._job, None
        if job.logprobs is None:
            token = sampler.sample(logits)
        else:
            own = logprobs.log_softmax(logits)
            token = sampler.sample(logits)
            logprob = logprobs.describe(token, own, job.logprobs, job.tokenizer)
        self.tokens.append(token)
        if self._fast_forward and self.room:
            self.tokens += sampler.fast_forward(self.room)
        self._report(logprob)

    def _report(self, logprob: Logprob | None = None) -> None:
        """Pass on the tokens that the reply has not seen, and end it if one of them does."""
        reply = self._reply
        reason: Reason | None = None if reply.limit else "length"
        for token in self.tokens[self.prompt_length + reply.count :]:
            reason = reply.add(token, logprob)
            if reason or self.over:
                break
        if self._sampler.complete:
            reason = "stop"
        if reason and not self.over:
            self.over = True
            if reason == "length" and reply.limit != self._job.options.num_predict:
                context = self.prompt_length + reply.limit
                message = (
                    f"The reply was cut off at the end of the context of {context:,} tokens. "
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
