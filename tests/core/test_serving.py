"""The path from a request to a runner and back, on the toy engine: a plugin like any other."""

import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.toy import Toy


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def server(toy, tmp_path_factory):
    ram = psutil.virtual_memory().total
    config = "".join(
        [
            talk.LEAN + "max_queue = 3\n" + talk.TOY_ONLY,
            toy.model("toy", 'aliases = ["Other", "claude-*"]'),
            toy.model("cutting", 'overflow = "truncate"'),
            toy.model("narrow", "parallel = 1\ncontext = 64"),
            toy.model("pinned", 'keep_alive = "forever"'),
            toy.model("growing", bytes_per_token=ram // 40_000),
            toy.model("cursed", load="crash"),
            toy.model("gated", gate=str(toy.folder / "gate")),
            toy.model("giant", bytes=4 * ram),
        ]
    )
    with LiveServer(config, tmp_path_factory.mktemp("home"), toy.env) as server:
        yield server


def loads(server, model):
    return [line for line in server.log("model_loaded") if line["model"] == model]


def generate(server, model, prompt="", **fields):
    body = {"model": model, "prompt": prompt, "stream": False, **fields}
    return server.http.post("/api/generate", json=body)


def test_a_plugins_engine_serves_through_every_dialect(server):
    messages = [{"role": "user", "content": "count 3"}]
    asked = {"model": "toy", "messages": messages, "stream": False}
    assert server.http.post("/api/chat", json=asked).json()["message"]["content"] == "0 1 2 "
    reply = server.http.post("/v1/chat/completions", json=asked)
    assert reply.json()["choices"][0]["message"]["content"] == "0 1 2 "
    assert reply.headers["X-Moorage-Placement"] == "0/1"
    assert loads(server, "toy")[0]["backend"] == "toy"


@pytest.mark.parametrize("name", ["TOY", "toy:latest", "other", "claude-anything-4"])
def test_names_ignore_case_and_follow_aliases(server, name):
    assert talk.text_of(talk.chat(server, name, "hello")) == "hello"
    assert len(loads(server, "toy")) == 1


def test_a_misspelt_model_gets_the_nearest_name(server):
    (failed,) = talk.chat(server, "narow", "hello")
    assert (failed["code"], failed["cause"]) == ("not_found", 'Model "narow" not found.')
    assert 'Did you mean "narrow"?' in failed["remedy"]


def test_a_client_cannot_name_a_path(server, toy):
    assert talk.chat(server, str(toy.folder / "toy.toy"), "hello")[-1]["code"] == "not_found"


def test_log_lines_carry_the_request_id_and_no_prompt(server):
    reply = generate(server, "toy", "a private matter")
    assert server.log("request_ended")[-1]["request_id"] == reply.headers["X-Request-Id"]
    assert "private matter" not in str(server.log())


def test_tokens_go_both_ways_and_bad_ones_are_refused(server):
    assert server.http.post("/moorage/tokenize", json={"model": "toy", "text": "Hi"}).json() == {
        "tokens": [72, 105]
    }
    assert server.http.post("/moorage/detokenize", json={"model": "toy", "tokens": [72]}).json() == {
        "text": "H"
    }
    refused = server.http.post("/moorage/detokenize", json={"model": "toy", "tokens": [999]})
    assert refused.status_code == 400
    assert "Token 999" in refused.json()["error"]


def test_an_input_that_gives_nan_is_named_and_the_next_request_works(server):
    failed = server.http.post("/api/embed", json={"model": "toy", "input": ["a", "nan", "c"]})
    assert "input 1" in failed.json()["error"]
    (vector,) = server.http.post("/api/embed", json={"model": "toy", "input": "a"}).json()["embeddings"]
    assert sum(x * x for x in struct.unpack("4f", struct.pack("4f", *vector))) == pytest.approx(1)


def test_the_config_can_have_a_long_input_cut_on_any_route(server):
    assert server.http.post("/v1/embeddings", json={"model": "toy", "input": "x" * 20}).status_code == 400
    cut = server.http.post("/v1/embeddings", json={"model": "cutting", "input": "x" * 20})
    assert cut.json()["usage"]["prompt_tokens"] == 16
    assert "was cut" in cut.headers["X-Moorage-Warning"]


def test_a_model_is_refused_what_it_cannot_do(server):
    reply = server.http.post("/v1/rerank", json={"model": "toy", "query": "q", "documents": ["d"]})
    assert reply.status_code == 400
    assert "cannot rerank" in reply.text


def test_a_client_that_leaves_frees_its_slot(server):
    with talk.streaming(server, "narrow", "endless") as events:
        talk.until(events, "text")
    assert talk.text_of(talk.chat(server, "narrow", "next")) == "next"
    assert "cancelled" in [line["outcome"] for line in server.log("request_ended")]


def test_a_full_queue_says_when_to_come_back(server):
    with ThreadPoolExecutor() as threads:
        with talk.streaming(server, "narrow", "endless") as events:
            talk.until(events, "text")
            queued = [threads.submit(talk.chat, server, "narrow", f"number {n}") for n in range(3)]
            talk.wait_for_requests(server, 4)
            refused = generate(server, "narrow", "one too many")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert [talk.text_of(each.result()) for each in queued] == ["number 0", "number 1", "number 2"]


def test_a_running_request_can_be_listed_and_cancelled(server):
    with talk.streaming(server, "toy", "endless") as events:
        talk.until(events, "text")
        (request,) = server.http.get("/moorage/requests").json()["requests"]
        assert (request["model"], request["running"]) == ("toy", True)
        assert server.http.delete(f"/moorage/requests/{request['id']}").status_code == 200
        assert list(events)[-1]["code"] == "cancelled"
    assert server.http.delete(f"/moorage/requests/{request['id']}").status_code == 404


def test_old_turns_are_dropped_with_a_word(server):
    events = talk.chat(server, "narrow", "a" * 40, "b" * 20, "last question")
    assert talk.text_of(events) == "last question"
    assert "oldest 2 of 3 messages (62 of 75 tokens)" in talk.until(events, "warning")["message"]
    assert talk.status(server)["warnings"][0]["code"] == "prompt_truncated"


def test_a_prompt_that_cannot_fit_gets_both_numbers(server):
    refused = generate(server, "narrow", "x" * 100)
    assert refused.status_code == 400
    assert "100" in refused.text and "64" in refused.text


def test_a_pinned_context_wins_and_warns_only_when_it_gives_less(server):
    assert "warnings" not in generate(server, "narrow", "hi", options={"num_ctx": 32}).json()
    (warning,) = generate(server, "narrow", "hi", options={"num_ctx": 128}).json()["warnings"]
    assert "num_ctx is 64, not the 128" in warning


def test_the_context_grows_beside_the_weights_and_never_reloads_needlessly(server):
    generate(server, "growing", "hi", options={"num_ctx": 1024}, keep_alive=-1)
    generate(server, "growing", "hi", options={"num_ctx": 512, "temperature": 0})
    assert talk.loaded(server)["growing"]["placement"]["context"] == 1024
    assert generate(server, "growing", "x" * 2000).json()["response"] == "x" * 2000
    assert talk.loaded(server)["growing"]["placement"]["context"] == 4096
    generate(server, "growing", "hi", options={"num_ctx": 5000})
    assert [line["cause"] for line in server.log("context_resized")] == ["prompt", "num_ctx"]

    too_much = generate(server, "growing", "hi", options={"num_ctx": 65536})
    assert too_much.status_code == 503
    assert generate(server, "growing", "x" * 50_000).status_code == 400
    assert len(loads(server, "growing")) == 1
    assert talk.loaded(server)["growing"]["expires_at"] is None


def test_keep_alive_unloads_unless_the_config_pins_it(server):
    generate(server, "narrow", "hi", keep_alive=0)
    wait_until(lambda: "narrow" not in talk.loaded(server))
    assert "forever" in generate(server, "pinned", "hi", keep_alive=0).json()["warnings"][0]
    stopped = server.cli("stop", "pinned")
    assert stopped.returncode == 1 and "stays loaded" in stopped.stderr
    assert "pinned" in talk.loaded(server)


def test_a_model_that_fits_nowhere_evicts_nothing(server):
    generate(server, "toy")
    refused = generate(server, "giant", "hi")
    assert refused.status_code == 503
    assert 'Model "giant" cannot be loaded' in refused.json()["error"]
    assert "toy" in talk.loaded(server)


def test_a_load_outlives_its_caller_and_is_shared(server, toy):
    with talk.streaming(server, "gated", "hi"):
        wait_until(lambda: any(line["model"] == "gated" for line in server.log("model_loading")))
    talk.wait_for_requests(server, 0)
    with talk.streaming(server, "gated", "second") as events:
        (toy.folder / "gate").touch()
        assert talk.text_of(events) == "second"
    assert len([line for line in server.log("model_loading") if line["model"] == "gated"]) == 1


def test_a_crash_ends_the_stream_with_one_error_and_the_next_request_works(server):
    events = talk.chat(server, "toy", "crash")
    assert [event["type"] for event in events if event["type"] in ("finished", "failed")] == ["failed"]
    assert "crashed" in events[-1]["cause"] and "signal 6" in events[-1]["cause"]
    assert talk.text_of(talk.chat(server, "toy", "again")) == "again"


def test_a_runner_killed_while_idle_is_replaced(server):
    generate(server, "toy")
    os.kill(talk.loaded(server)["toy"]["pid"], signal.SIGKILL)
    assert talk.text_of(talk.chat(server, "toy", "again")) == "again"


def test_a_model_that_crashes_at_every_load_backs_off_and_says_why(server):
    first = generate(server, "cursed", "hi")
    assert first.status_code == 500
    assert "the weights are cursed" in first.json()["error"]
    refused = wait_until(lambda: (r := generate(server, "cursed", "hi")).status_code == 503 and r)
    assert "the weights are cursed" in refused.json()["error"]
    assert int(refused.headers["Retry-After"]) > 0
    assert "load_crashed" in talk.problem_codes(server)
