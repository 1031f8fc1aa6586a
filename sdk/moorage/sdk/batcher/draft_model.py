"""Guesses from a second, smaller model."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from itertools import repeat

from moorage.sdk import Floats
from moorage.sdk.batcher.drafts import Price
from moorage.sdk.batcher.primitives import Decoder, Span
from moorage.sdk.batcher.tokens import common_prefix

_MEMORY = 0.08
_RETRY_AFTER = 32
"""Steps without a guess, after which one is tried anyway: the text may have become easier."""


@dataclass(slots=True)
class _Track:
    tokens: list[int] = field(default_factory=list)
    """What the draft's sequence holds."""
    agreed: int = 0
    """How many of them are known to be the request's."""
    guesses: list[int] = field(default_factory=list)
    rate: float = 0.7
    rested: int = 0


class DraftModel:
    """Keeps a sequence of the draft in step with each of the target's, and runs it ahead greedily."""

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._tracks = [_Track() for _ in range(decoder.traits.sequences)]

    def assign(self, sequence: int, tokens: list[int]) -> None:
        """Begin to follow another request."""
        held = self._tracks[sequence].tokens
        self._tracks[sequence] = _Track(held, min(common_prefix(held, tokens), len(tokens) - 1))

    def chance(self, sequence: int) -> float:
        """That its next guess is right."""
        return self._tracks[sequence].rate

    def propose(self, sequence: int, tokens: list[int], limit: int, price: Price) -> list[int]:
        track = self._tracks[sequence]
        self._score(track, tokens)
        count = price.best_length(repeat(track.rate, limit), self._decoder.traits.step_cost)
        track.rested += 1
        if not count and track.rested < _RETRY_AFTER:
            return []
        track.rested = 0
        logits = self._catch_up(sequence, tokens)
        if logits is not None:
            track.guesses = self._run_ahead(sequence, logits, max(count, 1))
        return track.guesses

    @staticmethod
    def _score(track: _Track, tokens: list[int]) -> None:
        for guess, token in zip(track.guesses, tokens[track.agreed :], strict=False):
            track.rate += _MEMORY * ((guess == token) - track.rate)
            if guess != token:
                break
        track.guesses = []

    def _catch_up(self, sequence: int, tokens: list[int]) -> Floats | None:
        """Return the logits after `tokens`, or None if that takes another step or cannot be done."""
        decoder, track = self._decoder, self._tracks[sequence]
        agreed = min(track.agreed, len(tokens) - 1)  # A step that was cut short asks again with no new token.
        length = agreed + common_prefix(track.tokens[agreed:], tokens[agreed:-1])
        if length >= decoder.floor(sequence) and decoder.rewind(sequence, length):
            del track.tokens[length:]
        else:
            self._clear(sequence)
        track.agreed = start = len(track.tokens)
        missing = tokens[start : start + decoder.traits.batch]
        if min(missing) < 0 or max(missing) >= decoder.traits.vocabulary:
            return None
        logits = self._decode(sequence, missing)
        track.agreed = len(track.tokens)
        return logits if track.agreed == len(tokens) else None

    def _run_ahead(self, sequence: int, logits: Floats, count: int) -> list[int]:
        decoder, track = self._decoder, self._tracks[sequence]
        guesses = [int(logits[: self._vocabulary].argmax())]
        recurrent = count > 1 and decoder.traits.memory == "recurrent"
        checkpoint = decoder.checkpoint(sequence, sys.maxsize) if recurrent else None
        while len(guesses) < count and (after := self._decode(sequence, guesses[-1:])) is not None:
            guesses.append(int(after[: self._vocabulary].argmax()))
        if checkpoint:
            del track.tokens[track.agreed :]
            if not decoder.rewind(sequence, track.agreed, checkpoint):
                self._clear(sequence)
        return guesses

    def _decode(self, sequence: int, tokens: list[int]) -> Floats | None:
        """The draft's sequences share no cells, so its pool may fill first; the others then make way."""
        spans = [Span(sequence, tokens, 1)]
        rows = self._decoder.decode(spans)
        if rows is None:
            for other, track in enumerate(self._tracks):
                if other != sequence:
                    self._clear(other)
                    track.rate = 0.0  # Or they would take the pool from one another at every step.
            rows = self._decoder.decode(spans)
        if rows is None:
            return None
        self._tracks[sequence].tokens += tokens
        logits: Floats = rows[0]
        return logits

    def _clear(self, sequence: int) -> None:
        self._decoder.clear(sequence)
        track = self._tracks[sequence]
        track.tokens, track.agreed, track.guesses = [], 0, []
