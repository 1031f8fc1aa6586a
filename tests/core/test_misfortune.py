"""One load's, child's or client's trouble stays its own."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from moorage.sdk.testing.rig import Card
from tests.core import talk
from tests.engine import tiny
from tests.upstream.support import is_gone, standin

PLAIN = talk.LEAN + talk.TOY_ONLY
BROODING = """
import subprocess
from moorage import sdk

@sdk.hookimpl
def moorage_load_tokenizer():
    subprocess.Popen(["sleep", "600"])
"""
DEAF = """
import asyncio
from moorage import sdk
from moorage.sdk.testing._echo import _Echo, moorage_resolve_model

class Deaf(_Echo):
    async def start(self, devices, environment):
        sdk.log.info("starting")
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            return sdk.UNMEASURED

    async def close(self):
        sdk.log.info("closed")

@sdk.hookimpl
def moorage_open_model():
    return Deaf()
"""


def test_a_load_that_waits_for_a_busy_simulated_card_holds_up_none_on_the_cpu(serve, rig, tmp_path):
    rig.plug(Card(total=1024 * MIB))
    tables = standin("busy", f"take={900 * MIB}") + standin("next")
    tables += (
        f'[models.small]\nsource = "{tiny.write_model(tmp_path / "m.gguf")}"\nplacement = "cpu"\nthreads = 1'
    )
    server = serve(talk.LEAN + rig.config + tables, rig.environment)
    with ThreadPoolExecutor() as threads:
        with talk.streaming(server, "busy", "ponder"):
            server.wait_for("model_loaded")
            second = threads.submit(talk.chat, server, "next", "hi")
            server.wait_for("model_evicting")
            server.http.post("/moorage/tokenize", json={"model": "small", "text": "a"}).raise_for_status()
            assert [(each["name"], each["stage"]) for each in talk.status(server)["loading"]] == [
                ("next", "evicting")
            ]
        assert second.result()[-1]["type"] == "finished"
    assert sorted(talk.loaded(server)) == ["next", "small"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux does so for a server that is killed")
def test_a_runners_own_subprocess_ends_with_it(serve, toy):
    install_plugin(toy.folder, "brooding", BROODING)
    server = serve(PLAIN + toy.model("a"), toy.env)
    endings = (
        lambda _: server.http.post("/moorage/unload", json={"model": "a"}),
        lambda pid: os.kill(pid, signal.SIGKILL),
        lambda _: server.process.kill(),
    )
    for end in endings:
        talk.chat(server, "a", "hi")
        runner = talk.loaded(server)["a"]["pid"]
        (sleeper,) = psutil.Process(runner).children()
        end(runner)
        wait_until(lambda pid=sleeper.pid: is_gone(pid), 30)


def test_a_load_that_ends_well_though_it_was_stopped_leaves_nothing_untracked(serve, tmp_path):
    server = serve(PLAIN, install_plugin(tmp_path, "deaf", DEAF))
    with talk.streaming(server, "echo", "hi") as events:
        server.wait_for("starting")
        server.http.post("/moorage/unload", json={"model": "echo"})
        assert "was stopped" in list(events)[-1]["cause"]
    server.wait_for("closed")
    assert talk.loaded(server) == {}


def test_a_listing_agrees_with_resolving_and_keeps_a_crash_backoff(serve, tmp_path):
    tiny.write_model(tmp_path / "m.gguf")
    tiny.write_projector(tmp_path / "mmproj-m.gguf")
    crashes = "from moorage import sdk\n@sdk.hookimpl\ndef moorage_load_tokenizer(): __import__('os').abort()"
    config = (
        f'{talk.LEAN}[defaults]\nvision = false\nthreads = 1\n[plugins.library]\nfolders = ["{tmp_path}"]'
    )
    server = serve(config, install_plugin(tmp_path / "plugin", "crashes", crashes))

    def listed():
        (model,) = server.http.get("/api/tags").json()["models"]
        return model

    name = listed()["name"]
    shown = server.http.post("/api/show", json={"model": name}).json()
    assert listed()["capabilities"] == shown["capabilities"] and "vision" not in shown["capabilities"]
    assert talk.chat(server, name, "hi")[-1]["type"] == "failed"
    assert listed() and "load_crashed" in talk.problem_codes(server)


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
@pytest.mark.slow
def test_a_queue_longer_than_the_shells_limit_on_files_is_served_and_health_answers(toy, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    gate, body = toy.folder / "gate", json.dumps(talk.body("a", "hi") | {"stream": False})
    message = f"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    config = talk.LEAN + "max_queue = 600" + talk.TOY_ONLY + toy.model("a", gate=str(gate))
    with LiveServer(config, tmp_path / "home", toy.env, preexec_fn=limit) as server, ExitStack() as sockets:
        address, server.http.timeout = ("127.0.0.1", server.http.base_url.port), 30
        clients = [sockets.enter_context(socket.create_connection(address)) for _ in range(600)]
        for client in clients:
            client.sendall(message.encode())
        talk.wait_for_requests(server, 600)
        assert server.http.get("/health").json()["status"] == "ok"
        gate.touch()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_a_modelfile_is_shown_under_an_ascii_locale(serve, tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    server, modelfile = serve(PLAIN, ascii_only), tmp_path / "Modelfile"
    modelfile.write_text(f"FROM {tiny.write_model(tmp_path / 'm.gguf')}\nSYSTEM Greet Zoë.", encoding="utf-8")
    assert server.cli("create", "m", "-f", modelfile).returncode == 0
    assert "Greet Zoë." in server.cli("show", "m", "--modelfile").stdout


def test_large_bodies_are_bounded_together_and_shut_no_small_one_out(serve, echo):
    server = serve(PLAIN + '[limits]\nbodies = "1MiB"', echo)
    large = talk.body("echo", "hi") | {"stream": False, "padding": "x" * 600_000}

    def status(body):
        return server.http.post("/api/chat", json=body).status_code

    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as slow:
        slow.sendall(
            b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n" + b" " * 600_000
        )
        wait_until(lambda: status(large) == 503, 30)
        assert status(talk.body("echo", "hi")) == 200
    wait_until(lambda: status(large) == 200, 30)
