"""What an upstream's requests are charged, and that it is told when it passes over a field."""

import json

import httpx
import pytest

from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.upstream.support import standin


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = (
        talk.LEAN + talk.TOY_ONLY.replace('"rpc"', '"rpc", "openai"') + standin("m", keys="preload = true")
    )
    with LiveServer(config, tmp_path_factory.mktemp("home")) as live:
        live.wait_for("request_ended")
        yield live


def charged(server, action):
    def spent():
        usage = talk.status(server)["usage"][""]
        return usage["requests"], usage["prompt_tokens"] + usage["completion_tokens"]

    requests, before = spent()
    action()
    wait_until(lambda: spent()[0] > requests)
    return spent()[1] - before


def test_a_request_that_is_abandoned_before_any_answer_is_charged_for_its_prompt(server):
    def abandon():
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/api/chat", json=talk.body("m", "ponder" + "x" * 4000), timeout=2)

    assert charged(server, abandon) == pytest.approx(1000, abs=10)


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/v1/messages/count_tokens", talk.body("m", '{"body": {"usage": {"prompt_tokens": 50}}}'), 51),
        ("/v1/score", {"model": "m"}, 77),
        ("/v1/audio/speech", {"model": "m", "input": "x" * 400, "voice": "data:" + "x" * 400}, 104),
        ("/v1/audio/speech", {"model": "m", "input": "data:" + "x" * 395}, 103),
        ("/v1/audio/speech", {"model": "m", "input": "7" * 400}, 403),
        ("/v1/moderations", {"model": "m", "input": ["a"] * 100}, 228),
    ],
)
def test_all_that_the_program_computes_is_charged(server, path, body, tokens):
    assert charged(server, lambda: server.http.post(path, json=body).raise_for_status()) == tokens


@pytest.mark.parametrize(
    ("path", "body"),
    [("/api/chat", talk.body("m", "x" * 4000)), ("/api/embed", {"model": "m", "input": "x" * 4000})],
)
def test_a_prompt_that_the_program_does_not_count_is_charged_an_estimate(server, path, body):
    tokens = charged(server, lambda: server.http.post(path, json=body).raise_for_status())
    assert tokens == pytest.approx(1000, abs=10)


def test_what_only_llama_server_takes_is_not_dropped_in_silence(server):
    def post(path, **body):
        return server.http.post(path, json={"model": "m", **body})

    for field in ({"with_pieces": True}, {"parse_special": False}):
        refused = post("/tokenize", content="a", **field)
        assert refused.status_code == 400 and "cannot be given `with_pieces`" in refused.text
    post("/infill", input_prefix="a", input_suffix="b", input_extra=[{"filename": "c", "text": "d"}])
    assert "no effect: the other files" in talk.status(server)["warnings"][0]["message"]


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "embeddings", "reranking"])
def test_a_disabled_dialect_is_not_passed_through(server, path):
    assert server.http.post(f"/v1/{path}", json=talk.body("m", "hi")).status_code == 404


@pytest.mark.parametrize(
    ("field", "words"), [({"format": "json"}, "not JSON"), ({"logprobs": True}, "log prob")]
)
def test_a_field_that_the_program_passed_over_earns_a_warning(server, field, words):
    chunk = {"choices": [{"delta": {"content": "Prose"}, "finish_reason": "stop"}]}
    body = talk.body("m", json.dumps({"chunks": [chunk]})) | field | {"stream": False}
    assert words in server.http.post("/api/chat", json=body).headers["x-moorage-warning"]
