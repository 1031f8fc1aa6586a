"""The hooks that reach a request, each through a real plugin in a real server."""

import signal
from pathlib import Path

import pytest

from moorage.sdk.testing import LiveServer, install_plugin, run_cli, wait_until
from tests.core import talk
from tests.dialects.clients import GENERATING
from tests.toy import Toy

HEADER = "from moorage.sdk import *\n"
TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"))
    install_plugin(toy.folder, "meddler", Path(__file__).with_name("meddler.py").read_text())
    config = talk.LEAN + talk.TOY_ONLY + toy.model("toy", "parallel = 1") + "[models.parrot]\nsays = '1KiB'\n"
    with LiveServer(config, tmp_path_factory.mktemp("home"), toy.env) as live:
        yield live


def seen(server):
    return server.http.get("/seen").json()


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
def test_a_plugin_reroutes_and_filters_every_dialect(server, path, stream):
    reply = server.http.post(path, json=GENERATING[path] | {"model": "shout", "stream": stream})
    assert reply.status_code == 200 and "HELLO" in reply.text and "Hello" not in reply.text


@pytest.mark.parametrize("path", GENERATING)
def test_a_refusal_has_its_status_and_loads_nothing(server, path):
    reply = server.http.post(path, json=GENERATING[path] | {"model": "refuse", "stream": True})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "7")
    assert seen(server)[-1]["outcome"] == "rate_limited"


def test_requests_with_no_stream_are_wrapped_too_and_take_a_plugins_warning(server):
    reply = server.http.post("/v1/embeddings", json={"model": "shout", "input": "ab"})
    assert len(reply.json()["data"][0]["embedding"]) == 4
    assert reply.headers["x-moorage-warning"] == "Saw embed."
    assert server.http.post("/moorage/tokenize", json={"model": "shout", "text": "a"}).json()["tokens"] == [
        97
    ]
    counted = server.http.post("/v1/messages/count_tokens", json=talk.body("shout", "abc"))
    assert (counted.json()["input_tokens"], counted.headers["x-moorage-warning"]) == (3, "Saw count_tokens.")
    assert "Saw tokenize." in [warning["message"] for warning in talk.status(server)["warnings"]]


def test_the_command_line_is_wrapped_with_or_without_a_server(server):
    assert server.cli("run", "shout", "hi").stdout == "HI\n"
    alone = run_cli("run", "shout", "hi", home=server.home, config=server.config_path, env=server._env)
    assert alone.stdout == "HI\n"


def test_a_plugin_may_answer_by_itself(server):
    assert [event["type"] for event in talk.chat(server, "canned", "hi")] == ["started", "text", "finished"]
    wrong = server.http.post("/v1/embeddings", json={"model": "canned", "input": "a"})
    assert wrong.status_code == 500 and "It must give Embeddings" in wrong.text


def test_a_plugin_may_pass_a_request_on_several_times_and_all_of_them_are_counted(server):
    events = talk.chat(server, "again", "count 2")
    assert [event["type"] for event in events].count("started") == 1
    assert talk.text_of(events) == "0 1 0 1 "
    assert (seen(server)[-1]["usage"]["prompt_tokens"], seen(server)[-1]["usage"]["completion_tokens"]) == (
        14,
        4,
    )


def test_the_slot_comes_back_when_a_plugin_or_its_client_stops_reading(server):
    assert talk.text_of(talk.chat(server, "first-word", "endless")) == "on "
    with talk.streaming(server, "shout", "endless") as events:
        talk.until(events, "text")
    talk.wait_for_requests(server, 0)
    assert seen(server)[-1]["outcome"] == "cancelled" and seen(server)[-1]["usage"]["completion_tokens"]
    assert talk.text_of(talk.chat(server, "toy", "free")) == "free"


@pytest.mark.parametrize("model", ["raise", "mute"])
def test_a_broken_wrapper_fails_the_request_and_is_named(server, model):
    events = talk.chat(server, model, "secret")
    assert events[-1]["cause"] == 'Plugin "meddler" failed in moorage_wrap_request.'
    assert talk.text_of(events) == "" and "plugin_failed" in talk.problem_codes(server)


def test_an_external_model_gets_whole_requests_and_is_closed_when_unloaded(server):
    assert talk.text_of(talk.chat(server, "parrot", "a", "b", "c")) == "1024 for 3 messages"
    assert talk.loaded(server)["parrot"]["placement"]["unmeasured"]
    server.http.post("/moorage/unload", json={"model": "parrot"}).raise_for_status()
    assert seen(server)[-2:] == ["closed", {"type": "model_unloaded", "model": "parrot", "cause": "stopped"}]


