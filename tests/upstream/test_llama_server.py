"""A real llama-server with a trained model, on a simulated card that has room for one model."""

import json
import os
import signal

import httpx
import psutil
import pytest
from platformdirs import user_cache_path

from moorage.sdk import MIB, backends
from moorage.sdk.testing import wait_until
from moorage.sdk.testing.rig import Card
from tests.auth.test_limits import key
from tests.core import talk
from tests.dialects.clients import anthropic_client, ollama_client
from tests.upstream.support import is_gone

BUILT = user_cache_path("moorage-benchmarks").glob("llama-server-*/bin/llama-server")
PROGRAM = os.environ.get("LLAMA_SERVER") or next(map(str, BUILT), None)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.skipif(not PROGRAM, reason="needs LLAMA_SERVER")
@pytest.mark.slow
def test_it_answers_takes_turns_with_a_built_in_model_and_is_gone_when_it_should_be(serve, rig, chat_model):
    rig.plug(Card(total=260 * MIB))
    module = rig.add_backend() / backends.module_name("cuda")
    command = [PROGRAM, "-m", "{model}", "--port", "{port}", "-c", "256", "-t", "1", "-ngl", "99"]
    config = f"""{talk.LEAN}{rig.config}
[defaults]
placement = "gpu"
reserve = 0
options = {{ temperature = 0, num_predict = 10 }}
[models.own]
source = "{chat_model}"
context = 256
threads = 1
[models.theirs]
source = "{chat_model}"
command = {json.dumps([*command, "--device", "CUDA0"])}
memory = "180MiB"
env.GGML_BACKEND_PATH = "{module}"
[models.fallen]
source = "{chat_model}"
command = {json.dumps(command)}
"""
    server = serve(config, rig.environment)

    def ask(model):
        assert "Paris" in ollama_client(server.url).chat(model, QUESTION).message.content
        (loaded,) = talk.loaded(server).values()
        assert loaded["name"] == model
        return loaded

    ask("own")
    theirs = ask("theirs")
    assert theirs["placement"]["devices"][1]["other_bytes"] == rig.ledger(theirs["pid"])[0].bytes > 100 * MIB
    message = anthropic_client(server.url).messages.create(model="theirs", messages=QUESTION, max_tokens=10)
    assert "Paris" in message.content[0].text and rig.ledger(theirs["pid"])[0].nodes
    ask("own")
    assert is_gone(theirs["pid"])
    assert 'under placement = "gpu"' in talk.chat(server, "fallen", "hi")[-1]["cause"]

    for end in (
        lambda _: server.cli("stop", "theirs"),
        lambda pid: os.kill(pid, signal.SIGSEGV),
        lambda _: server.process.kill(),
    ):
        end(pid := ask("theirs")["pid"])
        wait_until(lambda pid=pid: is_gone(pid) and not rig.ledger()[0].bytes, 30)


@pytest.mark.skipif(not PROGRAM, reason="needs LLAMA_SERVER")
def test_it_is_told_each_field_in_its_own_words(serve, granite):
    command = [PROGRAM, "-m", str(granite), "--port", "{port}", "-c", "256", "-b", "64", "-t", "1"]
    table = f"[models.m]\ncommand = {json.dumps(command)}\noptions = {{ temperature = 0, num_predict = 24 }}"
    server = serve(talk.LEAN + talk.TOY_ONLY + table)
    client, schema = ollama_client(server.url), {"type": "string", "enum": ["Oslo"]}

    assert (
        json.loads(client.generate("m", "The capital of France is", raw=True, format=schema).response)
        == "Oslo"
    )
    middle = client.generate("m", "def area(", suffix="):\n    return girth * loft\n")
    assert "girth" in middle.response and middle.prompt_eval_count > 10
    gap = {"input_prefix": "def area(", "input_suffix": "):", "n_predict": 1}
    alone, beside = (
        server.http.post("/infill", json={"model": "m", "input_extra": files, **gap}).json()[
            "tokens_evaluated"
        ]
        for files in ([], [{"filename": "a.py", "text": "girth = 1\n" * 5}])
    )
    assert beside > alone + 20

    def tokens(**fields):
        body = {"model": "m", "content": "🦓<|end_of_text|>", **fields}
        return server.http.post("/tokenize", json=body).json()["tokens"]

    pieces = tokens(with_pieces=True)
    assert [each["id"] for each in pieces] == tokens() != tokens(parse_special=False)
    assert pieces[0]["piece"][0] == 0xF0 and pieces[-1]["piece"] == "<|end_of_text|>"
    first = client.chat("m", QUESTION, logprobs=True, options={"num_predict": 2}).logprobs[0]
    assert first.logprob <= 0 and not first.top_logprobs
    given = {"model": "m", "messages": QUESTION, "max_tokens": 24, "stop_sequences": ["Paris"]}
    message = anthropic_client(server.url).messages.create(**given)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")


@pytest.mark.skipif(not PROGRAM, reason="needs LLAMA_SERVER")
def test_it_computes_a_prompt_whole_that_another_key_has_sent(serve, chat_model):
    command = [PROGRAM, "-m", str(chat_model), "--port", "{port}", "-c", "256", "-t", "1", "--metrics"]
    keys = "api_keys = [{ key = 'a', name = 'a' }, { key = 'b', name = 'b' }]"
    server = serve(f"{talk.LEAN}{keys}{talk.TOY_ONLY}[models.m]\ncommand = {json.dumps(command)}")

    def ask(name):
        body = {"model": "m", "messages": QUESTION, "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body, headers=key(name)).json()["usage"]

    first, again, other = map(ask, "aab")
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in (first, again, other)]
    assert cached[0] == cached[2] == 0 < cached[1]
    arguments = psutil.Process(server.wait_for("model_loaded")["pid"]).cmdline()
    metrics = httpx.get(f"http://127.0.0.1:{arguments[arguments.index('--port') + 1]}/metrics").text
    assert f"\nllamacpp:prompt_tokens_total {3 * first['prompt_tokens'] - cached[1]}\n" in metrics
