"""Moorage as a worker of a router that is not its own."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.packages import python_with

VLLM_ROUTER = [*python_with("vllm-router==0.1.17"), "-m", "vllm_router.launch_router"]
HELLO = [{"role": "user", "content": "What is the capital of France?"}]


def gauges(server):
    """Running, waiting and the KV cache's share. The gateway reads only one series of each."""
    families = {each.name: each for each in text_string_to_metric_families(server.http.get("/metrics").text)}
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    [running], [waiting], [share] = (families[f"vllm:{name}"].samples for name in names)
    return running.value, waiting.value, share.value


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    table = f"source = '{chat_model}'\ncontext = 1024\nthreads = 1\nparallel = 2"
    with LiveServer(
        f"{talk.LEAN}strict_requests = true\n[models.m]\n{table}", tmp_path_factory.mktemp("home")
    ) as live:
        yield live


def test_the_gateways_gauges_follow_the_engine(server):
    """Two of the prompts do not fit in the context together, and the third request has no slot."""
    assert gauges(server) == (0, 0, 0)
    with ExitStack() as streams:
        for word in ("one", "two", "three"):
            body = {"model": "m", "prompt": f" {word}" * 520, "temperature": 0, "stream": True}
            connection = streams.enter_context(
                socket.create_connection(("127.0.0.1", server.http.base_url.port))
            )
            data = json.dumps(body)
            head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
            connection.sendall(f"{head}\r\n\r\n{data}".encode())
        wait_until(lambda: (now := gauges(server))[:2] == (1, 2) and 520 / 1024 <= now[2] < 1)
    wait_until(lambda: gauges(server) == (0, 0, 0))  # though the prompt stays cached


def test_a_router_gets_a_prompts_tokens_and_earns_no_warning_by_what_it_fills_in(server):
    def post(path, **body):
        return server.http.post(path, json={"model": "m", **body})

    reply = post(
        "/v1/chat/completions", messages=HELLO, max_tokens=1, ignore_eos=False, stream_reasoning=True
    )
    tokens = post("/tokenize", messages=HELLO, continue_final_message=False).json()["tokens"]
    assert len(tokens) == reply.json()["usage"]["prompt_tokens"]
    assert post("/tokenize", prompt="a boat").json() == post("/tokenize", content="a boat").json()
    assert "ignore_eos" in post("/v1/completions", prompt="a", ignore_eos=True).json()["error"]["message"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


@contextmanager
def router(workers, policy):
    """Gives its URL, once it is ready."""
    port = free_port()
    options = {
        "host": "127.0.0.1",
        "port": port,
        "prometheus-host": "127.0.0.1",
        "prometheus-port": free_port(),
        "policy": policy,
        "health-check-endpoint": "/ready",
        "worker-startup-check-interval": 1,
        "log-level": "warning",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    with subprocess.Popen(
        [*VLLM_ROUTER, *flags, "--worker-urls", *(each.url for each in workers)]
    ) as process:
        try:
            wait_until(is_ready)
            yield url
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["round_robin", "cache_aware"])
def test_vllm_router_serves_from_two_servers_and_outlives_one(serve, chat_model, embedding_model, policy):
    config = f"""{talk.LEAN}strict_requests = true\n[defaults]\nthreads = 1\n[models]
chat = {{ source = '{chat_model}', context = 1024, preload = true }}
embedder.source = '{embedding_model}'"""
    workers = [serve(config), serve(config)]
    with (
        router(workers, policy) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):

        def chat(**more):
            return client.chat.completions.create(
                model="chat", messages=HELLO, temperature=0, max_tokens=12, **more
            )

        assert "chat" in [model.id for model in client.models.list()]
        answer = chat().choices[0].message.content
        *chunks, last = chat(stream=True, stream_options={"include_usage": True})
        assert "Paris" in answer == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert last.usage.completion_tokens
        assert (
            "Paris"
            in client.responses.create(
                model="chat", input=HELLO, temperature=0, max_output_tokens=16
            ).output_text
        )
        assert (
            client.completions.create(model="chat", prompt="1, 2, 3,", temperature=0, max_tokens=2)
            .choices[0]
            .text
            == " 4"
        )
        assert len(client.embeddings.create(model="embedder", input=["a", "b"]).data) == 2
        with pytest.raises(openai.NotFoundError, match="not found"):
            client.chat.completions.create(model="absent", messages=HELLO)
        assert [talk.status(worker)["warnings"] for worker in workers] == [[], []]

        with ThreadPoolExecutor(4) as pool:
            replies = [pool.submit(chat) for _ in range(16)]
            replies[3].result()
            max(workers, key=lambda each: len(each.log("request_ended"))).stop()
        assert {reply.result().choices[0].message.content for reply in replies} == {answer}
        assert all(worker.log("request_ended") for worker in workers)
