"""Reads what the stand-in module really did: the truth against which the product's reports are held."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

_ENTRY = struct.Struct("4q")  # `Use` in machine.h


class Use(Struct, frozen=True):
    """What was allocated and computed on one simulated card."""

    bytes: int = 0
    """Held now, by processes that are alive."""
    peak_bytes: int = 0
    """The most that one process ever held."""
    nodes: int = 0
    """Graph operations computed, by processes alive or dead."""
    uncounted_bytes: int = 0
    """Contexts and scratch memory that are held now, beside `bytes`."""
    contexts: int = 0
    """How many processes, alive or dead, have opened a context that costs anything."""


def read_pages(pages: Iterable[Path], cards: int) -> dict[int, Use]:
    """The sum of some processes' pages, for each of the first `cards` cards."""
    uses: defaultdict[int, Use] = defaultdict(Use)
    for page in pages:
        content, alive = _read_page(page)
        for card, (held, peak, nodes, uncounted) in enumerate(_ENTRY.iter_unpack(content)):
            use = uses[card]
            uses[card] = Use(
                use.bytes + held * alive,
                max(use.peak_bytes, peak),
                use.nodes + nodes,
                use.uncounted_bytes + uncounted * alive,
                use.contexts + bool(uncounted),
            )
    return {card: uses[card] for card in range(cards)}


def _read_page(page: Path) -> tuple[bytes, bool]:
    """Its content, and whether its owner is alive to hold the lock."""
    import fcntl

    with page.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read(), True
        return file.read(), False
