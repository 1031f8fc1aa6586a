"""Counts what each key has used today, and keeps the ledger up to date without blocking the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import add

from moorage.plugins.auth.ledger import Charges, Ledger, day_of
from moorage.sdk import Problem, RequestEnded, UnavailableError, log

_WRITE_INTERVAL_SECONDS = 0.25
"""The first charge is written at once. Those that follow within this time share a transaction."""
_REFRESH_SECONDS = 0.5
"""How long a request waits for the ledger, if this server knows its key's count already."""
_FIRST_READ_SECONDS = 10


class UsageCounter:
    def __init__(
        self,
        ledger: Ledger,
        clock: Callable[[], float],
        set_problems: Callable[[Sequence[Problem]], None],
        *,
        eager: bool,
    ) -> None:
        """An `eager` one does not pause between writes, so a server that is killed loses fewer charges."""
        self._eager = eager
        self._ledger, self._clock, self._set_problems = ledger, clock, set_problems
        self._thread = ThreadPoolExecutor(1, "ledger")
        """Its own, since a locked file holds a thread for seconds."""
        self._totals: dict[tuple[str, str], int] = {}
        """By key and day, for the keys that have a quota."""
        self._readers: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._unwritten: Charges = {}
        self._writer: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failing = False

    def today(self, key: str) -> int:
        """The key's tokens, as of the last `refresh` and every charge of this server since."""
        return self._totals.get((key, self._day()), 0)

    async def refresh(self, key: str) -> None:
        """Take in what other servers have charged. A key whose count is unknown is refused."""
        entry = key, self._day()
        if entry not in self._readers:
            self._readers[entry] = asyncio.create_task(self._read(entry))
        seconds = _REFRESH_SECONDS if entry in self._totals else _FIRST_READ_SECONDS
        await asyncio.wait([self._readers[entry]], timeout=seconds)
        if entry not in self._totals:
            cause = "The key has a quota, and the server cannot read what it has used."
            raise UnavailableError(cause, "The server's log has the cause.")

    def charge(self, ended: RequestEnded) -> None:
        usage, entry = ended.usage, (ended.key, self._day())
        if entry in self._totals:
            self._totals[entry] += usage.prompt_tokens + usage.completion_tokens
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        if ended.model and any(counts):
            self._hold({(*entry, ended.model): (1, *counts)})
            if not self._writer or self._writer.done():
                self._writer = asyncio.create_task(self._write())

    async def close(self) -> None:
        self._closing.set()
        for reader in self._readers.values():
            reader.cancel()
        if self._writer:
            await self._writer
        self._thread.shutdown(wait=False)

    async def _read(self, entry: tuple[str, str]) -> None:
        try:
            stored = await asyncio.wrap_future(self._thread.submit(self._ledger.tokens, *entry))
            self._totals[entry] = max(self._totals.get(entry, 0), stored)
            if not self._writer or self._writer.done():  # a file that can be read may yet refuse a write
                self._report(None)
        except sqlite3.Error as error:
            self._report(error)
        finally:
            del self._readers[entry]

    def _hold(self, charges: Charges) -> None:
        for row, counts in charges.items():
            self._unwritten[row] = tuple(map(add, counts, self._unwritten.get(row, (0, 0, 0, 0))))

    async def _write(self) -> None:
        """Charges that cannot be written are kept, and tried again until the server stops."""
        while self._unwritten:
            charges, self._unwritten, is_last_try = self._unwritten, {}, self._closing.is_set()
            try:
                await asyncio.wrap_future(self._thread.submit(self._ledger.add, charges))
                self._report(None)
                if self._eager:
                    continue
            except sqlite3.Error as error:
                self._report(error)
                self._hold({} if is_last_try else charges)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_INTERVAL_SECONDS)

    def _report(self, error: sqlite3.Error | None) -> None:
        if error and not self._failing:
            log.error("usage_unavailable", path=str(self._ledger.path), error=str(error))
        self._failing = error is not None
        message = f"Usage cannot be kept in {self._ledger.path}: {error}."
        remedy = (
            "End the program that locks it, or move it away if it is damaged. New counts are held until then."
        )
        self._set_problems(
            [Problem(code="usage_unavailable", message=message, remedy=remedy)] if error else []
        )

    def _day(self) -> str:
        return day_of(self._clock())
