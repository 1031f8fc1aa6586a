"""Slots: the tokens in each of the decoder's sequences, and the KV cache cells that those take."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False, slots=True)
class CellRun:
    """The KV cache cells that one sequence wrote from `start` on. Forked sequences share the object."""

    start: int


@dataclass(eq=False, slots=True)
class Slot:
    """One of the decoder's sequences. It keeps its tokens after its job ends, as a cached prefix."""

    seq_id: int
    tokens: list[int] = field(default_factory=list)
    runs: list[CellRun] = field(default_factory=lambda: [CellRun(0)])
    scope: str = ""
    prompt_length: int = 0
    """The length of its last job's prompt. The tokens after that are the job's reply."""
    busy: bool = False
    released: int = 0
    """Orders the idle slots by when they were last used."""
    copied_ahead: bool = False
    """Whether it was copied to the host cache since its last use. The copy may have been evicted."""
    background: bool = False
    """Whether its last job was background work, whose many prefixes must not push out conversations."""

    @property
    def eviction_order(self) -> tuple[bool, int]:
        return bool(self.tokens) and not self.background, self.released

    def inherit(self, source: "Slot", length: int) -> None:
        """Note that this now shares the first `length` tokens of `source`, which may be itself."""
        self.tokens = source.tokens[:length]
        self.runs = [*(run for run in source.runs if run.start < length), CellRun(length)]

    def replace(self, tokens: list[int]) -> None:
        """Note that this now holds `tokens`, in cells of its own."""
        self.tokens = tokens
        self.runs = [CellRun(0)]

    def extents(self, length: int) -> Iterator[tuple[CellRun, int]]:
        """The runs that make up the first `length` tokens, with how many cells of each."""
        ends = [*(run.start for run in self.runs[1:]), length]
        for run, end in zip(self.runs, ends, strict=True):
            if run.start < length:
                yield run, min(end, length) - run.start


def cells_in_use(prefixes: Iterable[tuple[Slot, int]]) -> int:
    """The cells that hold these slots, each up to a length. Shared cells count once."""
    longest: dict[CellRun, int] = {}
    for slot, length in prefixes:
        for run, cells in slot.extents(length):
            longest[run] = max(cells, longest.get(run, 0))
    return sum(longest.values())
