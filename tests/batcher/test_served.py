"""The batcher as clients meet it: a real server and engine, on a tiny model with a sliding window."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage.sdk.testing import LiveServer
from tests.batcher.tiny import write_tiny

NO_END = {"2": -100}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    source = json.dumps(str(write_tiny(folder / "tiny.gguf", "window")))
    config = f'[models.tiny]\nsource = {source}\nplacement = "cpu"\ncontext = 512\nthreads = 1\n'
    with LiveServer(config, folder / "home") as server:
        yield server


def complete(server, prompt, **fields):
    reply = server.http.post(
        "/v1/completions", json={"model": "tiny", "prompt": prompt, "logit_bias": NO_END} | fields
    )
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(server):
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda end: complete(server, "x" * 300 + end, max_tokens=2), "abcd"))
    cached = sorted(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert cached[0] < 10 and cached[1] > 290


def test_requests_that_each_fill_the_context_all_run_to_its_end(server):
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda start: complete(server, start * 40, max_tokens=2000), "abcdef"))
    assert {(reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) for reply in replies} == {
        ("length", 512)
    }


def test_a_seed_gives_the_same_reply_from_the_cache_as_from_nothing(server):
    first, again, other = (complete(server, "seeded " * 20, max_tokens=60, seed=seed) for seed in (1, 1, 2))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
    assert first["choices"][0]["text"] == again["choices"][0]["text"] != other["choices"][0]["text"]
