"""The config file as TOML, and errors that point into it."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from msgspec import Struct

from moorage.core.config.quantities import show_value
from moorage.core.config.text import decode_text
from moorage.core.errors import BadRequestError, ConfigError

Key = tuple[str | int, ...]
"""The way to a value from the top of the file: names of keys, and positions in lists."""

_MAX_BYTES = 2**20
_SYNTAX_ERROR = re.compile(
    r"(?P<cause>.*) \(at (?:line (?P<line>\d+), column \d+|end of document)\)", re.DOTALL
)
_SLIPS = (  # what a line that does not parse looks like, and what its author probably wants to hear
    (r"[\u2018\u2019\u201c\u201d]", 'Use straight quotes ("), not curly ones.'),
    (
        r"[\u00a0\u200b\u202f\u3000\ufeff]",
        "Retype the line: it has an unusual space or an invisible character.",
    ),
    (r'=\s*\[?\s*"[^"]*\\', "Put a Windows path in single quotes, so that its backslashes stay as they are."),
    (r"^\s*\[models\.[^\"']*[:/ ].*\]", 'Put the name in quotes, as in [models."qwen3:8b"].'),
    (r"^\s*```", "Remove the Markdown fences that were copied with it."),
    (r"^\s*(;|//)", "Start a comment with #."),
    (r"^\s*[\w.-]+\s*:", "Write key = value: the file is TOML."),
    (r"=\s*(?!true|false)(?i:true|false|yes|no|on|off)\s*(#|$)", "Write true or false, in lower case."),
    (r"=\s*[^\s\"'\[{]", 'Put text in quotes, and so a number with a unit: "32k", "5m".'),
)


class Fault(Struct, frozen=True):
    """Something wrong with one key. `cause` names the key."""

    key: Key
    cause: str
    remedy: str = ""


class Document(Struct, frozen=True):
    """A parsed file. With no path, it is the empty config of someone who has no file."""

    path: Path | None = None
    text: str = ""
    tables: dict[str, Any] = {}

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self.path.parent if self.path else Path.cwd()

    def error(self, faults: Sequence[Fault]) -> ConfigError:
        """One error that lists every fault, in the order of the file."""
        placed = sorted(
            zip(find_lines(self.text, [f.key for f in faults]), faults, strict=True), key=lambda pair: pair[0]
        )
        messages = (f"{_place(self.path, line)}{f.cause} {f.remedy}".strip() for line, f in placed)
        return ConfigError("\n".join(dict.fromkeys(messages)))


def read_document(path: Path) -> Document:
    """Read and parse a file. Raises `OSError` if it cannot be read, and `ConfigError` if it is not TOML."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is too large to be a config file.", "Check that it is the one you meant.")
    try:
        text = decode_text(data)
        return Document(path, text, tomllib.loads(text))
    except BadRequestError as error:
        raise ConfigError(f"{path}: {error.cause}", error.remedy) from error
    except (ValueError, RecursionError) as error:
        raise _syntax_error(path, text, error) from error


def name_key(key: Key) -> str:
    """A key as the file would spell it in full: `models."qwen2.5".devices[0]`."""
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part if _is_bare(part) else show_value(part)}"
        for part in key
    )
    return "".join(parts).removeprefix(".")


def _is_bare(name: str) -> bool:
    return re.fullmatch(r"[\w-]+", name, re.ASCII) is not None


def _syntax_error(path: Path, text: str, error: Exception) -> ConfigError:
    match = _SYNTAX_ERROR.fullmatch(str(error))
    if match is None:
        return ConfigError(f"{path} has a value that is too long or too deeply nested.", "Remove it.")
    lines = text.rstrip("\n").split("\n")
    line = min(int(match["line"] or len(lines)), len(lines))
    # The line itself is never quoted: it may hold an API key.
    if match["cause"].startswith(("Cannot", "Duplicate")):
        remedy = "Give each key and each table once."
    else:
        slips = (remedy for pattern, remedy in _SLIPS if re.search(pattern, lines[line - 1]))
        remedy = next(slips, "Check its quotes and brackets.")
    return ConfigError(f"{_place(path, line)}this is not valid TOML ({match['cause']}).", remedy)


def find_lines(text: str, keys: Sequence[Key]) -> list[int]:
    """Each key's line, or that of the nearest table around it; 0 if the file has neither.

    `tomllib` keeps no positions, so this looks for the shortest start of the file in which it finds the key.
    """
    lines = text.split("\n")

    @cache
    def parse(count: int) -> object:
        """The first `count` lines, and as many more as it takes to end a value."""
        for end, closing in ((end, c) for end in range(count, len(lines)) for c in ("", "]")):
            with suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join([*lines[:end], closing]))
        return tomllib.loads(text)

    def has(key: Key, count: int) -> bool:
        with suppress(LookupError, TypeError):
            return reduce(getitem, key, parse(count)) is not None  # type: ignore[arg-type]
        return False

    def line(key: Key) -> int:
        if not has(key, len(lines)):
            return line(key[:-1])
        return bisect_left(range(len(lines)), True, key=lambda count: has(key, count))

    return [line(key) for key in keys]


def _place(path: Path | None, line: int) -> str:
    if path is None:
        return ""
    return f"{path}, line {line}: " if line else f"{path}: "
