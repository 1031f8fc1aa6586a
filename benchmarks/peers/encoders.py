"""Workloads for the models that read a whole input at once: an embedder, a reranker and a vision tower."""

import base64
import io
import random
import time
from collections.abc import Callable

from PIL import Image

from benchmarks.peers.client import EMBEDDER, RERANKER, VISION
from benchmarks.peers.prose import Prose
from benchmarks.peers.servers import Server
from benchmarks.peers.workloads import Workload

_Run = Callable[[Server, Prose], float]


def _embed(requests: int, count: int, text: Callable[[Prose], str]) -> _Run:
    def run(server: Server, prose: Prose) -> float:
        client = server.client_for(EMBEDDER)
        batches = [[text(prose) for _ in range(count)] for _ in range(requests)]
        started = time.perf_counter()
        return sum(map(client.embed, batches)) / (time.perf_counter() - started)

    return run


def _rerank(server: Server, prose: Prose) -> float:
    client, documents = server.client_for(RERANKER), [prose.paragraph() for _ in range(32)]
    body, started = (
        {"model": RERANKER, "query": prose.question(), "documents": documents},
        time.perf_counter(),
    )
    return len(client.call("/v1/rerank", body)["results"]) / (time.perf_counter() - started)


def _image(width: int, height: int) -> _Run:
    def run(server: Server, prose: Prose) -> float:
        client, colours = server.client_for(VISION), random.Random(prose.passage(30)).randbytes(3 * 32 * 32)
        picture = Image.frombytes("RGB", (32, 32), colours).resize((width, height))
        picture.save(file := io.BytesIO(), "jpeg")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What is this?"},
        ]
        body = {"model": VISION, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        started = time.perf_counter()
        client.call("/v1/chat/completions", body)
        return 1000 * (time.perf_counter() - started)

    return run


ENCODER_WORKLOADS = tuple(
    Workload(key, title, unit, run, 2.0, warms_up=True, model=model)
    for key, title, unit, run, model in (
        ("query", "one short text at a time", "embeddings/s", _embed(32, 1, Prose.sentence), EMBEDDER),
        ("embed", "128 short texts", "embeddings/s", _embed(1, 128, Prose.sentence), EMBEDDER),
        ("passages", "16 long passages", "embeddings/s", _embed(1, 16, lambda p: p.passage(350)), EMBEDDER),
        ("rerank", "32 paragraphs, reranked", "documents/s", _rerank, RERANKER),
        ("image", "first token after a small image", "ms", _image(320, 240), VISION),
        ("photo", "first token after a large image", "ms", _image(4032, 3024), VISION),
    )
)
