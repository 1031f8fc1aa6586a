"""When to ask a model for draft tokens, and how many of them to verify."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat

from moorage.sdk import Floats
from moorage.sdk.batcher._acceptance import AcceptanceRates, likeliest
from moorage.sdk.batcher._draft_cost import DraftCost
from moorage.sdk.batcher._primitives import GumbelDraw
from moorage.sdk.batcher._tokens import common_prefix

_BINS = 8
_SMOOTHING = 0.03
_MOST_SCOPES = 256

_INITIAL_CREDIT, _MAX_CREDIT = 3.0, 8.0
"""Drafting pauses once it has wasted its credit, which is counted in decode steps."""
_CREDIT_PER_STEP = 0.004
"""The credit that a paused draft regains in each step, so that drafting is retried now and then."""
_RESUME_CREDIT = 0.5
"""The credit that a paused draft needs before it resumes."""
_OPTIMISTIC_RATE = 0.9
"""With credit left, drafting is tried wherever this acceptance rate would save time."""


@dataclass(slots=True)
class _AcceptanceStats:
    """The acceptance rate of draft tokens by the draft's confidence, and the time that drafting saves."""

    by_confidence: AcceptanceRates = field(default_factory=AcceptanceRates)
    rate: float = 0.7
    credit: float = _INITIAL_CREDIT
    paused: bool = False

    def acceptance(self, confidence: float) -> float:
        return self.by_confidence.rate(_bin(confidence), confidence)

    def add(self, confidence: float, accepted: bool) -> None:
        self.by_confidence.add(_bin(confidence), accepted)
        self.rate += _SMOOTHING * (accepted - self.rate)

    def add_credit(self, steps: float) -> None:
        self.credit = min(self.credit + steps, _MAX_CREDIT)
        self.paused = self.credit <= 0

    def wait(self, prefill_cost: float) -> None:
        """Count one paused step. Drafting resumes once the credit covers the prefill that it needs."""
        self.credit += _CREDIT_PER_STEP
        if self.credit >= prefill_cost + _RESUME_CREDIT:
            self.add_credit(-prefill_cost)


@dataclass(slots=True)
class _Draft:
    stats: _AcceptanceStats
    draw: GumbelDraw | None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    savings: list[float] = field(default_factory=list)
    """The time saved in steps, indexed by the number of draft tokens that are accepted."""

    def record_outcome(self, tokens: list[int]) -> None:
        """Record how much of this draft the reply's `tokens` accepted, and begin the next draft."""
        chosen = tokens[self.start :]
        accepted = common_prefix(self.tokens, chosen)
        for index, confidence in enumerate(self.confidences[: min(accepted + 1, len(chosen))]):
            self.stats.add(confidence, index < accepted)
        if self.savings:
            self.stats.add_credit(self.savings[min(accepted, len(self.savings) - 1)])
        self.start, self.tokens, self.confidences, self.savings = len(tokens), [], [], []


class Drafter(ABC):
    """Drafts for as long as the next token is expected to save more time than it takes.

    `step_cost` is the time of one prediction, as a share of the target's step with one token.
    """

    def __init__(self, step_cost: float) -> None:
        self._step_cost = step_cost
        self._sampled_stats = lru_cache(_MOST_SCOPES)(lambda scope: _AcceptanceStats())
        """Shared by a scope's sampled replies, whose acceptance depends more on chance than on their text."""
        self._drafts: dict[int, _Draft] = {}

    @abstractmethod
    def predict(self, sequence: int, tokens: list[int], drafted: list[int]) -> Generator[Floats]:
        """Yield the logits after `tokens`, and then after each token that the caller adds to `drafted`."""

    def prefill_cost(self, sequence: int, tokens: list[int]) -> float:
        """The time that it would take to catch up with `tokens`, in steps of the target model."""
        return 0.0

    def assign(self, sequence: int, scope: str, tokens: list[int], draw: GumbelDraw | None) -> None:
        """Begin to draft for a new request in this sequence."""
        self._drafts[sequence] = _Draft(self._sampled_stats(scope) if draw else _AcceptanceStats(), draw)

    def expected_rate(self, sequence: int, limit: int, draft_cost: DraftCost) -> float:
        """As `Proposal.rate`, before anything is drafted."""
        return draft_cost.best(repeat(self._drafts[sequence].stats.rate, limit), self._step_cost)[1]

    def propose(self, sequence: int, tokens: list[int], limit: int, draft_cost: DraftCost) -> list[int]:
        draft, cost = self._drafts[sequence], self._step_cost
        stats = draft.stats
        draft.record_outcome(tokens)
        if stats.paused:
            stats.wait(self.prefill_cost(sequence, tokens))
        # Sampled replies share their rate, so it is known. Beside others, a wasted draft delays them all.
        hoped = stats.rate if draft.draw and draft_cost.batch > 1 else _OPTIMISTIC_RATE
        catch_up = self._catch_up_cost(draft_cost)
        if stats.paused or not draft_cost.best(repeat(hoped, limit), cost + catch_up)[0]:
            return []
        acceptances: list[float] = []
        with closing(self.predict(sequence, tokens, draft.tokens)) as rows:
            for logits in rows:
                token, confidence = _choose(logits, draft.draw, len(acceptances))
                draft.tokens.append(token)
                draft.confidences.append(confidence)
                acceptances.append(stats.acceptance(confidence))
                ahead = chain(acceptances, repeat(stats.rate, limit - len(acceptances)))
                if draft_cost.best(ahead, cost, len(acceptances))[0] <= len(acceptances):
                    break
        length, _ = draft_cost.best(acceptances, cost, len(acceptances))
        return self.resize(sequence, tokens, length, draft_cost)

    def resize(self, sequence: int, tokens: list[int], length: int, draft_cost: DraftCost) -> list[int]:
        """Charge the draft that was just made after `tokens` for `length` rows, and return what fits them."""
        draft = self._drafts[sequence]
        if draft.start != len(tokens) or not (made := len(draft.tokens)):
            return []
        spent = self._step_cost * made
        draft.savings = [draft_cost.saving(accepted, length) - spent for accepted in range(length + 1)]
        if length >= made:
            draft.savings[made] -= self._catch_up_cost(draft_cost)
        return draft.tokens[:length]

    def _catch_up_cost(self, draft_cost: DraftCost) -> float:
        """The last draft token, if accepted, has yet to be decoded."""
        return self._step_cost * (draft_cost.traits.cost(2) - 1)


def _choose(logits: Floats, draw: GumbelDraw | None, ahead: int) -> tuple[int, float]:
    """The token that the sampler would choose from these logits, and the confidence in it."""
    if draw is None or not len(tokens := draw.shortlist(logits)):
        return likeliest(logits)
    index, confidence = likeliest(logits[tokens] + draw.noise(tokens, ahead))
    return int(tokens[index]), confidence


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
