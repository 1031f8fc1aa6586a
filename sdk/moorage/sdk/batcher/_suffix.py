"""Drafting with no model: suffix decoding, with the model's own earlier top tokens (token recycling)."""

from bisect import bisect_right
from collections.abc import Container, Hashable, Iterator

import numpy as np

from moorage.sdk import Floats
from moorage.sdk.batcher._acceptance import AcceptanceRates, likeliest
from moorage.sdk.batcher._draft_cost import DraftCost, Proposal
from moorage.sdk.batcher._history import SEPARATOR, Corpus, DraftHistory, Match, ScopeHistory, ngram_keys
from moorage.sdk.batcher._primitives import GumbelDraw

_PRIORS = {1: 0.12, 2: 0.25, 3: 0.35, 4: 0.5, 6: 0.6, 8: 0.7, 12: 0.8, 16: 0.87, 24: 0.92, 48: 0.96}
"""The acceptance rate to expect at first, from each length of match on."""
_LENGTHS = tuple(_PRIORS)
_FOLLOWED = 24
"""A match this long is followed until it fails, with no search for another."""
_CONTEXT = 48
_ALTERNATIVES = 8
_CONFIDENCE_BINS = 3


class SuffixProposer:
    """Finds the longest suffix of a reply that has occurred before, and drafts what followed it there.

    It searches the request's own tokens and its scope's history. Where the earlier token was sampled, it
    draws again from the same alternatives, with the noise that the sampler is about to use. It checks its
    first prediction in every step, drafted or not, so it learns of a low acceptance rate at no cost.
    """

    def __init__(self, tokens: list[int], ends: Container[int], draw: GumbelDraw | None) -> None:
        self._tokens = tokens
        """The request's own list, which grows."""
        self._ends, self._draw = ends, draw
        self._own = Corpus(tokens if min(tokens) >= 0 else [max(token, SEPARATOR) for token in tokens])
        self._offset = len(self._own.tokens) - len(tokens)
        self._history: ScopeHistory | None = None
        self._rates = AcceptanceRates()
        self._match: Match | None = None
        self._predictions: list[tuple[int, Hashable]] = []
        """The last proposal's tokens, with the kind of each."""

    @property
    def is_following(self) -> bool:
        return self._match is not None and self._match.length > _LENGTHS[2]

    def use(self, history: ScopeHistory) -> None:
        self._history, self._rates = history, history.sampled if self._draw else history.greedy

    def note_alternatives(self, logits: Floats) -> None:
        """Remember the likeliest of the tokens from which the last one was just drawn."""
        if self._draw and len(tokens := self._draw.last_shortlist[:_ALTERNATIVES]) > 1:
            packed = tokens.astype(np.int32).tobytes() + logits[tokens].tobytes()
            self._own.alternatives[self._offset + len(self._tokens) - 1] = packed

    def add_to(self, history: DraftHistory, scope: str, known: int) -> None:
        """Give the history this request's tokens, less the first `known`, which it has had before."""
        self._catch_up()
        history.add(scope, self._own, self._offset + max(known - _CONTEXT, 0))

    def propose(self, limit: int, draft_cost: DraftCost) -> Proposal:
        self._catch_up()
        length, rate = draft_cost.best(self._predict(limit))
        return Proposal([token for token, _ in self._predictions[:length]], rate)

    def _catch_up(self) -> None:
        if not (new := self._tokens[len(self._own.tokens) - self._offset :]):
            return
        self._own.extend(new)
        for (predicted, kind), token in zip(self._predictions, new, strict=False):
            self._rates.add(kind, predicted == token)
            if predicted != token:
                break
        self._predictions = []
        for token in new:
            self._match = _followed(self._match, token)

    def _predict(self, limit: int) -> Iterator[float]:
        """Add to `_predictions` one token at a time, and yield the probability that it is accepted."""
        context, self._predictions = self._own.tokens[-_CONTEXT:], []
        match = self._match = self._longest(context, self._match)
        for ahead in range(limit):
            if match is None:
                return
            token, confidence = self._next_token(match, ahead)
            if token == SEPARATOR or token in self._ends:
                return
            least = _LENGTHS[bisect_right(_LENGTHS, match.length) - 1]
            kind = match.corpus is self._own, least, int(confidence * _CONFIDENCE_BINS)
            self._predictions.append((token, kind))
            yield self._rates.rate(kind, _PRIORS[least] * (1 + confidence) / 2)
            context.append(token)
            match = self._longest(context, _followed(match, token))

    def _longest(self, context: list[int], followed: Match | None) -> Match | None:
        if followed and followed.length >= _FOLLOWED:
            return followed
        keys = ngram_keys(context)
        earlier = self._history.corpus.find(context, keys) if self._history else None
        return max(filter(None, (followed, self._own.find(context, keys), earlier)), key=_merit, default=None)

    def _next_token(self, match: Match, ahead: int) -> tuple[int, float]:
        packed = match.corpus.alternatives.get(match.position)
        if packed is None:
            return match.corpus.tokens[match.position], 1.0
        tokens, logits = np.frombuffer(packed, np.int32).reshape(2, -1)
        scores = logits.view(np.float32)
        index, confidence = likeliest(scores + self._draw.noise(tokens, ahead) if self._draw else scores)
        return int(tokens[index]), confidence


def _followed(match: Match | None, token: int) -> Match | None:
    """The same match one token later, if it goes on so and has a token left to draft."""
    if (
        match
        and match.position + 1 < len(match.corpus.tokens)
        and match.corpus.tokens[match.position] == token
    ):
        return Match(match.corpus, match.position + 1, match.length + 1)
    return None


def _merit(match: Match) -> tuple[int, bool]:
    return match.length, match.position in match.corpus.alternatives
