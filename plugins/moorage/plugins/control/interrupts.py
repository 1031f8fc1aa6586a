"""Ctrl-C, for a command that reads from a terminal."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(handler: "signal._HANDLER") -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
