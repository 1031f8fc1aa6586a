"""The batcher as clients meet it: a real server and engine, on a tiny model with a sliding window."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from moorage.sdk.testing import LiveServer
from tests.batcher.tiny import write_tiny

NO_END = {"2": -100}
LETTERS = {str(3 + byte): 100 for byte in b"abcdefgh"}
LATE = {"priority": 1, "temperature": 0}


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


def test_an_urgent_request_overtakes_replies_that_fill_every_slot(server):
    def begin(stack, prompt):
        body = {"model": "tiny", "prompt": prompt, "logit_bias": NO_END, "stream": True, "max_tokens": 100}
        lines = stack.enter_context(
            server.http.stream("POST", "/v1/completions", json=body | LATE)
        ).iter_lines()
        return next(lines), lines

    alone = [
        complete(server, prompt, max_tokens=100, temperature=0)["choices"][0]["text"] for prompt in "abcd"
    ]
    with ExitStack() as stack:
        streams = [begin(stack, prompt) for prompt in "abcd"]
        complete(server, "urgent", max_tokens=20)
        chunks = [[line for line in (first, *rest) if line.startswith("data: {")] for first, rest in streams]
    texts = ["".join(json.loads(line[6:])["choices"][0]["text"] for line in lines) for lines in chunks]
    assert texts == alone


@pytest.mark.parametrize("stream", [False, True])
def test_echo_gives_the_prompt_the_log_probabilities_that_it_would_have_as_a_reply(server, stream):
    made = complete(server, "Once", max_tokens=12, logprobs=1, logit_bias=LETTERS)["choices"][0]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    text = "Once" + made["text"]
    reply = client.completions.create(
        model="tiny", prompt=text, echo=True, logprobs=1, max_tokens=0, stream=stream
    )
    choice = (next(iter(reply)) if stream else reply).choices[0]
    table = choice.logprobs
    assert choice.text == text and table.token_logprobs[0] is table.top_logprobs[0] is None
    assert table.token_logprobs[-12:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-2)
    assert table.text_offset[0] == 0 and table.text_offset[-12:] == made["logprobs"]["text_offset"]


def test_too_many_log_probabilities_are_refused_at_once(server):
    body = {"model": "tiny", "prompt": [[5] * 500] * 128, "echo": True, "logprobs": 20}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 413 and "1,000,000" in reply.text
