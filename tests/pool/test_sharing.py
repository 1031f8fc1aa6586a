"""One quota over servers that share state."""

import asyncio
import time
from collections import defaultdict

from moorage.plugins.auth.ledger import Ledger, day_of
from moorage.plugins.auth.sharing import SharedUsage


class Tables(defaultdict):
    async def read(self, table):
        return dict(self[table])

    async def write(self, table, entries, seconds):
        self[table].update(entries)


def test_the_running_tokens_of_a_server_that_died_stop_counting(tmp_path, monkeypatch):
    now, tables = 1_800_000_000, Tables(dict)
    monkeypatch.setattr(time, "time", lambda: now)
    (ledger := Ledger(tmp_path / "dead")).add({("ann", day_of(now), "model"): (1, 3, 0, 4)})
    dead, alive = SharedUsage(tables, ledger), SharedUsage(tables, Ledger(tmp_path / "alive"))

    async def counts():
        nonlocal now
        async with dead.sharing(lambda: {"ann": 500}), alive.sharing(dict):
            while not alive.today("ann"):
                await asyncio.sleep(0)
                await alive.refresh("ann")
            before = alive.today("ann")
            now += 600
            return before, alive.today("ann")

    assert asyncio.run(counts()) == (507, 7)
