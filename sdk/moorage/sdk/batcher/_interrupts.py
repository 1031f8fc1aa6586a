"""Cuts a step of background work short when another job arrives, which then need not await its end."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from moorage.sdk import Floats
from moorage.sdk.batcher._primitives import Decoder, Span

_HANDOVER_SECONDS = 0.002
"""How long the decode thread rests after an interruption, so that the new job's thread can hand it over."""


@runtime_checkable
class Interruptible(Protocol):
    """A `Decoder` may have this too."""

    def decode_unless(self, spans: Sequence[Span], flag: bytearray) -> Floats | None:
        """As `decode`. Once `flag[0]` is set, it may raise `InterruptedError`, with nothing changed."""
        ...


class Interrupter:
    def __init__(self) -> None:
        self._flag = bytearray(2)
        self._was_interrupted = False

    def set(self, is_coming: bool) -> None:
        """Say, from any thread, whether a job is on its way to the decode thread."""
        self._flag[0] = is_coming

    def decode(self, decoder: Decoder, spans: Sequence[Span]) -> Floats | None:
        """No two steps in a row are interrupted, so a stream of small jobs cannot starve the background."""
        if self._was_interrupted or not isinstance(decoder, Interruptible):
            self._was_interrupted = False
            return decoder.decode(spans)
        try:
            return decoder.decode_unless(spans, self._flag)
        except InterruptedError:
            self._was_interrupted = True
            self.set(False)
            time.sleep(_HANDOVER_SECONDS)
            raise
