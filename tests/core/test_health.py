"""`/live` and `/ready`, and the models that come back by themselves."""

import os
import signal

from moorage.sdk.testing import install_plugin, wait_until
from tests.core import talk

FAILS_TO_SPAWN_ONCE = """
import sys
from moorage import sdk

@sdk.hookimpl
async def moorage_lifespan():
    python, sys.executable = sys.executable, "/absent"
    yield python

@sdk.hookimpl
def moorage_register_routes(state):
    from moorage.sdk.web import json_response

    async def mend(_):
        sys.executable = state
        return json_response({})

    return [sdk.Route(path="/mend", handler=mend)]
"""


def readiness(server):
    reply = server.http.get("/ready", headers={"Host": "pod.example.org"})
    assert reply.status_code == (200 if reply.json()["status"] == "ready" else 503)
    assert server.http.get("/live").status_code == 200
    return reply.json()["status"]


def test_it_is_ready_only_while_its_preloaded_model_is_up_and_it_does_not_drain(serve, toy):
    gate, key = toy.folder / "gate", {"x-api-key": "k"}
    model = toy.model("a", 'preload = true\nkeep_alive = "forever"', gate=str(gate))
    server = serve(talk.LEAN + 'api_keys = ["k"]' + talk.TOY_ONLY + model, toy.env)
    assert readiness(server) in ("starting", "preloading")
    server.wait_for("model_loading")
    assert readiness(server) == "preloading"
    gate.touch()
    pid = server.wait_for("model_loaded")["pid"]
    wait_until(lambda: readiness(server) == "ready")

    gate.unlink()
    os.kill(pid, signal.SIGKILL)
    server.wait_for("model_loading", 2)
    assert readiness(server) == "model_down"
    assert server.http.get("/health").json()["status"] == "degraded"
    gate.touch()
    wait_until(lambda: readiness(server) == "ready")
    assert server.http.get("/health").json()["status"] == "ok"

    with talk.streaming(server, "a", "endless", headers=key) as events:
        talk.until(events, "text")
        server.process.terminate()
        server.wait_for("draining")
        assert readiness(server) == "draining"


def test_a_failed_preload_is_tried_again_and_one_that_was_stopped_is_down_only_if_it_cannot_load(serve, toy):
    table = toy.model("a", "preload = true")
    (toy.folder / "a.toy").unlink()
    server = serve(talk.LEAN + talk.TOY_ONLY + table, toy.env)
    server.wait_for("preload_failed")
    assert readiness(server) == "model_down"
    toy.model("a")
    wait_until(lambda: readiness(server) == "ready")
    server.http.post("/moorage/unload", json={"model": "a"}).raise_for_status()
    assert readiness(server) == "ready" and not talk.loaded(server)

    toy.model("a", load="crash")
    assert talk.chat(server, "a", "hi")[-1]["type"] == "failed"
    wait_until(lambda: readiness(server) == "model_down", 30)
    toy.model("a")
    wait_until(lambda: readiness(server) == "ready" and talk.loaded(server))


def test_a_spawn_that_fails_at_the_start_is_told_and_outlived(serve, toy):
    install_plugin(toy.folder, "spoiler", FAILS_TO_SPAWN_ONCE)
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("a", "preload = true"), toy.env)
    assert "devices_unread" in talk.problem_codes(server) and readiness(server) == "starting"
    server.http.get("/mend")
    wait_until(lambda: readiness(server) == "ready")
    assert "devices_unread" not in talk.problem_codes(server)
