"""Questions and Ctrl-C, for a command that reads from a terminal."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(handler: "signal._HANDLER") -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def agrees(question: str) -> bool:
    """Blocks the event loop, which has nothing to do until there is an answer. Ctrl-C keeps its meaning."""
    try:
        with on_interrupt(signal.default_int_handler):
            print(question, end=" [y/N] ", file=sys.stderr, flush=True)
            return sys.stdin.readline().strip().lower() in ("y", "yes")
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)
        return False
