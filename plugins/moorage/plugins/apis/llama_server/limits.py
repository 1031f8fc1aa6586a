"""The limits by which an editor keeps a suggestion short: `n_indent` and `t_max_predict_ms`."""

import re


class LineLimits:
    """Passes a reply on until a line is indented too little, or one ends after the time is up."""

    def __init__(self, indent: int, seconds: float) -> None:
        self.reached = False
        self._indent, self._seconds = indent, seconds
        self._margin: str | None = None
        """The blanks that a later line has begun with, held back until it shows its depth."""

    def feed(self, text: str, elapsed: float) -> str:
        passed = ""
        for part in re.findall(r"\n|[^\n]+", text):
            if self._margin is not None:
                line = self._margin + part
                depth = len(line) - len(line.lstrip(" \t"))
                if depth == len(line):
                    self._margin = line
                    continue
                if depth < self._indent:
                    self.reached = True
                    break
                part, self._margin = line, None
            passed += part
            if part.endswith("\n"):
                if 0 < self._seconds < elapsed:
                    self.reached = True
                    break
                self._margin = "" if self._indent > 0 else None
        return passed

    def finish(self) -> str:
        return self._margin or ""
