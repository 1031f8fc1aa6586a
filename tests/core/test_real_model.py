"""What users meet when things go wrong, with the real engine, model and clients."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest

from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.rig import Card
from tests.core import talk

ESSAY = [{"role": "user", "content": "Write a long essay about the sea."}]


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    config = f"""
[models.smol]
source = "{chat_model}"
context = 256
threads = 1
[models.growing]
source = "{chat_model}"
threads = 1
"""
    with LiveServer(config, tmp_path_factory.mktemp("home")) as server:
        yield server


def ask(server, model, prompt, **options):
    options = {"temperature": 0, "num_predict": 8, **options}
    return ollama.Client(server.url).generate(model, prompt, options=options)


@pytest.mark.parametrize("client", ["ollama", "openai"])
def test_a_killed_runner_raises_in_the_client_and_the_next_request_works(server, client):
    if client == "ollama":
        stream, error = ollama.Client(server.url).chat("smol", ESSAY, stream=True), ollama.ResponseError
    else:
        completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        stream, error = completions.create(model="smol", messages=ESSAY, stream=True), openai.APIError
    next(stream)
    os.kill(talk.loaded(server)["smol"]["pid"], signal.SIGKILL)
    with pytest.raises(error, match="crashed"):
        list(stream)
    assert "Paris" in ask(server, "smol", "What is the capital of France?").response


def test_requests_that_each_fit_the_context_all_finish_when_together_they_do_not(server):
    prompts = [f"{word} " * 90 + "Go on." for word in ("red", "green", "blue", "white")]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda prompt: ask(server, "smol", prompt), prompts))
    assert sum(reply.prompt_eval_count for reply in replies) > 256
    assert all(reply.done and reply.response for reply in replies)


def test_a_long_prompt_grows_the_context_and_keeps_the_weights(server):
    ask(server, "growing", "Hello", num_ctx=256)
    pid = talk.loaded(server)["growing"]["pid"]
    reply = ask(server, "growing", "sea " * 250 + "\nWhat is the capital of France?")
    after = talk.loaded(server)["growing"]
    assert reply.prompt_eval_count > 256
    assert (after["pid"], after["placement"]["context"]) == (pid, 512)


def test_one_clients_num_gpu_does_not_keep_the_next_off_a_simulated_gpu(serve, rig, chat_model):
    rig.plug(Card())
    rig.add_backend()
    model = f'[models.smol]\nsource = "{chat_model}"\ncontext = 256\nthreads = 1\n'
    server = serve(talk.LEAN + model + rig.config, rig.environment)
    replies = [
        server.http.post("/api/generate", json={"model": "smol", "options": options})
        for options in ({"num_gpu": 0}, {}, {"num_gpu": 0})
    ]
    assert [reply.headers["X-Moorage-Placement"] for reply in replies] == ["0/31", "31/31", "31/31"]
    assert "num_gpu had kept layers off" in replies[1].headers["X-Moorage-Warning"]
