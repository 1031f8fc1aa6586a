"""A log that is closed, full or unread costs its lines, and nothing else."""

import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from moorage.sdk.testing import wait_until
from tests.core import talk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")


@contextmanager
def logging_to(descriptor, toy):
    """A server that is not waited for, as `LiveServer` would by reading its log."""
    config = toy.folder / "moorage.toml"
    config.write_text(talk.LEAN + talk.TOY_ONLY + toy.model("a"))
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    env = os.environ | toy.env | {"MOORAGE_HOME": str(toy.folder), "MOORAGE_HOST": address}
    command = [sys.executable, "-m", "moorage.core.cli", "serve", "--config", config]
    process = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=descriptor, stderr=descriptor
    )
    os.close(descriptor)
    try:
        with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http:
            yield SimpleNamespace(process=process, http=http)
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()


def is_ready(server):
    assert server.process.poll() is None
    with suppress(httpx.ConnectError):
        return server.http.get("/ready").is_success


def serves_and_counts_its_losses(server):
    assert talk.text_of(talk.chat(server, "a", "hi")) == "hi"
    wait_until(lambda: "log_lines_dropped" in talk.problem_codes(server), 30)
    assert "moorage_log_lines_dropped_total 0.0" not in server.http.get("/metrics").text


@pytest.mark.parametrize("make", [os.pipe, pty.openpty])
def test_a_closed_pipe_or_terminal(make, toy):
    reader, writer = make()
    with logging_to(writer, toy) as server:
        wait_until(lambda: is_ready(server))
        os.close(reader)
        serves_and_counts_its_losses(server)


def test_a_full_disk(toy):
    import resource

    with logging_to(os.open(toy.folder / "log", os.O_CREAT | os.O_WRONLY), toy) as server:
        wait_until(lambda: is_ready(server))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100, 100))
        serves_and_counts_its_losses(server)


@pytest.mark.slow
def test_a_pipe_that_nobody_reads(toy):
    reader, writer = os.pipe()
    with os.fdopen(reader), logging_to(writer, toy) as server:
        wait_until(lambda: is_ready(server))
        while not talk.status(server)["log_lines_dropped"]:
            assert {server.http.get("/absent").status_code for _ in range(200)} == {404}
        serves_and_counts_its_losses(server)


def test_a_hangup_while_the_server_starts_waits_for_its_handler(toy):
    def holds_it_back(pid):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return int(status["SigBlk"], 16) & 0xFF == 1 << signal.SIGHUP - 1

    log = toy.folder / "log"
    with logging_to(os.open(log, os.O_CREAT | os.O_WRONLY), toy) as server:
        wait_until(lambda: holds_it_back(server.process.pid), 30)
        assert "listening" not in log.read_text()
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: is_ready(server) and "config_reloaded" in log.read_text())
