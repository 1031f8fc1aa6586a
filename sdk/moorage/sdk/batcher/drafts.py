"""Guessing a reply's next tokens from the tokens before them, and knowing when that pays.

A guess is only ever compared with what the sampler chose by itself, so it cannot change a reply. Nothing
here reads a clock: a seeded request is batched the same way each time, and so is rounded the same way.
"""

import math
from collections.abc import Iterable

from msgspec import Struct

from moorage.sdk.batcher.primitives import Traits

_CHECKPOINT_COST = 1.0
"""In steps: copying a recurrent state out, and perhaps back in."""

_LONGEST_MATCH = 24
_MEMORY = 0.12
"""The weight of the latest outcome in a running rate."""

_PRIORS = {3: 0.4, 4: 0.55, 6: 0.7, 10: 0.85, _LONGEST_MATCH: 0.95}
"""The chance that a match of at least this length goes on, until the reply itself has shown otherwise."""

_BANDS = [max(sum(least <= length for least in _PRIORS) - 1, 0) for length in range(_LONGEST_MATCH + 1)]


class Price(Struct, frozen=True, gc=False):
    """What guessing costs in this step. Times are shares of a step with one token."""

    traits: Traits
    batch: int
    """The tokens that the step has already."""

    def best_length(self, chances: Iterable[float], drafting: float = 0.0) -> int:
        """How many guesses give the most tokens for the time, if each holds by its chance given the last.

        `drafting` is the time that it takes to make each guess.
        """
        cost, tile = self.traits.token_cost, self.traits.tile
        recurrent = self.traits.memory == "recurrent"
        tokens, holds = float(self.batch), 1.0
        best, best_rate = 0, tokens / (1 - cost + cost * self.batch)
        for length, chance in enumerate(chances, 1):
            holds *= chance
            if holds <= best_rate * (cost + drafting) / tile:
                break
            tokens += holds
            time = 1 - cost + cost * math.ceil((self.batch + length) / tile) * tile + drafting * length
            if recurrent:  # One wrong guess undoes the whole step, and the right ones are decoded again.
                time += _CHECKPOINT_COST + cost * (tokens - self.batch + 1 - holds * (length + 1))
            if tokens / time > best_rate:
                best, best_rate = length, tokens / time
        return best


class Guesses:
    """Follows the place where the latest tokens were last seen, and guesses that the same comes next.

    It scores itself on every token, drafted or not, so learning that guesses are poor costs nothing.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        """The request's own list, which grows."""
        self._seen = len(tokens) - 1
        trigrams = zip(tokens, tokens[1:], tokens[2 : self._seen], strict=False)
        self._after = {trigram: end for end, trigram in enumerate(trigrams, 3)}
        self._source = 0
        """Where the next guess is; 0 if there is none."""
        self._matched = 0
        self._rates = list(_PRIORS.values())

    @property
    def chance(self) -> float:
        """That the first token of the last proposal is right."""
        return self._rates[_BANDS[self._matched]]

    def propose(self, limit: int, price: Price) -> list[int]:
        self._catch_up()
        if not self._source:
            return []
        lengths = range(self._matched, self._matched + limit)
        count = price.best_length(self._rates[_BANDS[min(length, _LONGEST_MATCH)]] for length in lengths)
        guesses = self._tokens[self._source : self._source + count]
        # A source that runs into the present is a loop, which goes round again.
        guesses = (guesses * (count // max(len(guesses), 1) + 1))[:count]
        return guesses if min(guesses, default=0) >= 0 else []

    def _catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            if self._source:
                self._score(tokens[self._source] == tokens[end - 1])
            if end >= 3:
                trigram = tokens[end - 3], tokens[end - 2], tokens[end - 1]
                earlier = self._after.get(trigram, 0)
                self._after[trigram] = end
                if earlier and earlier != self._source and self._matched < _LONGEST_MATCH:
                    self._consider(earlier, end)
        self._seen = len(tokens)

    def _score(self, right: bool) -> None:
        band = _BANDS[self._matched]
        # Long matches are scored far more often than they fail, so each outcome counts for less.
        weight = _MEMORY / 3 if self._matched == _LONGEST_MATCH else _MEMORY
        self._rates[band] += weight * (right - self._rates[band])
        if right:
            self._source, self._matched = self._source + 1, min(self._matched + 1, _LONGEST_MATCH)
        else:
            self._source = self._matched = 0

    def _consider(self, source: int, end: int) -> None:
        tokens, matched, most = self._tokens, 3, min(source, _LONGEST_MATCH)
        while matched < most and tokens[source - matched - 1] == tokens[end - matched - 1]:
            matched += 1
        if matched > self._matched:
            self._source, self._matched = source, matched
