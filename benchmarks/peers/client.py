"""One client for every server, kept light because it shares their cores."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

Messages = Sequence[Mapping[str, str]]
CHAT, EMBEDDER, RERANKER, VISION = "chat", "embedder", "reranker", "vision"
"""The names under which every server has the models."""


class BenchmarkError(Exception):
    """A server, or the set-up, did not do what a measurement needs."""


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    sent: float
    arrivals: list[float]
    """When each piece of text came."""

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Client:
    port: int

    def call(self, path: str, body: object = None) -> Any:
        with self._open(path, body) as response:
            return json.load(response)

    def chat(self, messages: Messages, max_tokens: int, **fields: object) -> Answer:
        """Stream a reply, sampled with the same settings on every server unless `fields` says otherwise."""
        pieces, arrivals, tokens, sent = [], [], 0, time.perf_counter()
        for chunk in self.stream(messages, max_tokens, **fields):
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            if text := text_of(chunk):
                pieces.append(text)
                arrivals.append(time.perf_counter())
        return Answer("".join(pieces), tokens, sent, arrivals or [time.perf_counter()])

    def stream(self, messages: Messages, max_tokens: int, **fields: object) -> Iterator[Any]:
        body = {
            "model": CHAT,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0.8,
            "top_p": 0.9,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
        with self._open("/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise BenchmarkError(f"A reply ended in an error: {chunk['error']}")
                    yield chunk

    def embed(self, texts: Sequence[str]) -> int:
        """Return how many vectors came."""
        return len(self.call("/v1/embeddings", {"model": EMBEDDER, "input": texts})["data"])

    @contextmanager
    def _open(self, path: str, body: object) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=900)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise BenchmarkError(f"{path} answered {response.status}: {response.read().decode()}")
                yield response


def text_of(chunk: Any) -> str:
    """Thinking counts as text: it costs the same."""
    delta = chunk["choices"][0]["delta"] if chunk.get("choices") else {}
    return delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning") or ""
