"""The pool's books, over children that are not processes."""

import asyncio

import pytest

from moorage.core.process.child import Child
from moorage.core.process.pool import ChildPool
from moorage.sdk import Config


class Dummy:
    alive = True

    async def close(self):
        self.alive = False


class Spawner:
    def __init__(self):
        self.refusals = 0
        self.children = []
        self.tried = asyncio.Event()

    async def __call__(self, config, *, spare=False):
        self.tried.set()
        if self.refusals:
            self.refusals -= 1
            raise OSError("Too many open files")
        self.children.append(Dummy())
        return self.children[-1]

    async def attempt(self):
        await self.tried.wait()
        self.tried.clear()


@pytest.fixture
def spawner(monkeypatch):
    monkeypatch.setattr(Child, "spawn", Spawner())
    return Child.spawn


def test_a_spare_that_could_not_be_started_is_tried_again(spawner):
    async def run():
        pool, spawner.refusals = ChildPool(Config(home="")), 1
        pool.keep_spare()
        await spawner.attempt()
        pool.hasten_spare()
        await asyncio.sleep(0)
        assert len(spawner.children) == 1
        assert await pool.take() is spawner.children[0]
        await pool.close()

    asyncio.run(run())


def test_a_closed_pool_keeps_no_child_and_starts_none(spawner):
    async def run():
        pool = ChildPool(Config(home=""))
        pool.keep_spare()
        await spawner.attempt()
        taken = await pool.take()
        await pool.close()
        await pool.give_back(taken)
        pool.hasten_spare()
        await asyncio.sleep(0)
        assert [child.alive for child in spawner.children] == [False]

    asyncio.run(run())
