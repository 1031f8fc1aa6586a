"""Finds stop strings in text that is still arriving."""

import re
from collections.abc import Iterable


class StopStrings:
    """Holds back text that may yet become a stop string.

    The result does not depend on how the text is split: the stop string that is completed first wins.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self.stop: str | None = None
        """The stop string that was met. Feed nothing after that."""
        self._stops = tuple(dict.fromkeys(stop for stop in stops if stop))
        self._openings = re.compile("|".join({re.escape(stop[0]) for stop in self._stops}))
        self._held = ""

    def feed(self, text: str) -> str:
        """Return the text that is now safe to send."""
        text = self._held + text
        if not self._stops or not self._openings.search(text):
            return text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stop = min(found)
            self._held = ""
            return text[:at]
        certain = self._partial_stop_at(text)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Return what was held back."""
        held, self._held = self._held, ""
        return held

    def _partial_stop_at(self, text: str) -> int:
        for opening in self._openings.finditer(text):
            rest = text[opening.start() :]
            if any(stop.startswith(rest) for stop in self._stops):
                return opening.start()
        return len(text)
