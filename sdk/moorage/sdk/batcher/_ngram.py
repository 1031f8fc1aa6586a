"""N-gram drafting (prompt lookup), and the cost model that decides how many tokens to draft.

A draft token is only ever compared with what the sampler chose by itself, so it cannot change a reply.
Nothing here reads a clock: a seeded request is batched the same way each time, and so is rounded the same
way.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import cycle, islice, takewhile

from msgspec import Struct

from moorage.sdk.batcher._primitives import Traits

_CHECKPOINT_COST = 1.0
"""The time to copy a recurrent state out, and perhaps back in, in decode steps."""

_UNLIKELY = 0.05
"""A draft ends where the probability that all of it is accepted falls below this."""

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 24
"""A match this long is followed until it fails, with no search for a longer one."""

_DECAY = 0.98
"""The factor by which the counts of accepted and rejected tokens decay with each token."""

_PRIOR_REJECTIONS = 1.0
"""The rejections that a reply starts with: many open with a phrase from the prompt, and then diverge."""


class DraftCost(Struct, frozen=True, gc=False):
    """What draft tokens cost in this step. Times are multiples of a step with one token."""

    traits: Traits
    batch: int
    """The tokens that the step has already."""
    previous: int = 0
    """The tokens of the step before, if known."""

    def best_length(self, acceptances: Iterable[float], drafting: float = 0.0, made: int = 0) -> int:
        """The draft length that gives the most tokens for the time.

        `acceptances` has each token's probability of acceptance, given that those before it are accepted.
        `drafting` is the time to draft one token, and has already been spent on the first `made`.
        """
        traits = self.traits
        tokens, all_accepted = float(self.batch), 1.0
        best, best_rate = 0, tokens / (self._time(0) + drafting * made)
        for length, acceptance in enumerate(acceptances, 1):
            all_accepted *= acceptance
            if all_accepted < _UNLIKELY:
                break
            tokens += all_accepted
            time = self._time(length) + drafting * max(length, made)
            if traits.needs_checkpoint(length):
                # One rejection rolls back the whole step, and the accepted tokens are decoded again.
                again = tokens - self.batch + 1 - all_accepted * (length + 1)
                time += _CHECKPOINT_COST + traits.token_cost * again
            if tokens / time > best_rate:
                best, best_rate = length, tokens / time
        return best

    def saving(self, accepted: float, length: int) -> float:
        """The time saved over plain decoding, if `accepted` of `length` draft tokens are accepted."""
        return (self.batch + accepted) * self.traits.cost(self.batch) / self.batch - self._time(length)

    def _time(self, draft_tokens: int) -> float:
        size = self.batch + draft_tokens
        return self.traits.cost(size) + self.traits.reshape_cost * (size != self.previous)


class NgramProposer:
    """Finds where the latest tokens last occurred, and drafts the tokens that followed them there.

    It scores its prediction of every token, drafted or not, so it learns of a low acceptance rate at no cost.
    """

    def __init__(self, tokens: list[int], ends: Container[int]) -> None:
        self._tokens = tokens
        """The request's own list, which grows."""
        self._ends = ends
        self._seen = len(tokens) - 1
        trigrams = zip(tokens, tokens[1:], tokens[2 : self._seen], strict=False)
        self._after = {trigram: end for end, trigram in enumerate(trigrams, 3)}
        self._source = 0
        """The index of the next draft token in `_tokens`, or 0 if there is no match."""
        self._matched = 0
        self._accepted, self._rejected = 0.0, _PRIOR_REJECTIONS

    @property
    def acceptance(self) -> float:
        """The probability that the first token of the last proposal is accepted."""
        return next(self._acceptances(1))

    def propose(self, limit: int, draft_cost: DraftCost) -> list[int]:
        self._catch_up()
        if not self._source:
            return []
        # A match that reaches the end of the tokens is a repetition, so the draft cycles through it.
        ahead = islice(cycle(self._tokens[self._source : self._source + limit]), limit)
        # A draft ends before an image, and before a token that would end the reply.
        draft_tokens = list(takewhile(lambda token: token >= 0 and token not in self._ends, ahead))
        return draft_tokens[: draft_cost.best_length(self._acceptances(len(draft_tokens)))]

    def _acceptances(self, count: int) -> Iterator[float]:
        """Each draft token's probability of acceptance, by Laplace's rule of succession.

        The evidence is the reply's recent predictions, and how far this match exceeds the shortest.
        """
        accepted, rejected = 1 + self._accepted + max(self._matched - _SHORTEST_MATCH, 0), 1 + self._rejected
        return ((accepted + ahead) / (accepted + ahead + rejected) for ahead in range(count))

    def _catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            self._accepted *= _DECAY
            self._rejected *= _DECAY
            if self._source:
                self._score(tokens[self._source] == tokens[end - 1])
            if end >= _SHORTEST_MATCH:
                trigram = tokens[end - 3], tokens[end - 2], tokens[end - 1]
                earlier = self._after.get(trigram, 0)
                self._after[trigram] = end
                if earlier and earlier != self._source and self._matched < _LONGEST_MATCH:
                    self._consider(earlier, end)
        self._seen = len(tokens)

    def _score(self, accepted: bool) -> None:
        if accepted:
            self._accepted += 1
            self._source += 1
            self._matched += 1
        else:
            self._rejected += 1
            self._source = self._matched = 0

    def _consider(self, source: int, end: int) -> None:
        tokens, matched, most = self._tokens, _SHORTEST_MATCH, min(source, _LONGEST_MATCH)
        while matched < most and tokens[source - matched - 1] == tokens[end - matched - 1]:
            matched += 1
        if matched > self._matched:
            self._source, self._matched = source, matched
