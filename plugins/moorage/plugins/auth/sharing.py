"""Adds up the usage of several servers, through the state that they share.

Each ledger publishes its totals, never an increment. Writing them again is therefore harmless, which is how a
server settles after an outage, and how a store that has lost everything is filled again.
"""

import asyncio
import secrets
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from msgspec import msgpack

from moorage.plugins.auth.ledger import Charges, Ledger, day_of
from moorage.sdk import RequestEnded, SharedState, UnavailableError

SHARED_DAYS = 366
_DAY = 86400
_QUOTA_INTERVAL_SECONDS = 0.25
_SETTLE_INTERVAL_SECONDS = 1

Running = Callable[[], Mapping[str, int]]
"""By key, the tokens that this server's requests in flight have used so far."""


class SharedUsage:
    def __init__(self, shared: SharedState, ledger: Ledger) -> None:
        self._shared, self._ledger = shared, ledger
        self._ledger_name, self._server_name = "", secrets.token_hex(8)
        self._day = day_of(time.time())
        self._charged = Counter[str]()
        """Today's tokens in this ledger by key, including those that are yet to be written to it."""
        self._published: dict[str, tuple[int, int]] = {}
        self._theirs: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        """For each key, the last count that was seen from every other ledger and server."""
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def sharing(self, running: Running) -> AsyncIterator[None]:
        await self._settle()
        tasks = [asyncio.create_task(self._keep_settled()), asyncio.create_task(self._keep_quotas(running))]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._settle()
            await self._publish_quotas({})

    def today(self, key: str) -> int:
        """The tokens that the key has used on other servers, as of the last `refresh` that reached them."""
        return sum(map(int, self._theirs[key].values()))

    async def refresh(self, key: str) -> None:
        with suppress(UnavailableError):
            day = self._today()
            counts = await self._shared.read(f"auth quota {day} {key}")
            if self._ledger_name and day == self._day:
                own = (self._ledger_name, self._server_name)
                self._theirs[key] |= {name: tokens for name, tokens in counts.items() if name not in own}

    def charge(self, ended: RequestEnded) -> None:
        self._today()
        self._charged[ended.key] += ended.usage.prompt_tokens + ended.usage.completion_tokens
        self._changed.set()

    async def other_ledgers(self, days: int) -> list[Charges]:
        """Raises `UnavailableError`."""
        found = []
        for before in range(min(days, SHARED_DAYS)):
            ledgers = await self._shared.read(f"auth usage {day_of(time.time(), days_before=before)}")
            ledgers.pop(self._ledger_name, None)
            found += [msgpack.decode(data, type=Charges) for data in ledgers.values()]
        return found

    def _today(self) -> str:
        if (day := day_of(time.time())) != self._day:
            self._day = day
            for counts in (self._charged, self._published, self._theirs):
                counts.clear()
        return day

    async def _keep_quotas(self, running: Running) -> None:
        """A charge is published at once, since the key's next request may reach another server."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUOTA_INTERVAL_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            await self._publish_quotas(running())
            for key in running():
                await self.refresh(key)

    async def _publish_quotas(self, running: Mapping[str, int]) -> None:
        day, names = self._today(), (self._ledger_name, self._server_name)
        with suppress(UnavailableError):
            for key in {*self._charged, *self._published, *running} if self._ledger_name else ():
                counts = self._charged[key], running.get(key, 0)
                if counts != self._published.get(key) and day == self._day:
                    entries = {name: b"%d" % count for name, count in zip(names, counts, strict=True)}
                    await self._shared.write(f"auth quota {day} {key}", entries, 2 * _DAY)
                    self._published[key] = counts

    async def _keep_settled(self) -> None:
        while True:
            await asyncio.sleep(_SETTLE_INTERVAL_SECONDS)
            await self._settle()

    async def _settle(self) -> None:
        """Publish today's rows if the store has others. If it has none, it may have lost every day's."""
        with suppress(UnavailableError, sqlite3.Error):  # The pool and the usage counter report these.
            self._ledger_name = self._ledger_name or await asyncio.to_thread(self._ledger.identity)
            today = self._today()
            stored = (await self._shared.read(f"auth usage {today}")).get(self._ledger_name)
            first = today if stored else day_of(time.time(), days_before=SHARED_DAYS)
            days: defaultdict[str, Charges] = defaultdict(dict)
            for row, counts in (await asyncio.to_thread(self._ledger.since, first)).items():
                days[row[1]][row] = counts
            totals = Counter[str]()
            for (key, _, _), (_, prompt, _, completion) in days[today].items():
                totals[key] += prompt + completion
            if self._day == today:
                self._charged |= totals
            if stored != msgpack.encode(days[today]):
                self._published.clear()
                self._changed.set()
                for day in sorted(days):  # Today's comes last, and so shows that the others were written.
                    entry = {self._ledger_name: msgpack.encode(days[day])}
                    await self._shared.write(f"auth usage {day}", entry, SHARED_DAYS * _DAY)
