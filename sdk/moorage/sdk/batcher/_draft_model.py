"""Draft tokens from a second, smaller model."""

from __future__ import annotations

import sys
from collections.abc import Generator
from dataclasses import dataclass, field

from moorage.sdk import Floats
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._primitives import Decoder, Span
from moorage.sdk.batcher._tokens import common_prefix

_FREE_READING = 3.0
"""In the target's steps: what reading a prompt may cost the draft at once."""
_READING_SHARE = 0.3
"""Beyond that it waits until the reading is this share of the reply so far. A short reply never repays it."""


@dataclass(slots=True)
class _Track:
    tokens: list[int] = field(default_factory=list)
    """What the draft's sequence holds."""
    agreed: int = 0
    """How many of them are known to be the request's."""
    displaced: bool = False
    """It gave its cells to another, and drafts no more: they would take them in turn at every step."""
    steps: int = 0
    """Of the present reply."""


class DraftModel(Drafter):
    """Keeps a sequence of the draft in step with each of the target's."""

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        super().__init__(decoder.traits.step_cost)
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._tracks = [_Track() for _ in range(decoder.traits.sequences)]

    def assign(self, sequence: int, tokens: list[int], *, greedy: bool = True) -> None:
        super().assign(sequence, tokens, greedy=greedy)
        held = self._tracks[sequence].tokens
        self._tracks[sequence] = _Track(held, min(common_prefix(held, tokens), len(tokens) - 1))

    def reading(self, sequence: int, tokens: list[int]) -> float:
        traits = self._decoder.traits
        return (len(tokens) - self._tracks[sequence].agreed) * traits.token_cost * traits.step_cost

    def predict(self, sequence: int, tokens: list[int], drafted: list[int]) -> Generator[Floats]:
        decoder, track = self._decoder, self._tracks[sequence]
        track.steps += 1
        waits = (
            track.displaced or self.reading(sequence, tokens) > _FREE_READING + _READING_SHARE * track.steps
        )
        logits = None if waits else self._catch_up(sequence, tokens)
        checkpoint = None
        try:
            while logits is not None:
                yield logits[: self._vocabulary]
                if len(drafted) == 1 and decoder.traits.memory == "recurrent":
                    checkpoint = decoder.checkpoint(sequence, sys.maxsize)
                logits = self._decode(sequence, drafted[-1:])
        finally:
            if checkpoint:
                del track.tokens[track.agreed :]
                if not decoder.rewind(sequence, track.agreed, checkpoint):
                    self._clear(sequence)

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

    def _decode(self, sequence: int, tokens: list[int]) -> Floats | None:
        """The draft's sequences share no cells, so its pool may fill first; the others then make way."""
        spans = [Span(sequence, tokens, 1)]
        rows = self._decoder.decode(spans)
        if rows is None:
            for other, track in enumerate(self._tracks):
                if other != sequence:
                    self._clear(other)
                    track.displaced = True
            rows = self._decoder.decode(spans)
        if rows is None:
            return None
        self._tracks[sequence].tokens += tokens
        logits: Floats = rows[0]
        return logits

    def _clear(self, sequence: int) -> None:
        self._decoder.clear(sequence)
        track = self._tracks[sequence]
        track.tokens, track.agreed = [], 0
