"""Finding special tokens in text, in time that grows with the text alone.

The engine's own search takes time in the square of the number of matches.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping


class SpecialTokenMatcher:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = {spelling: token for spelling, token in tokens.items() if spelling}
        lengths: defaultdict[str, set[int]] = defaultdict(set)
        for spelling in self._tokens:
            lengths[spelling[:2]].add(len(spelling))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        # Vocabularies have up to thousands of these, too many for one pattern; but they begin in few ways.
        self._starts = re.compile("|".join(map(re.escape, lengths)) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens that `text` spells, leftmost and longest first, and the runs of text between them."""
        done = at = 0
        while candidate := self._starts.search(text, at):
            at = candidate.start()
            spelling = self._longest_at(text, at)
            if not spelling:
                at += 1
                continue
            if at > done:
                yield text[done:at]
            yield self._tokens[spelling]
            done = at = at + len(spelling)
        if done < len(text):
            yield text[done:]

    def _longest_at(self, text: str, at: int) -> str:
        for length in (*self._lengths.get(text[at : at + 2], ()), 1):
            if (spelling := text[at : at + length]) in self._tokens:
                return spelling
        return ""
