"""Guessing a reply's next tokens from the tokens before them, and knowing when that pays.

A guess is only ever compared with what the sampler chose by itself, so it cannot change a reply. Nothing
here reads a clock: a seeded request is batched the same way each time, and so is rounded the same way.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import cycle, islice, takewhile

from msgspec import Struct

from moorage.sdk.batcher._primitives import Traits

_CHECKPOINT_COST = 1.0
"""In steps: copying a recurrent state out, and perhaps back in."""

_UNLIKELY = 0.05
"""A guess with less chance than this of being reached is not worth pricing."""

_SHORTEST_MATCH = 3
_LONGEST_SOUGHT = 24
"""A match this long is followed until it fails, with no search for a longer one."""

_MEMORY = 0.98
"""How much of the evidence about a reply is left after each of its tokens."""

_FIRST_DOUBT = 1.0
"""Wrong guesses that a reply starts with: many open with a stock phrase from before, and then part ways."""


class Price(Struct, frozen=True, gc=False):
    """What guessing costs in this step. Times are shares of a step with one token."""

    traits: Traits
    batch: int
    """The tokens that the step has already."""
    previous: int = 0
    """The tokens of the step before, if known."""

    def best_length(self, chances: Iterable[float], drafting: float = 0.0, made: int = 0) -> int:
        """How many guesses give the most tokens for the time, if each holds by its chance given the last.

        `drafting` is the time that it takes to make each guess, and is spent already for the first `made`.
        """
        traits = self.traits
        tokens, holds = float(self.batch), 1.0
        best, best_rate = 0, tokens / (self._time(0) + drafting * made)
        for length, chance in enumerate(chances, 1):
            holds *= chance
            if holds < _UNLIKELY:
                break
            tokens += holds
            time = self._time(length) + drafting * max(length, made)
            if traits.needs_checkpoint(length):
                # One wrong guess undoes the whole step, and the right ones are decoded again.
                again = tokens - self.batch + 1 - holds * (length + 1)
                time += _CHECKPOINT_COST + traits.token_cost * again
            if tokens / time > best_rate:
                best, best_rate = length, tokens / time
        return best

    def saving(self, accepted: float, length: int) -> float:
        """Against steps that never guess, by verifying `length` guesses of which so many are accepted."""
        return (self.batch + accepted) * self.traits.cost(self.batch) / self.batch - self._time(length)

    def _time(self, guesses: int) -> float:
        size = self.batch + guesses
        return self.traits.cost(size) + self.traits.reshape_cost * (size != self.previous)


class NgramProposer:
    """Follows the place where the latest tokens were last seen, and guesses that the same comes next.

    It scores itself on every token, drafted or not, so learning that guesses are poor costs nothing.
    """

    def __init__(self, tokens: list[int], ends: Container[int]) -> None:
        self._tokens = tokens
        """The request's own list, which grows."""
        self._ends = ends
        self._seen = len(tokens) - 1
        trigrams = zip(tokens, tokens[1:], tokens[2 : self._seen], strict=False)
        self._after = {trigram: end for end, trigram in enumerate(trigrams, 3)}
        self._source = 0
        """Where the next guess is; 0 if there is none."""
        self._matched = 0
        self._right, self._wrong = 0.0, _FIRST_DOUBT

    @property
    def chance(self) -> float:
        """That the first token of the last proposal is right."""
        return next(self._chances(1))

    def propose(self, limit: int, price: Price) -> list[int]:
        self._catch_up()
        if not self._source:
            return []
        # A source that runs into the present is a loop, which goes round again.
        ahead = islice(cycle(self._tokens[self._source : self._source + limit]), limit)
        # A reply goes on neither into an image nor past a token that ends it.
        guesses = list(takewhile(lambda token: token >= 0 and token not in self._ends, ahead))
        return guesses[: price.best_length(self._chances(len(guesses)))]

    def _chances(self, count: int) -> Iterator[float]:
        """For each next guess, if those before it hold, by Laplace's rule of succession.

        The evidence is the reply's recent guesses, and the tokens by which this match exceeds the shortest.
        """
        right, wrong = 1 + self._right + max(self._matched - _SHORTEST_MATCH, 0), 1 + self._wrong
        return ((right + held) / (right + held + wrong) for held in range(count))

    def _catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            self._right *= _MEMORY
            self._wrong *= _MEMORY
            if self._source:
                self._score(tokens[self._source] == tokens[end - 1])
            if end >= _SHORTEST_MATCH:
                trigram = tokens[end - 3], tokens[end - 2], tokens[end - 1]
                earlier = self._after.get(trigram, 0)
                self._after[trigram] = end
                if earlier and earlier != self._source and self._matched < _LONGEST_SOUGHT:
                    self._consider(earlier, end)
        self._seen = len(tokens)

    def _score(self, right: bool) -> None:
        if right:
            self._right += 1
            self._source += 1
            self._matched += 1
        else:
            self._wrong += 1
            self._source = self._matched = 0

    def _consider(self, source: int, end: int) -> None:
        tokens, matched, most = self._tokens, _SHORTEST_MATCH, min(source, _LONGEST_SOUGHT)
        while matched < most and tokens[source - matched - 1] == tokens[end - matched - 1]:
            matched += 1
        if matched > self._matched:
            self._source, self._matched = source, matched


Guesses = NgramProposer  # its name in 0.1
