"""One job inside the batcher: its tokens, its sampling and its end."""

import math
from collections.abc import Callable

from moorage.sdk import (
    BACKGROUND_PRIORITY,
    BadRequestError,
    Floats,
    Job,
    Logprob,
    ModelSettings,
    MoorageError,
    PromptLogprobs,
    Usage,
    Warned,
)
from moorage.sdk.batcher import _logprobs as logprobs
from moorage.sdk.batcher._host_cache import HostCacheEntry
from moorage.sdk.batcher._output import Reason, Reply
from moorage.sdk.batcher._primitives import Sampler, Traits
from moorage.sdk.batcher._prompt_logprobs import PromptScores
from moorage.sdk.batcher._slots import Slot
from moorage.sdk.batcher._suffix import SuffixProposer
from moorage.sdk.batcher._thinking import ThinkingLimit
from moorage.sdk.batcher._tokens import flatten

Clock = Callable[[], float]

_CONTEXT_FULL = "The context was full, so this reply paused for older ones. Raise `context` to avoid it."


class Request:
    """A job's tokens, sampler and reply. None of it is in the KV cache, so it survives preemption."""

    def __init__(
        self, job: Job, sampler: Sampler, traits: Traits, settings: ModelSettings, clock: Clock
    ) -> None:
        self.tokens, self.images = flatten(job.prompt, traits.vocabulary)
        """The prompt, then the reply so far."""
        self.scope, self.reuses_prefix = job.scope, job.cache_prompt
        self.adapters = job.adapters
        self.prompt_length = len(self.tokens)
        self.priority, self.background = job.priority, job.priority >= BACKGROUND_PRIORITY
        self.number = 0
        """Orders requests by their arrival."""
        self.scores = PromptScores.of(job, self.tokens) if job.prompt_logprobs else None
        self.repeatable = sampler.repeatable
        self.gumbel = sampler.gumbel
        self.needs_same_batches = self.repeatable and (
            bool(self.images or job.adapters) or not traits.batch_invariant
        )
        """Whether it repeats its reply only if it is batched, and so rounded, in the same way each time."""
        self.may_use_draft_model = not (self.needs_same_batches and job.options.seed not in (None, -1))
        self.notes_alternatives = True
        self.drafted = self.accepted = 0
        self.finished = False
        """Finished, failed or cancelled: it emits nothing more."""
        self.awaits_prefix = False
        """Whether it waits for a running request to prefill a prefix that the two share."""
        self._job = job
        self._sampler = sampler
        self._clock = clock
        self.max_context = job.max_context
        self.saved: HostCacheEntry | None = None
        """Its swapped-out sequence, while it waits for a resized context or for more urgent jobs."""
        self.reserved = 0
        """The bytes of the host cache that stand for `saved`."""
        self._reply = Reply(job, 0)
        self.set_context(traits.context)
        # A fast-forwarded token has no row of logits to report or to process.
        needs_every_row = job.logprobs is not None or bool(job.logits_processors)
        self._fast_forward = settings.fast_forward and job.grammar is not None and not needs_every_row
        self._thinking = job.thinking_budget and ThinkingLimit(job.thinking_budget, job.tokenizer)
        self._cached: int | None = None
        self._admitted_at = 0.0
        self._prefilled_at: float | None = None
        self._warned = False
        if self._fast_forward and self.tokens_left > 1:
            self.tokens += sampler.fast_forward(self.tokens_left - 1)
        ends = job.tokenizer.vocabulary.ends
        self.proposer = SuffixProposer(self.tokens, ends, self.gumbel) if settings.speculation else None

    @property
    def tokens_left(self) -> int:
        """How many more tokens the reply may have."""
        return self.prompt_length + self._reply.limit - len(self.tokens)

    @property
    def needs_logits_from(self) -> int:
        """The first of its tokens after which logits are needed. A cached prefix may reach up to that one."""
        scores = self.scores
        return (len(scores.logprobs) if scores and not scores.complete else len(self.tokens)) - 1

    @property
    def cached_tokens(self) -> int:
        return self._cached or 0

    @property
    def may_grow(self) -> bool:
        return self.max_context > self._context

    @property
    def at_context_end(self) -> bool:
        """Whether the reply has reached the end of the context, and waits for that to grow."""
        return not self.tokens_left and self._reply.count > 0 and not self.finished

    def set_context(self, context: int) -> None:
        """Limit the reply to a context of this size. One that is at the end of its last context finishes."""
        tokens_left, wanted = context - self.prompt_length, self._job.options.num_predict
        self._context = context
        self._reply.limit = tokens_left if wanted is None or wanted < 0 else min(wanted, tokens_left)
        if self.at_context_end:
            self._report()

    def admitted(self, slot: Slot) -> None:
        self.saved, self.reserved = None, 0
        slot.prompt_length, slot.background = self.prompt_length, self.background
        if self._cached is None:
            self._cached = min(len(slot.tokens), self.prompt_length)
            self._admitted_at = self._clock()

    def score_prompt(self, rows: Floats) -> None:
        assert self.scores
        self.scores.score_next(rows, self._job)

    def sample_next(self, logits: Floats) -> None:
        """Sample the next token from `logits`, and append any that the grammar then forces."""
        if self._prefilled_at is None:
            self._prefilled_at = self._clock()
            if self.scores and not self.finished:
                self._job.emit(PromptLogprobs(tuple(self.scores.logprobs)))
            self._report()
        if not self.finished:
            try:
                self._sample(logits)
            except MoorageError as error:
                self.fail(error)

    def preempted(self, message: str = _CONTEXT_FULL) -> None:
        if not self._warned and not self.finished:
            self._warned = True
            self._job.emit(Warned("request_suspended", message))

    def fail(self, error: MoorageError) -> None:
        if not self.finished:
            self.finished = True
            self._job.emit(error.event())

    def _sample(self, logits: Floats) -> None:
        sampler, job, logprob = self._sampler, self._job, None
        model_logprobs = None if job.logprobs is None else logprobs.log_softmax(logits)
        if job.logits_processors:
            for process in job.logits_processors.values():
                process(self.tokens[self.prompt_length :], logits)
        if self._thinking and (forced_token := self._thinking.forced_token()) is not None:
            logits.fill(-math.inf)  # The sampler must still see it, for its grammar and penalties.
            logits[forced_token] = 0
        try:
            token = sampler.sample(logits)
        except MoorageError as error:
            if job.logits_processors and logits.max() == -math.inf:
                raise _no_token_left(job) from error
            raise
        if model_logprobs is not None and job.logprobs is not None:
            logprob = logprobs.describe(token, model_logprobs, job.logprobs, job.tokenizer)
        self.tokens.append(token)
        if self.proposer and self.notes_alternatives:
            self.proposer.note_alternatives(logits)
        if self._fast_forward and self.tokens_left:
            self.tokens += sampler.fast_forward(self.tokens_left)
        self._report(logprob)

    def _report(self, logprob: Logprob | None = None) -> None:
        """Pass on the tokens that the reply has not seen, and end it if one of them does."""
        reply = self._reply
        reason: Reason | None = None if reply.count < reply.limit else "length"
        for token in self.tokens[self.prompt_length + reply.count :]:
            reason = reply.add(token, logprob)
            if self._thinking:
                self._thinking.add(token)
            if reason or self.finished:
                break
        if self._sampler.complete:
            reason = "stop"
        outgrown = reason == "length" and reply.limit != self._job.options.num_predict
        if reason and not self.finished and not (outgrown and self.may_grow):
            self.finished = True
            if outgrown:
                message = (
                    f"The reply was cut off at the end of the context of {self._context:,} tokens. "
                    "Raise `context`, or shorten the prompt."
                )
                self._job.emit(Warned("reply_truncated", message))
            reply.finish(reason, self._usage())

    def _usage(self) -> Usage:
        now = self._clock()
        prefilled_at = now if self._prefilled_at is None else self._prefilled_at
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            completion_tokens=self._reply.count,
            prompt_seconds=prefilled_at - self._admitted_at,
            completion_seconds=now - prefilled_at,
            draft_tokens=self.drafted,
            accepted_draft_tokens=self.accepted,
        )


def _no_token_left(job: Job) -> MoorageError:
    plugins = " or ".join(f'"{plugin}"' for plugin in job.logits_processors)
    return BadRequestError(
        f"Plugin {plugins} banned every token that the request allows next.",
        "Loosen the format or the tools, or ask the plugin to ban less.",
    )
