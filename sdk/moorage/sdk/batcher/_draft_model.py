"""Draft tokens from a second, smaller model."""

from __future__ import annotations

import sys
from collections.abc import Generator
from dataclasses import dataclass, field

from moorage.sdk import Floats
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._primitives import Decoder, GumbelDraw, Span
from moorage.sdk.batcher._tokens import common_prefix

_FREE_PREFILL = 3.0
"""The longest prefill that the draft model does at once, in steps of the target model."""
_PREFILL_SHARE = 0.3
"""A longer prefill waits until it costs this share of the reply so far: a short reply never repays it."""


@dataclass(slots=True)
class _DraftSequence:
    scope: str = ""
    tokens: list[int] = field(default_factory=list)
    """The tokens in the draft model's KV cache."""
    matched: int = 0
    """How many of them are known to match the request's tokens."""
    evicted: bool = False
    """It lost its cells to another sequence and drafts no more, or the two would evict each other."""
    steps: int = 0
    """The steps of the present reply so far."""


class DraftModel(Drafter):
    """Mirrors each of the target model's sequences in the draft model's KV cache."""

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        super().__init__(decoder.traits.step_cost)
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._mirrors = [_DraftSequence() for _ in range(decoder.traits.sequences)]

    def assign(self, sequence: int, scope: str, tokens: list[int], draw: GumbelDraw | None) -> None:
        super().assign(sequence, scope, tokens, draw)
        if scope != self._mirrors[sequence].scope:
            self._clear(sequence)  # Drafts that began at once would reveal another scope's prompt.
        held = self._mirrors[sequence].tokens
        matched = min(common_prefix(held, tokens), len(tokens) - 1)
        self._mirrors[sequence] = _DraftSequence(scope, held, matched)

    def prefill_cost(self, sequence: int, tokens: list[int]) -> float:
        traits = self._decoder.traits
        return (len(tokens) - self._mirrors[sequence].matched) * traits.token_cost * traits.step_cost

    def predict(self, sequence: int, tokens: list[int], drafted: list[int]) -> Generator[Floats]:
        decoder, mirror = self._decoder, self._mirrors[sequence]
        mirror.steps += 1
        waits = (
            mirror.evicted
            or self.prefill_cost(sequence, tokens) > _FREE_PREFILL + _PREFILL_SHARE * mirror.steps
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
                del mirror.tokens[mirror.matched :]
                if not decoder.rewind(sequence, mirror.matched, checkpoint):
                    self._clear(sequence)

    def _catch_up(self, sequence: int, tokens: list[int]) -> Floats | None:
        """Return the logits after `tokens`, or None if that takes another step or cannot be done."""
        decoder, mirror = self._decoder, self._mirrors[sequence]
        # A step that was cut short asks again with no new token.
        matched = min(mirror.matched, len(tokens) - 1)
        length = matched + common_prefix(mirror.tokens[matched:], tokens[matched:-1])
        if length >= decoder.min_length(sequence) and decoder.rewind(sequence, length):
            del mirror.tokens[length:]
        else:
            self._clear(sequence)
        mirror.matched = start = len(mirror.tokens)
        missing = tokens[start : start + decoder.traits.batch]
        if min(missing) < 0 or max(missing) >= decoder.traits.vocabulary:
            return None
        logits = self._decode(sequence, missing)
        mirror.matched = len(mirror.tokens)
        return logits if mirror.matched == len(tokens) else None

    def _decode(self, sequence: int, tokens: list[int]) -> Floats | None:
        """The draft's sequences share no cells, so its KV cache may fill first. That evicts the others."""
        spans = [Span(sequence, tokens, 1)]
        rows = self._decoder.decode(spans)
        if rows is None:
            for other, mirror in enumerate(self._mirrors):
                if other != sequence:
                    self._clear(other)
                    mirror.evicted = True
            rows = self._decoder.decode(spans)
        if rows is None:
            return None
        self._mirrors[sequence].tokens += tokens
        logits: Floats = rows[0]
        return logits

    def _clear(self, sequence: int) -> None:
        self._decoder.clear(sequence)
        mirror = self._mirrors[sequence]
        mirror.tokens, mirror.matched = [], 0
