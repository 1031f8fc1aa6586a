"""What goes into one decode."""

from collections.abc import Sequence
from dataclasses import dataclass

from moorage.sdk.batcher._primitives import Span, State, Traits
from moorage.sdk.batcher._scheduler import SequenceState

_LEAST_CHUNK = 64
"""Attention kernels work on tiles of this many tokens, and read a prompt far more slowly in less."""

_TARGET_GAP = 0.1
"""Seconds between a reply's tokens while a prompt is being read beside it."""


@dataclass(slots=True)
class Turn:
    """A seat's part in a step: tokens that it is sure of, then guesses."""

    seat: SequenceState
    tokens: list[int]
    samples: bool
    """Whether these are the last that it has, so that a new token follows."""
    guesses: list[int] | None = None
    checkpoint: State | None = None
    """From before the step, where nothing else could undo a wrong guess."""

    def span(self) -> Span:
        sequence, repeatable = self.seat.slot.sequence, self.seat.request.repeatable
        if self.guesses:
            return Span(sequence, self.tokens + self.guesses, 1 + len(self.guesses), repeatable)
        return Span(sequence, self.tokens, int(self.samples), repeatable)


class Composer:
    """Gives every flowing reply its turn, then fills the step with prompts."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._chunk = _LEAST_CHUNK
        self._quickest: dict[int, float] = {}
        """The seconds that a step took at best, by the size of its chunk."""

    def compose(self, seats: Sequence[SequenceState], budget: int) -> list[Turn]:
        """At most `budget` tokens. A seat that stands before an image gets no turn."""
        turns: list[Turn] = []
        reading = []
        for seat in seats:
            tokens, start = seat.request.tokens, len(seat.slot.tokens)
            # A long run that a grammar forced is read like a prompt, or it would hold up the other replies.
            if not seat.flowing or len(tokens) - start > _LEAST_CHUNK:
                reading.append(seat)
            elif budget:
                turn = Turn(seat, tokens[start : start + budget], start + budget >= len(tokens))
                turns.append(turn)
                budget -= len(turn.tokens)
        if reading:
            if turns:  # The replies' tokens count towards the chunk, so that the step fills whole tiles.
                flowing = sum(len(turn.tokens) for turn in turns)
                budget = min(budget, max(self._chunk - flowing, self._chunk // 2))
            turns += self._read(reading, budget)
        return turns[: self._traits.outputs]

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn, from a step that read a prompt beside a reply, how much of one fits between two tokens."""
        if tokens >= self._chunk and seconds > 0:
            fits = int(tokens * _TARGET_GAP / seconds)
            if self._traits.streams_weights:
                fits = max(fits, self._worth_a_step(seconds))
            fits = min(fits, self._traits.batch)
            self._chunk = max(fits - fits % _LEAST_CHUNK, _LEAST_CHUNK)

    def _worth_a_step(self, seconds: float) -> int:
        """The tokens that take as long as a step's fixed cost. Fewer would hardly shorten the gap."""
        times = self._quickest
        times[self._chunk] = min(seconds, times.get(self._chunk, seconds))
        small, large = min(times), max(times)
        if small == large:
            return 2 * small  # It takes two sizes to tell the costs apart.
        per_token = (times[large] - times[small]) / (large - small)
        return round(times[small] / per_token) - small if per_token > 0 else self._traits.batch

    def _read(self, seats: list[SequenceState], budget: int) -> list[Turn]:
        """Oldest first, except that prompts which can be finished with half of the budget go ahead."""
        quick, spare = [], budget // 2
        for seat in seats:
            if seat.pending <= spare:
                quick.append(seat)
                spare -= seat.pending
        turns = []
        for seat in dict.fromkeys(quick + seats):
            tokens, start = seat.request.tokens, len(seat.slot.tokens)
            images = (at for at in seat.request.images if at >= start)
            end = min(start + budget, len(tokens), *seat.pauses, *images)
            if end > start:
                turns.append(Turn(seat, tokens[start:end], end == len(tokens)))
                budget -= end - start
        return turns
