"""Finds the line of each key in a TOML document, which `tomllib` does not keep."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator

Key = tuple[str | int, ...]
"""The way to a value from the top of the file: names of keys, and positions in lists."""

_TOKEN = re.compile(
    r"""
      \#[^\n]*
    | \"{3}(?:\\.|[^\\])*?\"{3,5}
    | '{3}.*?'{3,5}
    | "(?:\\.|[^"\\])*"
    | '[^']*'
    | [\[\]{}=,\n]
    | [^\s\[\]{}=,\#"']+
    """,
    re.VERBOSE | re.DOTALL,
)


def find_lines(text: str) -> dict[Key, int]:
    """The line on which each key and list item first appears. `text` must be valid TOML."""
    return _Scanner(text).scan()


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for token in _TOKEN.findall(text):
        if not token.startswith("#"):
            yield token, line
        line += token.count("\n")


class _Scanner:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._lines: dict[Key, int] = {}
        self._entries: Counter[Key] = Counter()  # of each [[list.of.tables]] so far
        self._advance()

    def scan(self) -> dict[Key, int]:
        table: Key = ()
        while self._token:
            if self._token == "\n":
                self._advance()
            elif self._token == "[":
                table = self._header()
            else:
                self._pair(table)
        return self._lines

    def _advance(self) -> None:
        self._token, self._line = next(self._tokens, ("", 0))

    def _header(self) -> Key:
        self._advance()
        if is_list := self._token == "[":
            self._advance()
        *parents, last = self._names(until="]")
        key: Key = ()
        for name in parents:
            key = (*key, name)
            if key in self._entries:
                key = (*key, self._entries[key] - 1)
        key = (*key, last)
        if is_list:
            self._entries[key] += 1
            key = (*key, self._entries[key] - 1)
        self._record(key)
        while self._token == "]":
            self._advance()
        return key

    def _pair(self, table: Key) -> None:
        key = (*table, *self._names(until="="))
        self._record(key)
        self._advance()
        self._value(key)

    def _names(self, until: str) -> list[str]:
        """The parts of a dotted key. The real parser unquotes them."""
        spelling = ""
        while self._token != until:
            spelling += self._token
            self._advance()
        names, node = [], tomllib.loads(f"{spelling} = 0")
        while node:
            [(name, node)] = node.items()
            names.append(name)
        return names

    def _value(self, key: Key) -> None:
        if self._token == "{":
            for _ in self._members(until="}"):
                self._pair(key)
        elif self._token == "[":
            for position, _ in enumerate(self._members(until="]")):
                self._record((*key, position))
                self._value((*key, position))
        while self._token not in ("", "\n", ",", "]", "}"):
            self._advance()

    def _members(self, until: str) -> Iterator[None]:
        """Pause at the start of each member of an inline table or list, for the caller to consume it."""
        self._advance()
        while self._token != until:
            if self._token in (",", "\n"):
                self._advance()
            else:
                yield
        self._advance()

    def _record(self, key: Key) -> None:
        for length in range(1, len(key) + 1):
            self._lines.setdefault(key[:length], self._line)
