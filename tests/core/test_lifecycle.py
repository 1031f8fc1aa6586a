"""Signals, stalls and eviction, on the toy engine."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil

from moorage.sdk.testing import run_cli, wait_until
from tests.core import talk


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killing_the_server_leaves_no_child_behind(serve, toy):
    server = serve(talk.TOY_ONLY + toy.model("a") + toy.model("b"), toy.env)
    talk.chat(server, "a", "hi")
    talk.chat(server, "b", "hi")
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert len(children) >= 2
    os.kill(talk.loaded(server)["b"]["pid"], signal.SIGSTOP)
    server.process.kill()
    assert wait_until(lambda: all(map(gone, children)))


def test_a_load_takes_the_spare_child_and_there_is_never_more_than_one(serve, toy):
    server = serve(talk.TOY_ONLY + toy.model("a"), toy.env)
    server.http.get("/health")

    def children():
        return {child.pid for child in psutil.Process(server.process.pid).children()}

    for _ in range(2):
        (spare,) = wait_until(children)
        talk.chat(server, "a", "hi")
        assert talk.loaded(server)["a"]["pid"] == spare
        server.http.post("/moorage/unload", json={"model": "a"})
        assert spare not in children()


def test_an_engine_does_all_its_chores_in_a_lull(serve, toy, tmp_path):
    chores = tmp_path / "chores"
    chores.mkdir()
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("a", chores=str(chores)), toy.env)
    talk.chat(server, "a", "load")
    for name in "abc":
        (chores / name).touch()
    talk.chat(server, "a", "hi")
    assert wait_until(lambda: not any(chores.iterdir()))


def test_sigterm_lets_work_finish_then_ends_the_rest_with_an_error(serve, toy):
    gate = toy.folder / "gate"
    config = (
        talk.LEAN + "drain_timeout = 60\n" + talk.TOY_ONLY + toy.model("a") + toy.model("b", gate=str(gate))
    )
    server = serve(config, toy.env)
    talk.chat(server, "a", "first")  # Or its load might wait behind that of "b", which is held up.
    with talk.streaming(server, "a", "endless") as endless, talk.streaming(server, "b", "in time") as patient:
        talk.until(endless, "text")
        talk.wait_for_requests(server, 2)
        server.process.terminate()
        server.wait_for("draining")
        assert "draining" in talk.problem_codes(server)
        assert "shutting down" in talk.chat(server, "a", "too late")[-1]["cause"]
        gate.touch()
        assert talk.text_of(patient) == "in time"
        server.process.terminate()
        assert "shutting down" in list(endless)[-1]["cause"]
    assert server.process.wait(60) == 0
    assert server.log("output") == []


def test_the_drain_ends_at_its_deadline(serve, toy):
    server = serve(talk.LEAN + 'drain_timeout = "200ms"\n' + talk.TOY_ONLY + toy.model("a"), toy.env)
    with talk.streaming(server, "a", "endless") as events:
        talk.until(events, "text")
        server.process.terminate()
        assert list(events)[-1]["code"] == "unavailable"
    assert server.process.wait(60) == 0


def test_sighup_touches_only_the_models_that_changed(serve, toy):
    def config(changed, same=""):
        models = toy.model("same", f"preload = true\n{same}") + toy.model(
            "changed", f"preload = true\n{changed}"
        )
        return talk.LEAN + talk.TOY_ONLY + models

    server = serve(config("context = 128"), toy.env)
    server.wait_for("model_loaded", 2)
    before = talk.loaded(server)

    server.config_path.write_text(config("contxt = 256"))
    server.process.send_signal(signal.SIGHUP)
    assert "contxt" in server.wait_for("reload_failed")["error"]
    assert "reload_failed" in talk.problem_codes(server)
    assert talk.loaded(server)["changed"]["pid"] == before["changed"]["pid"]

    server.config_path.write_text(
        config("context = 256", 'keep_alive = "forever"\noptions = { num_predict = 2 }')
    )
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("model_loaded", 3)
    after = talk.loaded(server)
    assert (after["same"]["pid"], after["same"]["expires_at"]) == (before["same"]["pid"], None)
    assert after["changed"]["placement"]["context"] == 256
    assert talk.text_of(talk.chat(server, "same", "count 9")) == "0 1 "
    assert "reload_failed" not in talk.problem_codes(server)


def test_a_stalled_runner_shows_in_health_and_is_replaced(serve, toy):
    server = serve(talk.LEAN + "stall_timeout = 3\n" + talk.TOY_ONLY + toy.model("a"), toy.env)
    with talk.streaming(server, "a", "endless") as events:
        talk.until(events, "text")
        os.kill(talk.loaded(server)["a"]["pid"], signal.SIGSTOP)
        wait_until(lambda: "runner_stalled" in talk.problem_codes(server))
        assert "made no progress for 3 s" in list(events)[-1]["cause"]
    assert "made no progress" in talk.chat(server, "a", "hang")[-1]["cause"]
    assert "crashed" in talk.chat(server, "a", "unrenderable")[-1]["cause"]
    assert talk.text_of(talk.chat(server, "a", "again")) == "again"
    assert [line["cause"] for line in server.log("model_unloaded")] == ["stalled", "stalled", "crashed"]


def test_a_busy_model_finishes_its_work_before_it_makes_room(serve, toy):
    models = toy.model("a") + toy.model("b")
    server = serve(talk.LEAN + "max_loaded_models = 1\n" + talk.TOY_ONLY + models, toy.env)
    with ThreadPoolExecutor() as threads:
        with talk.streaming(server, "a", "endless") as events:
            talk.until(events, "text")
            second = threads.submit(talk.chat, server, "b", "second")
            assert server.wait_for("model_evicting")["making_room_for"] == "b"
            third = threads.submit(talk.chat, server, "a", "third")
            talk.wait_for_requests(server, 3)
            assert talk.until(events, "text") and list(talk.loaded(server)) == ["a"]
        assert [talk.text_of(reply.result()) for reply in (second, third)] == ["second", "third"]
    assert [line["model"] for line in server.log("model_loaded")] == ["a", "b", "a"]


def test_a_port_in_use_gets_one_clear_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run_cli("serve", "--listen", address, home=tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"moorage: {address} is already in use.")


def test_a_waiting_resize_holds_up_no_other_model_and_ends_with_its_caller(serve, toy):
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("a") + toy.model("b"), toy.env)
    with talk.streaming(server, "a", "endless") as events:
        talk.until(events, "text")
        with talk.streaming(server, "a", "x" * 9000):
            talk.wait_for_requests(server, 2)
            assert talk.text_of(talk.chat(server, "b", "meanwhile")) == "meanwhile"
        assert talk.text_of(talk.chat(server, "a", "afterwards")) == "afterwards"
    assert server.log("context_resized") == []


def test_a_load_follows_a_changed_config_and_can_be_stopped(serve, toy):
    def config(context):
        return (
            talk.LEAN + talk.TOY_ONLY + toy.model("a", f"context = {context}", gate=str(toy.folder / "gate"))
        )

    server = serve(config(100), toy.env)
    with talk.streaming(server, "a", "first") as events:
        server.wait_for("model_loading")
        assert server.cli("stop", "a").returncode == 0
        assert "was stopped" in list(events)[-1]["cause"]
    with talk.streaming(server, "a", "second") as events:
        server.wait_for("model_loading", 2)
        server.config_path.write_text(config(200))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("model_loading", 3)
        (toy.folder / "gate").touch()
        assert talk.text_of(events) == "second"
    assert [line["context"] for line in server.log("model_loaded")] == [200]


def test_one_impossible_context_fails_nobody_else(serve, toy):
    gate = toy.folder / "gate"
    models = toy.model("first", gate=str(gate)) + toy.model(
        "a", bytes_per_token=2**10, trained_context=2**31 - 1
    )
    server = serve(talk.LEAN + talk.TOY_ONLY + models, toy.env)
    greedy = {"model": "a", "prompt": "hi", "options": {"num_ctx": 2**31 - 1}}
    with ThreadPoolExecutor() as threads, talk.streaming(server, "first", "holds the others back"):
        server.wait_for("model_loading")
        refused = threads.submit(server.http.post, "/api/generate", json=greedy)
        talk.wait_for_requests(server, 2)
        with talk.streaming(server, "a", "modest") as events:
            talk.wait_for_requests(server, 3)
            gate.touch()
            assert talk.text_of(events) == "modest"
        assert refused.result().status_code == 503
