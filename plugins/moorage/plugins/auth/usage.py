"""Counts what each key has used today, and keeps the ledger up to date without blocking the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from moorage.plugins.auth.ledger import Charge, Ledger
from moorage.sdk import RequestEnded, UnavailableError, log

_WRITE_INTERVAL_SECONDS = 0.25
"""The first charge is written at once. Those that follow within this time share a transaction."""


class UsageCounter:
    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger, self._clock = ledger, clock
        self._totals: dict[tuple[str, str], int] = {}
        """By key and day, for the keys that have a quota."""
        self._unwritten: list[Charge] = []
        self._writer: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failing = False

    def today(self, key: str) -> int:
        """The key's tokens, as of the last `refresh` and every charge of this server since."""
        return self._totals.get((key, self._day()), 0)

    async def refresh(self, key: str) -> None:
        """Take in what other servers have charged. A key whose count is unknown is refused."""
        entry = key, self._day()
        try:
            stored = await asyncio.to_thread(self._ledger.tokens, *entry)
        except sqlite3.Error as error:
            self._report(error)
            if entry not in self._totals:
                cause = "The key has a quota, and the server cannot read what it has used."
                raise UnavailableError(cause, "The server's log has the cause.") from error
        else:
            self._totals[entry] = max(self._totals.get(entry, 0), stored)

    def charge(self, ended: RequestEnded) -> None:
        usage, entry = ended.usage, (ended.key, self._day())
        if entry in self._totals:
            self._totals[entry] += usage.prompt_tokens + usage.completion_tokens
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        if ended.model and any(counts):
            self._unwritten.append(Charge(*entry, ended.model, *counts))
            if not self._writer or self._writer.done():
                self._writer = asyncio.create_task(self._write())

    async def close(self) -> None:
        self._closing.set()
        if self._writer:
            await self._writer

    async def _write(self) -> None:
        """Charges that cannot be written are kept, and tried again until the server stops."""
        while self._unwritten:
            charges, self._unwritten, is_last_try = self._unwritten, [], self._closing.is_set()
            try:
                await asyncio.to_thread(self._ledger.add, charges)
                self._failing = False
            except sqlite3.Error as error:
                self._report(error)
                self._unwritten[:0] = [] if is_last_try else charges
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_INTERVAL_SECONDS)

    def _report(self, error: sqlite3.Error) -> None:
        if not self._failing:
            log.error("usage_unavailable", path=str(self._ledger.path), error=str(error))
        self._failing = True

    def _day(self) -> str:
        return datetime.fromtimestamp(self._clock(), UTC).date().isoformat()
