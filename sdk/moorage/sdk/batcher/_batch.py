"""Builds each step's batch: decode tokens first, then chunked prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

from moorage.sdk.batcher._primitives import Span, State, Traits
from moorage.sdk.batcher._scheduler import SequenceState

_MIN_CHUNK = 64
"""Attention kernels work on tiles of this many tokens, and prefill a smaller chunk far more slowly."""

_TARGET_GAP = 0.1
"""The seconds to aim for between a reply's tokens while another prompt is being prefilled."""

_BACKGROUND_STEP = 0.02
"""The seconds to aim for in a step of background work, whose end an urgent request has to await."""


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's tokens in a batch: its input, then its draft tokens."""

    state: SequenceState
    tokens: list[int]
    samples: bool
    """Whether the input reaches the sequence's end, so that a token is sampled after it."""
    scored: int = 0
    """How many of the prompt's tokens this step gives a log-probability."""
    draft_tokens: list[int] | None = None
    checkpoint: State | None = None
    """The state before the step, where rejected draft tokens cannot be rolled back otherwise."""

    @property
    def outputs(self) -> int:
        """Its rows of logits. With adapters it has at least one, which shows whether they have overflowed."""
        wanted = self.scored + self.samples + len(self.draft_tokens or ())
        return wanted or int(bool(self.state.request.adapters))

    def span(self) -> Span:
        seq_id, repeatable = self.state.slot.seq_id, self.state.request.repeatable
        return Span(seq_id, self.tokens + (self.draft_tokens or []), self.outputs, repeatable)


class BatchBuilder:
    """Schedules every decoding sequence, then fills the rest of the batch with prefill chunks."""

    def __init__(self, traits: Traits, *, background: bool = False) -> None:
        self._traits = traits
        self._background = background
        self._chunk = _MIN_CHUNK
        self._quickest: dict[int, float] = {}
        """The shortest time of a step in seconds, by the size of its prefill chunk."""

    def build(
        self, sequences: Sequence[SequenceState], budget: int, *, chunked: bool = False
    ) -> list[ScheduledSequence]:
        """Schedule at most `budget` tokens. A sequence whose next input is an image is left out.

        With `chunked`, sequences that are not among these wait for the step, so it is kept short.
        """
        batch: list[ScheduledSequence] = []
        prefilling = []
        for sequence in sequences:
            tokens, start = sequence.request.tokens, len(sequence.slot.tokens)
            # A long fast-forwarded run is chunked like a prompt, or it would delay the other replies.
            if not sequence.decoding or len(tokens) - start > _MIN_CHUNK:
                prefilling.append(sequence)
            elif budget:
                scheduled = ScheduledSequence(
                    sequence, tokens[start : start + budget], start + budget >= len(tokens)
                )
                batch.append(scheduled)
                budget -= len(scheduled.tokens)
        if prefilling:
            if batch or chunked or self._background:
                # Decode tokens count towards the chunk, so that the step fills whole tiles.
                decode_tokens = sum(len(scheduled.tokens) for scheduled in batch)
                budget = min(budget, max(self._chunk - decode_tokens, self._chunk // 2))
            batch += self._prefill(prefilling, budget, self._traits.outputs - len(batch))
        return batch[: self._traits.outputs]

    def observe(self, tokens: int, seconds: float) -> None:
        """Adjust the prefill chunk size from the time of a step that it has limited."""
        if tokens >= self._chunk and seconds > 0:
            fits = int(tokens * (_BACKGROUND_STEP if self._background else _TARGET_GAP) / seconds)
            if self._traits.streams_weights:
                fits = max(fits, self._tokens_per_fixed_cost(seconds))
            fits = min(fits, self._traits.batch)
            self._chunk = max(fits - fits % _MIN_CHUNK, _MIN_CHUNK)

    def _tokens_per_fixed_cost(self, seconds: float) -> int:
        """The chunk size that takes as long as a step's fixed cost. A smaller one would save little."""
        times = self._quickest
        times[self._chunk] = min(seconds, times.get(self._chunk, seconds))
        small, large = min(times), max(times)
        if small == large:
            return 2 * small  # It takes two sizes to tell the costs apart.
        per_token = (times[large] - times[small]) / (large - small)
        return round(times[small] / per_token) - small if per_token > 0 else self._traits.batch

    def _prefill(self, sequences: list[SequenceState], budget: int, rows: int) -> list[ScheduledSequence]:
        """Schedule prompts oldest first, but let those go ahead that fit in half of the budget."""
        quick, spare = [], budget // 2
        for sequence in sequences:
            if sequence.pending <= spare:
                quick.append(sequence)
                spare -= sequence.pending
        batch = []
        for sequence in dict.fromkeys(quick + sequences):
            tokens, start = sequence.request.tokens, len(sequence.slot.tokens)
            images = (at for at in sequence.request.images if at >= start)
            first_row = sequence.request.needs_logits_from
            end = min(start + budget, first_row + max(rows, 0), len(tokens), *sequence.chunk_ends, *images)
            if end > start and (rows > 0 or not sequence.request.adapters):
                samples, outputs = end == len(tokens), max(end - first_row, 0)
                batch.append(ScheduledSequence(sequence, tokens[start:end], samples, outputs - samples))
                budget, rows = budget - (end - start), rows - batch[-1].outputs
        return batch
