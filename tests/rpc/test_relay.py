"""The relay, between two socket pairs."""

import asyncio
import socket

import pytest

from moorage.plugins.llama.backends.rpc.worker import relay
from moorage.plugins.llama.backends.rpc.worker.cache import StagingFolder, WeightCache
from tests.rpc.workers import HELLO


@pytest.fixture
async def pair():
    writers = []

    async def make():
        ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        writers.extend(writer for _, writer in ends)
        return ends

    yield make
    for writer in writers:
        writer.close()


async def test_a_client_may_idle_between_requests_but_not_inside_one(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_MID_REQUEST_SECONDS", 0)  # what has not yet arrived is too late
    (_, client), from_client = await pair()
    (child, _), to_child = await pair()
    from_client[0].feed_data(HELLO[1:])
    relaying = asyncio.create_task(
        relay.relay(from_client, to_child, StagingFolder(WeightCache(tmp_path, 0)))
    )
    assert await child.readexactly(len(HELLO)) == HELLO

    client.write(HELLO)
    assert await child.readexactly(len(HELLO)) == HELLO

    client.write(HELLO[:-1])
    assert await relaying is False