@pytest.mark.parametrize(("sent", "kept"), [(TRACE, TRACE), ("nonsense", "")])
def test_an_observation_names_its_request(server, sent, kept):
    reply = server.http.post("/moorage/chat", json=talk.body("toy", "hi"), headers={"traceparent": sent})
    event = seen(server)[-1]
    assert (event["request_id"], event["traceparent"]) == (reply.headers["x-request-id"], kept)
    assert event["started_at"].endswith("Z")


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ("sais = 1", 'line 2: unknown key "sais" in [models.a]. Did you mean "says"?'),
        ("says = 'much'", 'line 2: models.a.says: "much" is not a size.'),
        ("says = 13", "line 1: [models.a]: that is unlucky."),
        ("extra = {}", 'unknown key "extra"'),
        ("says = 1\n[plugins]\ndisable = ['meddler']", "not running: meddler (disabled)"),
    ],
)
def test_a_plugins_model_key_is_checked_like_any(tmp_path, table, fault):
    env = install_plugin(tmp_path, "meddler", Path(__file__).with_name("meddler.py").read_text())
    assert fault in run_cli("config", "check", home=tmp_path, config=f"[models.a]\n{table}", env=env).stderr


def test_a_lifespan_surrounds_the_server_and_one_that_fails_costs_only_its_plugin(serve, tmp_path):
    source = """
import contextlib
@hookimpl
@contextlib.asynccontextmanager
async def moorage_lifespan(serving):
    log.info("began", serving=serving)
    yield
    log.info("ended")
"""
    broken = """
@hookimpl
async def moorage_lifespan(): yield 1 / 0
@hookimpl
def moorage_register_routes(): return [Route(path="/never", handler=None)]
"""
    install_plugin(tmp_path, "broken", HEADER + broken)
    server = serve(talk.LEAN + talk.TOY_ONLY, install_plugin(tmp_path, "lively", HEADER + source))
    assert server.http.get("/never").status_code == 404 and "plugin_failed" in talk.problem_codes(server)
    server.stop()
    steps = ["began", "listening", "draining", "ended", "stopped"]
    assert [line["event"] for line in server.log() if line["event"] in steps] == steps


@pytest.mark.parametrize(
    ("source", "config", "cause"),
    [
        ("1 / 0", "plugins.require = ['guard']", "was not loaded: ZeroDivisionError"),
        ("", "plugins = { require = ['guard'], disable = ['guard'] }", '"guard" is disabled'),
        ("", "plugins.require = ['gaurd']", 'Did you mean "guard"?'),
        (
            "@hookimpl\ndef moorage_register_routes(): 1 / 0",
            "plugins.require = ['guard']",
            "ZeroDivisionError",
        ),
        (
            "@hookimpl\ndef moorage_lifespan(): 1 / 0\n@hookimpl\ndef moorage_wrap_request(): ...",
            "",
            "guards requests, and could not start",
        ),
        ("", "server.api_keys = ['k']\nplugins.disable = ['auth']", "No plugin can check the API keys"),
    ],
)
def test_the_server_does_not_start_without_its_guard(tmp_path, source, config, cause):
    env = install_plugin(tmp_path, "guard", HEADER + source)
    result = run_cli("serve", "--listen", "127.0.0.1:0", home=tmp_path, config=config, env=env, seconds=60)
    assert result.returncode == 1 and cause in result.stderr


def test_a_reload_cannot_bring_keys_that_nothing_would_check(serve):
    config = "[plugins]\ndisable = ['auth', 'llama']\n" + talk.LEAN
    server = serve(config)
    server.config_path.write_text(config + "api_keys = ['k']")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reload_failed" in talk.problem_codes(server))


def test_an_authenticator_fails_closed_and_makes_no_admin_by_accident(serve, tmp_path):
    source = """
@hookimpl
async def moorage_authenticate(headers, address):
    answers = {"ann": Caller(key=f"ann at {address}", local=True), "yes": True, "": None}
    return answers[headers.get("user", "")]
"""
    server = serve(talk.LEAN + talk.TOY_ONLY, install_plugin(tmp_path, "sso", HEADER + source))

    def status(user, path="/moorage/status"):
        return server.http.get(path, headers={"user": user}).status_code

    assert [status(user) for user in ("ann", "", "yes", "raises")] == [200, 401, 500, 500]
    assert status("raises", "/health") == 200
    refused = server.http.post("/moorage/unload", json={"model": "m"}, headers={"user": "ann"})
    assert refused.status_code == 403 and "ann at 127.0.0.1" in refused.text
