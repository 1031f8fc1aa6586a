"""When to ask a model for draft tokens, and how many of them to verify."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np

from moorage.sdk import Floats
from moorage.sdk.batcher._ngram import Price
from moorage.sdk.batcher._tokens import common_prefix

_BINS = 8
_MEMORY = 0.97
"""How much of the evidence about a bin is left after each further token in it."""
_PRIOR = 3.0
"""The draft's own probability counts as this many tokens of evidence."""
_NEGLIGIBLE = 8.0
"""A logit this far below the top adds nothing worth computing to the softmax."""

_OPENING_CREDIT, _MOST_CREDIT = 3.0, 8.0
"""In steps: what drafting may lose before it pauses."""
_ALLOWANCE = 0.004
"""The share of its time that a reply spends on finding out whether drafting pays again."""
_STAKE = 0.5
"""The credit that it starts again with."""
_HOPE = 0.9
"""With credit left, drafting is tried wherever this acceptance rate would pay."""


@dataclass(slots=True)
class _Record:
    """How often the target accepted a draft token, by how sure the draft was of it."""

    accepted: list[float] = field(default_factory=lambda: [0.0] * _BINS)
    tried: list[float] = field(default_factory=lambda: [0.0] * _BINS)
    rate: float = 0.7
    credit: float = _OPENING_CREDIT
    paused: bool = False

    def chance(self, confidence: float) -> float:
        index = _bin(confidence)
        return (self.accepted[index] + _PRIOR * confidence) / (self.tried[index] + _PRIOR)

    def add(self, confidence: float, accepted: bool) -> None:
        index = _bin(confidence)
        self.accepted[index] = self.accepted[index] * _MEMORY + accepted
        self.tried[index] = self.tried[index] * _MEMORY + 1
        self.rate += (1 - _MEMORY) * (accepted - self.rate)

    def earn(self, steps: float) -> None:
        self.credit = min(self.credit + steps, _MOST_CREDIT)
        self.paused = self.credit <= 0

    def save_up(self, reading: float) -> None:
        """For a step of a pause, which ends once the draft can afford `reading` what it has missed."""
        self.credit += _ALLOWANCE
        if self.credit >= reading + _STAKE:
            self.earn(-reading)


@dataclass(slots=True)
class _Draft:
    record: _Record
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    savings: list[float] = field(default_factory=list)
    """In steps, by how many of the tokens that were proposed hold."""

    def settle(self, tokens: list[int]) -> None:
        """Record how it fared against the reply's `tokens`, and begin the next."""
        chosen = tokens[self.start :]
        held = common_prefix(self.tokens, chosen)
        for index, confidence in enumerate(self.confidences[: min(held + 1, len(chosen))]):
            self.record.add(confidence, index < held)
        if self.savings:
            self.record.earn(self.savings[min(held, len(self.savings) - 1)])
        self.start, self.tokens, self.confidences, self.savings = len(tokens), [], [], []


class Drafter(ABC):
    """Drafts greedily, for as long as the next token is expected to save more time than it takes.

    `step_cost` is the time of one prediction, as a share of the target's step with one token.
    """

    def __init__(self, step_cost: float) -> None:
        self._step_cost = step_cost
        self._sampled = _Record()
        """Shared by sampled replies: chance, more than their subject, decides what they accept."""
        self._drafts: dict[int, _Draft] = {}

    @abstractmethod
    def predict(self, sequence: int, tokens: list[int], drafted: list[int]) -> Generator[Floats]:
        """Yield the logits after `tokens`, and then after each token that the caller adds to `drafted`."""

    def reading(self, sequence: int, tokens: list[int]) -> float:
        """The target's steps that it would take to catch up with `tokens`."""
        return 0.0

    def assign(self, sequence: int, tokens: list[int], *, greedy: bool = True) -> None:
        """Begin to follow another request."""
        self._drafts[sequence] = _Draft(_Record() if greedy else self._sampled)

    def chance(self, sequence: int) -> float:
        """That its next token is accepted."""
        return self._drafts[sequence].record.rate

    def propose(self, sequence: int, tokens: list[int], limit: int, price: Price) -> list[int]:
        draft, cost = self._drafts[sequence], self._step_cost
        record = draft.record
        draft.settle(tokens)
        if record.paused:
            record.save_up(self.reading(sequence, tokens))
        catch_up = cost * (price.traits.cost(2) - 1)  # It has yet to read its last token, if that holds.
        if record.paused or not price.best_length(repeat(_HOPE, limit), cost + catch_up):
            return []
        chances: list[float] = []
        with closing(self.predict(sequence, tokens, draft.tokens)) as rows:
            for logits in rows:
                token, confidence = _likeliest(logits)
                draft.tokens.append(token)
                draft.confidences.append(confidence)
                chances.append(record.chance(confidence))
                ahead = chain(chances, repeat(record.rate, limit - len(chances)))
                if price.best_length(ahead, cost, len(chances)) <= len(chances):
                    break
        length = price.best_length(chances, cost, len(chances))
        draft.savings = [price.saving(held, length) - cost * len(chances) for held in range(length + 1)]
        if length == len(chances) > 0:
            draft.savings[-1] -= catch_up
        return draft.tokens[:length]


def _likeliest(logits: Floats) -> tuple[int, float]:
    token = int(logits.argmax())
    top = logits[token]
    total = float(np.exp(logits[logits >= top - _NEGLIGIBLE] - top).sum())
    return token, 1 / total if total >= 1 else 0.0  # A damaged model's logits are not numbers.


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
