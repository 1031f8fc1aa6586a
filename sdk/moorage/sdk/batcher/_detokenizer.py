"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Iterable

from moorage.core.stop_strings import StopStrings


class Detokenizer:
    """Holds back an incomplete UTF-8 character, and text that may yet become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = StopStrings(stops)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    @property
    def stop(self) -> str | None:
        """The stop string that was met. Feed nothing after that."""
        return self._stops.stop

    def feed(self, piece: bytes) -> str:
        """Return the text that is now safe to send."""
        return self._stops.feed(self._decode(piece))

    def finish(self) -> str:
        """Return what was held back. A character that was cut short is left out."""
        return self._stops.finish()
