"""Text that is still arriving, and the steps that readers are made of.

A reader is a generator that yields whenever it needs more text. So it is written as if the whole reply
were at hand, reads each character about once, and cannot tell where the tokens were split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from moorage.plugins.chat.grammars.lark import TAG

_T = TypeVar("_T")
Step: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
_ATOM = re.compile(rf"{TAG}|<?[^<\s]+|<")


Sink: TypeAlias = Callable[[str], None]


class MalformedError(Exception):
    """What began like a tool call is not one. The message completes "a tool call that ..."."""


class CutShortError(MalformedError):
    def __init__(self) -> None:
        super().__init__("was cut short")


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

    __slots__ = ("at", "ended", "is_cut", "text")

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_cut = False
        """Whether the token limit ended it, and not the model."""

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
        before: list[str] = []
        end = yield from self.copy_until(before.append, *ends)
        return "".join(before), end

    def copy_until(self, sink: Sink, *ends: str) -> Step[str]:
        """Read through the first of `ends`, and return it. What comes before it is passed on as it comes."""
        pattern = markers(*ends)
        while True:
            start = self.at
            end = self.scan(pattern)
            sink(self.text[start : self.at])
            if end is not None:
                self.at += len(end)
                return end
            if self.ended:
                raise CutShortError
            yield

    def character(self) -> Step[str]:
        """The next one, which is left unread."""
        while self.at == len(self.text):
            if self.ended:
                raise CutShortError
            yield
        return self.text[self.at]

    def peek(self, *options: str) -> Step[str | None]:
        """Move past white space, and return the longest of `options` that comes next."""
        longest = max(map(len, options), default=0)
        while True:
            self.at += len(_SPACE.match(self.text, self.at)[0])  # type: ignore[index]
            ahead = self.text[self.at : self.at + longest]
            if self.ended or not any(len(one) > len(ahead) and one.startswith(ahead) for one in options):
                return max(filter(ahead.startswith, options), key=len, default=None)
            yield

    def starts_with(self, *options: str) -> Step[str | None]:
        """Like `peek`, but if none of `options` comes next, the white space is left unread too."""
        start = self.at
        if not (found := (yield from self.peek(*options))):
            self.at = start
        return found

    def accept(self, *options: str) -> Step[str | None]:
        found = yield from self.peek(*options)
        self.at += len(found or "")
        return found

    def skip(self, literal: str) -> Step[None]:
        """Read whichever parts of `literal` the model wrote, even one that the reply's end has cut."""
        for atom in atoms(literal):
            if not (yield from self.accept(atom)) and self.ends_within(atom):
                self.at = len(self.text)

    def ends_within(self, *options: str) -> bool:
        """Whether the reply is over, and all that is left of it is a start of one of `options`."""
        return self.ended and any(option.startswith(self.text[self.at :]) for option in options)

    def fault(self, what: str, *expected: str) -> MalformedError:
        """The error for a call that lacks what was `expected` here, unless that has only been cut off."""
        if not self.ends_within("", *expected):
            return MalformedError(what)
        self.at = len(self.text)
        return CutShortError()
