"""The log-probabilities of a prompt's own tokens, and their cache.

A cached prefix has no logits any more. So a prompt can skip only those tokens whose scores are known too.
"""

from collections import deque
from dataclasses import dataclass

from moorage.sdk import Floats, Job, Logprob
from moorage.sdk.batcher._logprobs import describe, log_softmax
from moorage.sdk.batcher._tokens import common_prefix

_MAX_PROMPTS = 64
_MAX_LOGPROBS = 100_000
"""About 15 MiB."""


@dataclass(eq=False, slots=True)
class PromptScores:
    """One prompt's scores so far. It outlives its job, and holds nothing else of it."""

    scope: str
    tokens: list[int]
    alternatives: int
    logprobs: list[Logprob]
    """One for each token from the start. The first has no context, and so stands as certain."""

    @classmethod
    def of(cls, job: Job, tokens: list[int]) -> "PromptScores":
        first = Logprob(token=tokens[0], piece=job.tokenizer.piece(tokens[0]), logprob=0)
        return cls(job.scope, tokens.copy(), job.logprobs or 0, [first])

    @property
    def complete(self) -> bool:
        return len(self.logprobs) == len(self.tokens)

    def score_next(self, rows: Floats, job: Job) -> None:
        for row in rows:
            token = self.tokens[len(self.logprobs)]
            self.logprobs.append(describe(token, log_softmax(row), self.alternatives, job.tokenizer))

    def can_serve(self, other: "PromptScores") -> bool:
        return (self.scope, self.alternatives) == (other.scope, other.alternatives)


class PromptScoreCache:
    """The latest prompts that were scored, or are being scored."""

    def __init__(self) -> None:
        self._prompts: deque[PromptScores] = deque(maxlen=_MAX_PROMPTS)

    def add(self, scores: PromptScores) -> None:
        prompts = self._prompts
        prompts.append(scores)
        while len(prompts) > 1 and sum(len(p.tokens) * (1 + p.alternatives) for p in prompts) > _MAX_LOGPROBS:
            prompts.popleft()

    def fill(self, scores: PromptScores) -> None:
        """Give a prompt the scores of as many of its first tokens as any other has."""
        for other in self._prompts:
            if other.can_serve(scores):
                scores.logprobs += other.logprobs[
                    len(scores.logprobs) : common_prefix(other.tokens, scores.tokens)
                ]
