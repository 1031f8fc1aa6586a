"""A plugin that hangs or exits, or a request that is refused, costs that request alone."""

import resource
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import trustme

from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from tests.core import talk
from tests.dialects.clients import GENERATING
from tests.toy import Toy

WAYWARD = Path(__file__).with_name("wayward.py").read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy, home = Toy(tmp_path_factory.mktemp("toy")), tmp_path_factory.mktemp("home")
    install_plugin(toy.folder, "wayward", WAYWARD)
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(home / "tls.pem")
    settings = "stall_timeout = 2\ntls_certificate = 'tls.pem'\ntls_key = 'tls.pem'"
    config = talk.LEAN + settings + talk.TOY_ONLY + toy.model("m", "parallel = 1")
    with LiveServer(config, home, toy.env) as live:
        yield live


def still_serves(server):
    return talk.text_of(talk.chat(server, "m", "count 2")) == "0 1 "


@pytest.mark.parametrize("order", ["hang first", "hang midway", "exit", "exit in a task"])
def test_a_wrapper_that_hangs_or_exits_fails_its_own_request(server, order):
    last = talk.chat(server, "m", f"wayward: {order}", "", "count 5")[-1]
    assert last["cause"] == 'Plugin "wayward" failed in moorage_wrap_request.'
    assert still_serves(server) and "plugin_failed" in talk.problem_codes(server)


def test_a_wrapper_that_hangs_in_its_clean_up_holds_no_reply_and_no_slot(server):
    assert talk.chat(server, "m", "wayward: hang last", "", "count 5")[-1]["type"] == "finished"
    with talk.streaming(server, "m", "wayward: hang last", "", "endless") as events:
        talk.until(events, "text")
    talk.wait_for_requests(server, 0)
    assert still_serves(server)


def test_a_wrapper_is_not_blamed_for_a_slow_model(server):
    with talk.streaming(server, "m", "endless") as running:
        talk.until(running, "text")
        with talk.streaming(server, "m", "wayward: none", "", "count 1") as waiting:
            wait_until(lambda: min(request["seconds"] for request in talk.status(server)["requests"]) > 3)
            running.close()
            assert list(waiting)[-1]["type"] == "finished"


@pytest.mark.parametrize(("path", "order"), [("/api/tags", "hang"), ("/api/tags", "exit"), ("/exit", "")])
def test_an_authenticator_or_a_route_that_hangs_or_exits_fails_its_own_request(server, path, order):
    assert server.http.get(path, headers={"x-wayward": order}).status_code == 500
    assert still_serves(server)


def test_what_a_request_or_a_connection_held_is_freed_without_the_collector(server):
    def traffic():
        for path, body in GENERATING.items():
            for stream in (False, True):
                with httpx.Client(base_url=server.url, verify=False, trust_env=False, http2=stream) as client:
                    long = {"model": "m", "prompt": "a" * 10**5, "input": "a" * 10**5} | talk.body(
                        "m", "a" * 10**5
                    )
                    sound = body | {"model": "m", "stream": stream}
                    for sent in (sound, {name: long.get(name, sound[name]) for name in sound}, {"model": 1}):
                        client.post(path, json=sent)
        server.http.post("/v1/embeddings", json={"model": "m", "input": "a" * 10**5})
        server.http.post("/api/chat", json=talk.body("absent", "hi"))
        with talk.streaming(server, "m", "wayward: none", "", "endless") as events:
            talk.until(events, "text")
        talk.wait_for_requests(server, 0)
        return server.http.get("/cycles").json()

    traffic()
    heavy = {
        "frame",
        "Request",
        "GenerateRequest",
        "RequestState",
        "SSLProtocol",
        "_Connection",
        "EventStream",
    }
    assert {kind: count for kind, count in traffic().items() if kind in heavy} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_running_out_of_descriptors_is_called_that_and_is_not_remembered(serve, toy):
    server = serve(talk.LEAN + talk.TOY_ONLY + toy.model("m"), toy.env)
    server.http.get("/health")
    process, limits = psutil.Process(server.process.pid), resource.RLIMIT_NOFILE
    before, used = process.rlimit(limits), {int(fd.name) for fd in Path(f"/proc/{process.pid}/fd").iterdir()}
    process.rlimit(limits, (min(set(range(len(used) + 1)) - used), before[1]))
    try:
        answers = [server.http.get(path) for path in ("/moorage/devices", "/api/tags")]
        answers.append(server.http.post("/api/chat", json=talk.body("stored", "hi")))
    finally:
        process.rlimit(limits, before)
    assert all("no free file descriptors" in answer.text for answer in answers)
    assert still_serves(server) and server.http.get("/health").json()["status"] == "ok"
