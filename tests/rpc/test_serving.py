"""The real model, served through real workers on loopback."""

import json
import signal

import pytest

from moorage.sdk import MIB
from moorage.sdk.testing import wait_until
from moorage.sdk.testing.rig import Card, Rig

PROMPT = "One, two, three, four,"


def config(rpc_config, model, workers, server=""):
    return f"""
        {rpc_config}
        [server]
        {server}
        [plugins.rpc]
        workers = {json.dumps([worker.endpoint for worker in workers])}
        timeout = "20s"
        [defaults]
        context = 512
        batch = 32
        threads = 1
        reserve = 0
        speculation = false
        [models.m]
        source = "{model}"
        [models.second]
        source = "{model}"
        placement = "gpu"
        [models.local]
        source = "{model}"
        placement = "cpu"
        kernels = "engine"  # as a worker has
    """


def request(model, tokens=4, **fields):
    options = {"temperature": 0, "num_predict": tokens}
    return {"model": model, "prompt": PROMPT, "raw": True, "stream": False, "options": options} | fields


def generate(server, model="m", **fields):
    reply = server.http.post("/api/generate", json=request(model, **fields))
    assert reply.status_code == 200, reply.text
    return reply


def placement(server, model="m"):
    loaded = next(m for m in server.http.get("/api/ps").json()["models"] if m["name"].split(":")[0] == model)
    return {device["id"]: device for device in loaded["placement"]["devices"] if device["layers"]}


def problems(server):
    devices = server.http.get("/moorage/devices").json()["devices"]
    return {d["id"]: [p["code"] for p in d["problems"] if p["severity"] == "fault"] for d in devices}


def interrupted_reply(server, interrupt):
    """The objects of a streamed reply, with `interrupt` called after the first."""
    with server.http.stream("POST", "/api/generate", json=request("m", 400, stream=True)) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        interrupt()
        return [json.loads(line) for line in (first, *lines)]


@pytest.fixture
def small_machine(tmp_path_factory):
    """Makes a machine with one simulated card that holds about two thirds of the model."""

    def make():
        rig = Rig(tmp_path_factory.mktemp("rig"))
        rig.plug(Card(free=110 * MIB))
        rig.add_backend()
        return rig

    return make


@pytest.fixture
def start_gpu_worker(start_worker, small_machine):
    def start():
        rig = small_machine()
        return rig, start_worker(env=rig.environment, backends=rig.backends)

    return start


def test_a_model_split_over_two_workers_gives_the_local_logits(
    serve, rpc_config, chat_model, start_gpu_worker
):
    rigs, workers = zip(start_gpu_worker(), start_gpu_worker(), strict=True)
    server = serve(config(rpc_config, chat_model, workers))
    remote, local = (generate(server, name, logprobs=True, top_logprobs=20) for name in ("m", "local"))

    assert remote.headers["X-Moorage-Placement"] == "31/31"
    used = placement(server)
    assert set(used) == {"rpc:0", "rpc:1"}
    for number, rig in enumerate(rigs):
        reported = sum(used[f"rpc:{number}"][f"{part}_bytes"] for part in ("weights", "kv", "compute"))
        assert rig.ledger()[0].bytes == pytest.approx(reported, rel=0.01)

    assert remote.json()["response"] == local.json()["response"]
    assert len(local.json()["logprobs"]) == 4
    for there, here in zip(remote.json()["logprobs"], local.json()["logprobs"], strict=True):
        theirs = {choice["token"]: choice["logprob"] for choice in there["top_logprobs"]}
        for choice in here["top_logprobs"][:10]:
            assert theirs[choice["token"]] == pytest.approx(choice["logprob"], abs=0.1)


@pytest.mark.slow
def test_a_local_card_is_filled_first_and_a_worker_takes_the_rest(
    serve, rpc_config, chat_model, start_worker, small_machine
):
    rig = small_machine()
    both = rpc_config.replace("paths = [", f'paths = ["{rig.backends}", ')
    server = serve(config(both, chat_model, [start_worker()]), rig.environment)
    assert generate(server).headers["X-Moorage-Placement"] == "31/31"
    used = placement(server)
    assert {name: use["backend"] for name, use in used.items()} == {"cuda:0": "cuda+rpc", "rpc:0": "cuda+rpc"}
    assert used["cuda:0"]["layers"] > used["rpc:0"]["layers"]


@pytest.mark.slow
def test_a_loaded_model_blocks_no_other_and_its_weights_are_not_sent_twice(
    serve, rpc_config, chat_model, start_worker
):
    worker = start_worker()
    server = serve(config(rpc_config, chat_model, [worker]))
    first = generate(server)
    [cached] = (worker.home / "worker-cache/v1").glob("[0-9a-f]*")  # only the output layer is large enough
    before = cached.stat()

    assert server.http.post("/moorage/plan", json={"model": "second"}).json()["gpu_layers"] == 31
    assert generate(server, "second").json()["response"] == first.json()["response"]
    assert set(placement(server, "m")) == set(placement(server, "second")) == {"rpc:0"}
    after = cached.stat()
    assert after.st_ino == before.st_ino  # sent again, it would be a new file
    assert after.st_mtime_ns > before.st_mtime_ns
    assert "weights_not_cached" not in worker.log.read_text()


def test_a_killed_worker_ends_the_reply_is_left_out_and_is_taken_back(
    serve, rpc_config, chat_model, start_worker
):
    worker = start_worker()
    server = serve(config(rpc_config, chat_model, [worker]))
    *text, last = interrupted_reply(server, worker.close)
    assert not any(part["done"] for part in text)
    assert last["error"]

    fallback = generate(server)
    assert fallback.headers["X-Moorage-Placement"] == "0/31"
    assert worker.endpoint in " ".join(fallback.json()["warnings"])
    assert problems(server)["rpc:0"] == ["worker_unreachable"]

    worker.start()
    assert generate(server, "second").headers["X-Moorage-Placement"] == "31/31"
    assert problems(server)["rpc:0"] == []


@pytest.mark.slow
def test_a_worker_that_dies_while_its_model_is_idle_costs_no_request(
    serve, rpc_config, chat_model, start_worker
):
    worker = start_worker()
    server = serve(config(rpc_config, chat_model, [worker]))
    assert generate(server).headers["X-Moorage-Placement"] == "31/31"
    worker.close()
    reply = generate(server)
    assert (reply.status_code, reply.headers["X-Moorage-Placement"]) == (200, "0/31")
    assert "reloaded" in " ".join(reply.json()["warnings"])


@pytest.mark.slow
def test_a_frozen_worker_ends_the_reply_and_never_hangs_the_server(
    serve, rpc_config, chat_model, start_worker
):
    worker = start_worker()
    server = serve(config(rpc_config, chat_model, [worker], server='stall_timeout = "15s"'))

    def freeze():
        worker.process.send_signal(signal.SIGSTOP)
        assert server.http.get("/api/ps").status_code == 200

    last = interrupted_reply(server, freeze)[-1]
    assert last["error"]
    assert generate(server).headers["X-Moorage-Placement"] == "0/31"
    assert problems(server)["rpc:0"] == ["worker_silent"]

    worker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: worker.status()["connections"] == 0)
    assert generate(server, "second").headers["X-Moorage-Placement"] == "31/31"
