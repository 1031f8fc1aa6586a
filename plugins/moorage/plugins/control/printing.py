"""Prints a reply to standard output, and all that is said about it to standard error."""

import os
import re
import sys
from dataclasses import dataclass, field

from rich.cells import cell_len

from moorage.plugins.control.wording import where
from moorage.sdk import UNMEASURED, Event, Failed, Finished, Placement, Started, Text, Thinking, Usage, Warned
from moorage.sdk.terminal import format_table, printable

_WORDS = re.compile(r"[ \t\n]|[^ \t\n]+")
_LONGEST_WORD = 24
"""A longer one is not held back: some scripts have no spaces."""


@dataclass
class Style:
    wrap: bool
    verbose: bool
    thinking: bool
    warned: set[Warned] = field(default_factory=set)

    def warn(self, warning: Warned) -> None:
        """Each is shown once in a chat."""
        if warning not in self.warned:
            self.warned.add(warning)
            print(f"warning: {printable(warning.message)}", file=sys.stderr)


class Printer:
    """Shows one reply, and gathers its text."""

    def __init__(self, style: Style) -> None:
        self.text = self.thinking = ""
        self._style = style
        self._placement = UNMEASURED
        self._on_terminal = sys.stdout.isatty()
        self._wrapper = WordWrapper() if style.wrap and self._on_terminal else None
        self._in_thought = self._in_text = False
        self._late: list[Warned] = []

    def show(self, event: Event) -> None:
        match event:
            case Text(piece):
                self._write(piece)
            case Thinking(piece):
                self._think(piece)
            case Warned() if self._in_text or self._in_thought:
                self._late.append(event)
            case Warned():
                self._style.warn(event)
            case Started():
                self._placement = event.placement
            case Failed():
                raise event.error()
            case Finished():
                self._write("")
                self.close()
                remark(_summary(self._placement, event))
                if self._style.verbose:
                    print(*format_table(_timings(event.usage), gap=1), sep="\n", file=sys.stderr)

    def close(self) -> None:
        """End whatever line is open, and give the warnings that would have broken into it."""
        self._end_thought()
        if self._in_text:
            print(self._wrapper.flush() if self._wrapper else "", flush=True)
            self._in_text = False
        for warning in self._late:
            self._style.warn(warning)

    def _write(self, piece: str) -> None:
        self._end_thought()
        self.text, self._in_text = self.text + piece, True
        piece = printable(piece) if self._on_terminal else piece
        if self._wrapper:  # not by COLUMNS, which may be inherited and follows no resize
            piece = self._wrapper.feed(piece, os.get_terminal_size().columns or sys.maxsize)
        print(piece, end="", flush=True)

    def _think(self, piece: str) -> None:
        self.thinking += piece
        if self._style.thinking:
            remark(piece if self._in_thought else f"Thinking...\n{piece}", end="")
            self._in_thought = True

    def _end_thought(self) -> None:
        if self._in_thought:
            remark("\n" * (not self.thinking.endswith("\n")) + "...done thinking.\n")
            self._in_thought = False


class WordWrapper:
    """Holds each word back until it is whole, and begins a line for one that would not fit."""

    def __init__(self) -> None:
        self._word, self._column, self._width = "", 0, 80

    def feed(self, text: str, width: int) -> str:
        self._width, out = width, ""
        for part in _WORDS.findall(text):
            if part not in " \t\n":
                self._word += part
                out += self.flush() if cell_len(self._word) > _LONGEST_WORD else ""
                continue
            out += self.flush()
            if part == "\n" or self._column < width:
                out += part
                self._column = {"\n": 0, " ": self._column + 1, "\t": self._column // 8 * 8 + 8}[part]
        return out

    def flush(self) -> str:
        word, self._word = self._word, ""
        size = cell_len(word)
        if 0 < size <= _LONGEST_WORD and self._column + size > self._width:
            word, self._column = f"\n{word}", 0
        self._column += size
        if self._column > self._width:
            self._column %= self._width
        return word


def remark(text: str, end: str = "\n") -> None:
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(
        f"\x1b[2m{printable(text)}\x1b[0m" if dim else printable(text), end=end, file=sys.stderr, flush=True
    )


def _summary(placement: Placement, finished: Finished) -> str:
    usage = finished.usage
    parts = [
        "ran elsewhere" if placement.unmeasured else f"ran on {where(placement)}",
        f"{usage.completion_tokens} tokens",
    ]
    if placement.member:
        parts[0] += f" at {placement.member}"
    if usage.completion_seconds:
        parts[-1] += f" at {usage.completion_tokens / usage.completion_seconds:.1f} tokens/s"
    if usage.load_seconds:
        parts.append(f"loaded in {usage.load_seconds:.1f} s")
    if finished.reason == "length":
        parts.append("stopped at the length limit")
    return f"[{'; '.join(parts)}]"


def _timings(usage: Usage) -> list[tuple[str, str]]:
    """Under Ollama's labels. The prompt's rate counts only the tokens that were not cached."""

    def rate(tokens: int, seconds: float) -> str:
        return f"{tokens / seconds:.2f} tokens/s" if seconds else "-"

    return [
        ("total duration:", f"{usage.total_seconds:.3f}s"),
        ("load duration:", f"{usage.load_seconds:.3f}s"),
        ("prompt eval count:", f"{usage.prompt_tokens} token(s)"),
        ("prompt cached count:", f"{usage.cached_tokens} token(s)"),
        ("prompt eval duration:", f"{usage.prompt_seconds:.3f}s"),
        ("prompt eval rate:", rate(usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds)),
        ("eval count:", f"{usage.completion_tokens} token(s)"),
        ("eval duration:", f"{usage.completion_seconds:.3f}s"),
        ("eval rate:", rate(usage.completion_tokens, usage.completion_seconds)),
    ]
