"""Text that is still arriving, and the steps that readers are made of.

A reader is a generator that yields whenever it needs more text. So it is written as if the whole reply
were at hand, reads each character about once, and cannot tell where the tokens were split.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Step: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
_ATOM = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]|<?[^<\s]+|<")


class MalformedError(Exception):
    """What began like a tool call is not one. The message completes "a tool call that ..."."""


@lru_cache(maxsize=256)
def atoms(literal: str) -> tuple[str, ...]:
    """The tags and words of a literal. Models vary the space between them."""
    return tuple(_ATOM.findall(literal))


@lru_cache(maxsize=256)
def markers(*spellings: str) -> re.Pattern[str]:
    """A pattern for `Stream.scan`: a whole marker, in group 1, or the start of one at the text's end."""
    starts = {spelling[:length] for spelling in spellings for length in range(1, len(spelling))}
    whole = "|".join(map(re.escape, spellings)) or "(?!)"
    partial = "|".join(map(re.escape, sorted(starts))) or "(?!)"
    initials = re.escape("".join(sorted({spelling[0] for spelling in spellings})))
    return re.compile(rf"(?=[{initials}])(?:({whole})|(?:{partial})\Z)" if spellings else "(?!)")


class Stream:
    """`text[:at]` has been read but not yet taken, so a reader that fails can still give it back."""

    __slots__ = ("at", "ended", "text")

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def take(self) -> str:
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def scan(self, pattern: re.Pattern[str]) -> str | None:
        """Move up to the next marker and return it; else as far as is sure to hold none."""
        found = pattern.search(self.text, self.at)
        if found and (found[1] or not self.ended):
            self.at = found.start()
            return found[1]
        self.at = len(self.text)
        return None

    def until(self, *ends: str) -> Step[tuple[str, str]]:
        """Read through the first of `ends`. Return what came before it, and which it was."""
        start, pattern = self.at, markers(*ends)
        while (end := self.scan(pattern)) is None:
            if self.ended:
                raise MalformedError("was cut short")
            yield
        before = self.text[start : self.at]
        self.at += len(end)
        return before, end

    def peek(self, *options: str) -> Step[str | None]:
        """Move past white space, and return the longest of `options` that comes next."""
        longest = max(map(len, options), default=0)
        while True:
            self.at += len(_SPACE.match(self.text, self.at)[0])  # type: ignore[index]
            ahead = self.text[self.at : self.at + longest]
            if self.ended or not any(len(one) > len(ahead) and one.startswith(ahead) for one in options):
                return max(filter(ahead.startswith, options), key=len, default=None)
            yield

    def accept(self, *options: str) -> Step[str | None]:
        found = yield from self.peek(*options)
        self.at += len(found or "")
        return found

    def skip(self, literal: str) -> Step[None]:
        """Read whichever parts of `literal` the model wrote."""
        for atom in atoms(literal):
            yield from self.accept(atom)

    def bracketed(self, quotes: tuple[str, ...] = ('"',)) -> Step[str]:
        """Read from the bracket that comes next through its partner. Brackets in strings do not count."""
        if not (yield from self.peek("{", "(")):
            raise MalformedError("has no arguments")
        start, depth = self.at, 0
        while True:
            _, mark = yield from self.until(*quotes, *"{}[]()")
            if mark in quotes:
                yield from self._string(mark)
                continue
            depth += 1 if mark in "{[(" else -1
            if depth == 0:
                return self.text[start : self.at]

    def _string(self, quote: str) -> Step[None]:
        """A quote that is a whole tag needs no escapes, and has none."""
        escapes = ("\\\\", "\\" + quote) if len(quote) == 1 else ()
        while (yield from self.until(*escapes, quote))[1] != quote:
            pass
