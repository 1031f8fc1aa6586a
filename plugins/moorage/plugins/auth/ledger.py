"""The usage of every key, by model and day, in a SQLite file that several servers may share."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec

from moorage.sdk import log

_VERSION = 1
_LOCK_SECONDS = 5
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS usage (
    key TEXT NOT NULL,
    day TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    PRIMARY KEY (key, day, model)
) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
"""
_ADD = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key, day, model) DO UPDATE SET
    requests = requests + excluded.requests,
    prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    completion_tokens = completion_tokens + excluded.completion_tokens
"""
_IMPORT = """
INSERT INTO usage VALUES (?, ?, '', 0, ?, 0, 0) ON CONFLICT (key, day, model) DO UPDATE SET
    prompt_tokens = max(prompt_tokens, excluded.prompt_tokens)
"""


Charges = dict[tuple[str, str, str], tuple[int, ...]]
"""By key, day (in UTC, as `2027-01-02`) and model: requests, and prompt, cached and completion tokens."""


def day_of(moment: float, *, days_before: int = 0) -> str:
    return (datetime.fromtimestamp(moment, UTC).date() - timedelta(days_before)).isoformat()


class _UsageJson(msgspec.Struct):
    """`usage.json`, which holds one day's total for each key."""

    version: Literal[1]
    day: int
    tokens: dict[str, int] = {}


class Ledger:
    """Its methods block, and raise `sqlite3.Error`.

    It keeps SQLite's rollback journal, since a write-ahead log does not work on a network file system.
    """

    def __init__(self, home: Path) -> None:
        self.path = home / "usage.db"
        self._json_path = home / "usage.json"

    def add(self, charges: Charges) -> None:
        with self._transaction() as database:
            database.executemany(_ADD, [(*row, *counts) for row, counts in charges.items()])

    def tokens(self, key: str, day: str) -> int:
        query = "SELECT total(prompt_tokens + completion_tokens) FROM usage WHERE key = ? AND day = ?"
        with self._transaction() as database:
            return int(database.execute(query, (key, day)).fetchone()[0])

    def since(self, day: str) -> Charges:
        with self._transaction() as database:
            rows = database.execute("SELECT * FROM usage WHERE day >= ?", (day,))
            return {row[:3]: row[3:] for row in rows}

    def identity(self) -> str:
        """A random name that stays with the file, so that nobody counts one ledger twice."""
        with self._transaction() as database:
            database.execute("CREATE TABLE IF NOT EXISTS identity (one INTEGER PRIMARY KEY, name TEXT)")
            database.execute("INSERT OR IGNORE INTO identity VALUES (1, ?)", (secrets.token_hex(8),))
            return str(database.execute("SELECT name FROM identity").fetchone()[0])

    def _import_json(self, database: sqlite3.Connection) -> None:
        """Its totals go under an empty model's name. Importing them twice changes nothing."""
        try:
            usage = msgspec.json.decode(self._json_path.read_bytes(), type=_UsageJson)
            day = (date(1970, 1, 1) + timedelta(usage.day)).isoformat()
            with database:
                database.executemany(_IMPORT, [(key, day, tokens) for key, tokens in usage.tokens.items()])
            self._json_path.unlink(missing_ok=True)
        except FileNotFoundError:
            pass
        except (ValueError, OverflowError, msgspec.DecodeError) as error:
            log.warning("usage_unreadable", path=str(self._json_path), error=str(error))
            self._json_path.replace(self._json_path.with_suffix(".json.damaged"))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _LOCK_SECONDS)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > _VERSION:
                    raise sqlite3.DatabaseError(f"it has version {version}, from a later Moorage")
                if not version:
                    database.executescript(_SCHEMA)
                self._import_json(database)
                with database:
                    yield database
        except OSError as error:
            raise sqlite3.OperationalError(str(error)) from error
