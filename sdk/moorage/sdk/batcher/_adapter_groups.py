"""A step has one set of adapters, so the sequences of each set take turns."""

from collections.abc import Sequence

from moorage.sdk import Adapters
from moorage.sdk.batcher._scheduler import SequenceState

_TURN_SECONDS = 0.05
"""A change of adapters rebuilds the engine's graph, so a group keeps its turn for this long."""


class AdapterGroups:
    """Round robin. A new group joins at the back, so that no stream of them starves another."""

    def __init__(self) -> None:
        self._queue: list[Adapters] = []
        self._turn_ends = 0.0

    def choose(self, sequences: Sequence[SequenceState], now: float) -> Adapters:
        """The adapters of the next step."""
        wanted = dict.fromkeys(sequence.request.adapters for sequence in sequences)
        before = self._queue[:1]
        self._queue = [each for each in dict.fromkeys([*self._queue, *wanted]) if each in wanted]
        if self._queue[:1] != before:
            self._turn_ends = now + _TURN_SECONDS
        elif now >= self._turn_ends:
            self._queue.append(self._queue.pop(0))
            self._turn_ends = now + _TURN_SECONDS
        return self._queue[0]
