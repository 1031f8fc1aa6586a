"""An upstream is a stranger: what it sends is checked and bounded, and its health is ours to report."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer, wait_until
from tests.auth.test_limits import key
from tests.core import talk
from tests.upstream.support import is_gone, standin

KEYS = "api_keys = [{ key = 'a', name = 'a' }, { key = 'b', name = 'b' }, '${CI_KEY}']\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = standin("m", keys="routes = ['/v1/videos']") + standin("strict", "strict")
    config = f"{talk.LEAN}{KEYS}stall_timeout = 1{talk.TOY_ONLY}{models}"
    with LiveServer(config, tmp_path_factory.mktemp("home"), {"CI_KEY": "s3cret"}) as live:
        live.http.headers.update(key("a"))
        yield live


def ask(server, said, model="m", **more):
    text = said if isinstance(said, str) else json.dumps({"chunks": said})
    return server.http.post("/v1/chat/completions", json=talk.body(model, text) | more)


def chunk(reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


@pytest.mark.parametrize(("reason", "status"), [("abort", 502), ("error", 502), ("content_filter", 400)])
def test_a_reply_that_it_did_not_complete_is_an_error(server, reason, status):
    chunks = [chunk(content="Half"), chunk(reason), chunk("stop")]
    reply = ask(server, chunks)
    assert reply.status_code == status and reason in reply.json()["error"]["message"]
    assert '"error"' in ask(server, chunks, stream=True).text.splitlines()[-2]


def test_a_refusal_is_the_replys_text(server):
    reply = ask(server, [chunk(refusal="I cannot."), chunk("stop")])
    assert reply.json()["choices"][0]["message"]["content"] == "I cannot."


def call(name=None, arguments="", **rest):
    return chunk(tool_calls=[rest | {"function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "chunks",
    [
        [
            call("f", '{"x":1}', index=0, id="1"),
            call("g", '{"x"', index=0, id="2"),
            call(None, ":2}", index=0),
        ],
        [call("f", {"x": 1}, index=0, id="1"), call("g", {"x": 2}, index=1, id="2")],
        [call("f", '{"x"'), call(None, ":1}"), call("g", '{"x":2}')],
        [
            call("f", '{"x"', index=0, id="1"),
            call("f", ":1}", index=0, id="1"),
            call("g", '{"x":2}', index=1),
        ],
        [
            call("f", '{"x":', index=0, id="a"),
            call("g", '{"x":', index=0, id="b"),
            call(None, "1}", index=0, id="a"),
            call(None, "2}", index=0, id="b"),
        ],
        [call("f", id="a"), call("g", id="b"), call(None, '{"x":2}', id="b"), call(None, '{"x":1}', id="a")],
        [call("f", '{"x":1}', index=0, id="a"), call("g", '{"x":2}', index=0)],
        [call("f", {"x": 1}, index=0, id="call_0"), call("g", {"x": 2}, index=0, id="call_0")],
        [
            call("f", '{"x":', index=0),
            call("f", "1}", index=0),
            call("f", index=0),
            call("g", '{"x":2}', index=0),
        ],
        [call(index=0, id="a"), call("f", '{"x":1}', index=0), call("g", '{"x":2}', index=1)],
    ],
    ids=[
        "one index",
        "objects",
        "no index or id",
        "a repeated name",
        "interleaved",
        "by id alone",
        "one id missing",
        "one id",
        "a name in each chunk",
        "a late name",
    ],
)
def test_calls_are_told_apart_however_they_are_numbered(server, chunks):
    calls = ask(server, [*chunks, chunk("tool_calls")]).json()["choices"][0]["message"]["tool_calls"]
    assert [tuple(each["function"].values()) for each in calls] == [("f", '{"x":1}'), ("g", '{"x":2}')]
    assert calls[0]["id"] != calls[1]["id"]
    body = talk.body("m", json.dumps({"chunks": [*chunks, chunk("tool_calls")]}))
    lines = map(json.loads, server.http.post("/api/chat", json=body).text.splitlines())
    streamed = [each["function"] for line in lines for each in line["message"].get("tool_calls", ())]
    assert [(each["name"], each["arguments"]) for each in streamed] == [("f", {"x": 1}), ("g", {"x": 2})]


def test_a_name_opens_another_call_only_after_whole_arguments(server):
    parts = ['{"x":"}\\', '"}"', "}", "", '{"x":2}']
    chunks = [*(call("f", part, index=0) for part in parts), chunk("tool_calls")]
    calls = ask(server, chunks).json()["choices"][0]["message"]["tool_calls"]
    assert [json.loads(each["function"]["arguments"]) for each in calls] == [{"x": '}"}'}, {"x": 2}]


@pytest.mark.parametrize(
    "bad", [chunk(content=5), {"usage": {"prompt_tokens": -9}}, call(None, "{}", index=0), ["a list"]]
)
def test_a_value_that_makes_no_sense_is_its_fault(server, bad):
    assert ask(server, [bad, chunk("stop")]).status_code == 502


def test_counts_that_it_does_not_give_are_marked_as_estimates(server):
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    counted = ask(server, [chunk("stop", content="a"), {"usage": usage}])
    assert "x-moorage-warning" not in counted.headers
    assert counted.json()["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}
    assert "estimate" in ask(server, [chunk("stop", content="a")]).headers["x-moorage-warning"]
    assert (
        "estimate"
        in server.http.post("/v1/embeddings", json={"model": "m", "input": "a"}).headers["x-moorage-warning"]
    )
    assert server.log("request_ended")[-1]["estimated"]


def test_a_reply_is_cut_where_it_ignores_the_token_limit(server):
    reply = ask(server, "hostile endless", max_tokens=10)
    choice = reply.json()["choices"][0]
    assert choice["finish_reason"] == "length" and len(choice["message"]["content"].split()) < 30
    assert "the token limit" in reply.headers["x-moorage-warning"]


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [
        ("flood", 502, "its reply is over 64 MiB"),
        ("unbroken", 502, "a line of its stream is over 8 MiB"),
        ("verbose", 502, "its body is over 4 MiB"),
        ("pinging", 503, "sent nothing for 10 s"),
        ("lingering", 200, "Whole"),
        ("lingering undone", 200, "Whole"),
    ],
)
def test_a_stream_that_never_ends_is_bounded(server, kind, status, words):
    reply = ask(server, f"hostile {kind}")
    assert reply.status_code == status and words in reply.text


def test_a_slow_client_slows_it_down_and_takes_no_memory(server):
    ask(server, "hi")
    process = psutil.Process(server.process.pid)
    before, body = process.memory_info().rss, {"model": "m", "input": "hostile flood"}
    with server.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        chunks = reply.iter_raw()
        received = len(next(chunks))
        time.sleep(2)  # an unchecked program would have sent it all by now
        assert process.memory_info().rss - before < 50 * MIB
        assert received + sum(map(len, chunks)) > 200 * MIB


def test_it_is_not_given_a_variable_that_holds_a_key(server):
    assert "PATH" in (told := ask(server, "hi").text) and "s3cret" not in told


def test_only_routes_for_inference_pass_through(server):
    paths = ("/v1/load_lora_adapter", "/v1/assistants", "/v1/sleep", "/v1/audio/speech", "/v1/videos")
    assert [server.http.post(path, json={"model": "m"}).status_code for path in paths] == [404] * 3 + [
        201
    ] * 2


def test_each_key_has_a_salt_of_its_own_where_the_program_takes_one(server):
    def salt(model, name, **more):
        reply = server.http.post(
            "/v1/chat/completions", json=talk.body(model, "hi") | more, headers=key(name)
        )
        return json.loads(json.loads(reply.json()["choices"][0]["message"]["content"])["body"]).get(
            "cache_salt"
        )

    salts = [salt("m", "a"), salt("m", "a"), salt("m", "b")]
    assert salts[0] == salts[1] != salts[2] and salt("m", "b", cache_salt=salts[0]) not in salts
    assert [salt("strict", name) for name in "aba"] == [None] * 3


@pytest.mark.parametrize(("owner", "shares"), [("llamacpp", False), ("unknown", False), ("vllm", True)])
def test_a_cache_that_may_hold_another_keys_prompt_is_neither_used_nor_told_of(serve, owner, shares):
    server = serve(talk.LEAN + KEYS + talk.TOY_ONLY + standin("m", f"owner={owner}"), {"CI_KEY": "admin"})
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 8}}

    def uses_cache(name):
        server.http.headers.update(key(name))
        told = ask(server, [chunk("stop", content="a"), {"usage": usage}]).json()["usage"]
        sent = json.loads(ask(server, "hi").json()["choices"][0]["message"]["content"])
        assert json.loads(sent["body"]).get("cache_prompt", True) == (
            told["prompt_tokens_details"] == usage["prompt_tokens_details"]
        )
        return told["prompt_tokens_details"]["cached_tokens"] == 8

    assert [uses_cache(name) for name in ("a", "b", "a", "admin")] == [True, shares, shares, True]


@pytest.mark.slow
def test_a_url_that_serves_one_request_at_a_time_is_not_given_up_while_it_works(serve):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("standin.py"), str(port), "single"]
    ) as program:
        try:
            table = f"[models.m]\nurl = 'http://127.0.0.1:{port}'"
            server = serve(f"{talk.LEAN}stall_timeout = 2{talk.TOY_ONLY}{table}")
            wait_until(lambda: ask(server, "hi").is_success)
            assert server.http.post("/v1/audio/speech", json={"model": "m"}).status_code == 201
            assert not server.log("model_unloaded")
        finally:
            program.kill()


def test_a_preloaded_url_that_is_down_is_shown_as_down(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        table = f"[models.m]\nurl = 'http://127.0.0.1:{closed.getsockname()[1]}'\npreload = true"
        server = serve(talk.LEAN + talk.TOY_ONLY + table)
        wait_until(lambda: server.http.get("/ready").json()["status"] == "model_down")
        assert "cannot be reached" in server.http.get("/health").text


@pytest.mark.slow
def test_a_frozen_program_is_shown_as_down_and_replaced(serve):
    server = serve(f"{talk.LEAN}stall_timeout = 3{talk.TOY_ONLY}{standin('m', keys='preload = true')}")
    frozen = server.wait_for("model_loaded")["pid"]
    os.kill(frozen, signal.SIGSTOP)
    with talk.streaming(server, "m", "hi") as events:
        wait_until(lambda: server.http.get("/ready").json()["status"] == "model_down")
        assert "model_down" in talk.problem_codes(server)
        assert "cannot be reached" in list(events)[-1]["cause"]
    assert server.wait_for("model_loaded", 2)["pid"] != frozen and is_gone(frozen)
    wait_until(lambda: server.http.get("/ready").is_success)
