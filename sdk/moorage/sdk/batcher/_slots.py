"""What each of the decoder's sequences holds, and how much of the pool that takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False, slots=True)
class Run:
    """Cells of the pool that one sequence wrote, from `start` on. Sequences that share them share this."""

    start: int


@dataclass(eq=False, slots=True)
class Slot:
    """One sequence. When its job ends it keeps its tokens, for whoever begins the same way."""

    sequence: int
    tokens: list[int] = field(default_factory=list)
    runs: list[Run] = field(default_factory=lambda: [Run(0)])
    scope: str = ""
    prompt_length: int = 0
    """Of its last job: what follows is that job's reply."""
    busy: bool = False
    released: int = 0
    """Orders the idle slots by when they were last used."""
    copied_ahead: bool = False
    """Since it was last used. The copy may have been forgotten again."""

    def inherit(self, source: "Slot", length: int) -> None:
        """Note that this now shares the first `length` tokens of `source`, which may be itself."""
        self.tokens = source.tokens[:length]
        self.runs = [*(run for run in source.runs if run.start < length), Run(length)]

    def replace(self, tokens: list[int]) -> None:
        """Note that this now holds `tokens`, in cells of its own."""
        self.tokens = tokens
        self.runs = [Run(0)]

    def extents(self, length: int) -> Iterator[tuple[Run, int]]:
        """The runs that make up the first `length` tokens, with how many cells of each."""
        ends = [*(run.start for run in self.runs[1:]), length]
        for run, end in zip(self.runs, ends, strict=True):
            if run.start < length:
                yield run, min(end, length) - run.start


def cells_in_use(prefixes: Iterable[tuple[Slot, int]]) -> int:
    """The cells that hold these slots, each up to a length. Shared cells count once."""
    longest: dict[Run, int] = {}
    for slot, length in prefixes:
        for run, cells in slot.extents(length):
            longest[run] = max(cells, longest.get(run, 0))
    return sum(longest.values())
