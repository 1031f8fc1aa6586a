"""Finds the spellings of a model's control tokens in text."""

import re
from collections.abc import Iterator, Mapping


class Controls:
    """A vocabulary may have thousands, so they are looked up by length rather than tried one by one."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = {spelling: token for spelling, token in tokens.items() if spelling}
        self._lengths = sorted({len(spelling) for spelling in self.tokens}, reverse=True)
        initials = "".join(sorted({spelling[0] for spelling in self.tokens}))
        self._initial = re.compile(f"[{re.escape(initials)}]" if initials else "(?!)")

    def split(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Cut `text` into control tokens, each with its id, and the stretches between, with None."""
        done = 0
        for initial in self._initial.finditer(text):
            start = initial.start()
            if start >= done and (spelling := self._at(text, start)):
                if start > done:
                    yield text[done:start], None
                yield spelling, self.tokens[spelling]
                done = start + len(spelling)
        if done < len(text):
            yield text[done:], None

    def within(self, *texts: str) -> frozenset[str]:
        return frozenset(part for text in texts for part, token in self.split(text) if token is not None)

    def _at(self, text: str, start: int) -> str | None:
        candidates = (text[start : start + length] for length in self._lengths)
        return next((candidate for candidate in candidates if candidate in self.tokens), None)
