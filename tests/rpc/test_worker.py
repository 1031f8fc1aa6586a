"""The worker's supervisor, met through its port."""

import signal
import socket
import struct

import psutil
import pytest

from moorage.plugins.llama.backends.rpc.worker.relay import Request
from moorage.sdk import GIB
from moorage.sdk.testing import run_cli, wait_until
from moorage.sdk.testing.rig import Card
from tests.rpc.workers import HELLO


def test_each_connection_has_a_child_of_its_own_up_to_the_limit(start_worker):
    worker = start_worker(config="connections = 2")
    with worker.greet() as first, worker.greet(), worker.connect() as third:
        third.sendall(HELLO)
        assert third.recv(1) == b""
        assert worker.status()["connections"] == 2
        children = worker.children()
        assert len(children) == 2

        first.close()
        wait_until(lambda: worker.status()["connections"] == 1)
        with worker.greet() as again:
            assert worker.children() == children

            # This would have the child listen on every interface. It costs the client its child.
            again.sendall(struct.pack("<BQ", Request.COMM_INIT, 0))
            wait_until(lambda: len(worker.children()) == 1)
            assert "rpc_request_refused" in worker.log.read_text()

        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(60) == 0
    assert psutil.wait_procs(children, 60)[1] == []
    assert "Traceback" not in worker.log.read_text()


def test_the_last_free_connection_can_be_closed_and_opened_again_at_once(start_worker):
    """As the engine does for each question that it asks."""
    worker = start_worker(config="connections = 1")
    for _ in range(30):
        worker.greet().close()
    assert worker.status()["connections"] == 0


def test_a_cpu_is_offered_with_the_memory_that_is_really_free(start_worker, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 8388608 kB\nMemAvailable: 1048576 kB\n")
    worker = start_worker(config=f'[plugins.cpu]\nroot = "{tmp_path}"')
    with worker.connect() as stray, worker.connect():  # the second says nothing at all
        stray.sendall(b"POST /api/chat HTTP/1.1\r\n\r\n")
        assert stray.recv(12, socket.MSG_WAITALL) == b"HTTP/1.0 404"
        [device] = worker.status()["devices"]
    assert (device["id"], device["total_bytes"], device["free_bytes"]) == ("cpu", 8 * GIB, GIB)


def test_a_worker_with_no_rpc_backend_says_how_to_get_one(tmp_path):
    refused = run_cli("worker", "--listen", "127.0.0.1:0", home=tmp_path)
    assert refused.returncode == 1
    assert "moorage backend build rpc" in refused.stderr


@pytest.mark.slow
def test_a_worker_offers_the_gpus_that_pass_and_says_why_not_the_others(start_worker, rig):
    rig.plug(Card(free=GIB), Card(), Card(free=2 * GIB))
    rig.add_backend()
    rig.fail("kernel", "wrong", card=1)
    worker = start_worker(env=rig.environment, backends=rig.backends)
    assert {d["id"]: d["free_bytes"] for d in worker.status()["devices"]} == {
        "cuda:0": GIB,
        "cuda:2": 2 * GIB,
    }
    assert "wrong_result" in worker.log.read_text()

    rig.fail("init", 999)
    assert [(d["usable"], d["free_bytes"]) for d in worker.status()["devices"]] == [(False, 0)] * 2


@pytest.mark.parametrize(
    ("args", "words"),
    [(["--listen", "[::1]:5"], "IPv4"), (["--listen", ":0", "--device", "cuda:7"], 'no device "cuda:7"')],
)
def test_a_mistake_is_explained(tmp_path, rpc_config, args, words):
    refused = run_cli("worker", *args, home=tmp_path, config=rpc_config)
    assert refused.returncode == 1
    assert words in refused.stderr
