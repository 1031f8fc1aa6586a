"""One request in each dialect, read strictly: a reply, a well-formed error, or a `ViolationError`."""

import base64
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx

from tests.engine.test_vision import picture

Event = dict[str, Any]
_TOKENS = 16


class ViolationError(Exception):
    pass


@dataclass(frozen=True)
class Dialect:
    path: str
    limit: Event
    text: Callable[[Event], str]
    is_last: Callable[[Event], bool]


DIALECTS = {
    "ollama": Dialect(
        "/api/chat",
        {"options": {"num_predict": _TOKENS}},
        lambda event: event.get("message", {}).get("content", ""),
        lambda event: event.get("done", False),
    ),
    "openai": Dialect(
        "/v1/chat/completions",
        {"max_tokens": _TOKENS},
        lambda event: "".join(
            (c.get("delta") or c.get("message") or {}).get("content") or "" for c in event["choices"]
        ),
        lambda event: any(choice["finish_reason"] for choice in event["choices"]),
    ),
    "anthropic": Dialect(
        "/v1/messages",
        {"max_tokens": _TOKENS},
        lambda event: "".join(
            part.get("text", "") for part in event.get("content") or [event.get("delta", {})]
        ),
        lambda event: event["type"] in ("message_stop", "message"),
    ),
}


async def chat(
    client: httpx.AsyncClient, dialect: Dialect, model: str, prompt: str, *, stream: bool
) -> str | None:
    """The reply's text, or None for an error."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "stream": stream,
        **dialect.limit,
    }
    response = await client.post(dialect.path, json=body)
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    events = [json.loads(line) for line in lines if line.startswith("{")]
    endings = [event for event in events if event.get("error") or dialect.is_last(event)]
    if not events or endings != events[-1:]:
        raise ViolationError(
            f"{dialect.path} did not end with exactly one terminal event: {response.text[-300:]!r}"
        )
    return None if is_error(response, events[-1]) else "".join(map(dialect.text, events))


async def embed(client: httpx.AsyncClient, model: str, text: str) -> list[float] | None:
    response = await client.post("/v1/embeddings", json={"model": model, "input": text})
    if is_error(response, response.json()):
        return None
    vector: list[float] = response.json()["data"][0]["embedding"]
    if not math.isclose(math.hypot(*vector), 1, abs_tol=1e-3):
        raise ViolationError("An embedding is not a unit vector.")
    return vector


async def embed_poison(client: httpx.AsyncClient, model: str, texts: list[str]) -> str:
    """The last text is one that the model gives NaN for."""
    response = await client.post("/v1/embeddings", json={"model": model, "input": texts})
    if f"no usable numbers for input {len(texts) - 1}." in response.text:
        return "poisoned inputs refused"
    if is_error(response, response.json()):
        return "errors"
    raise ViolationError("A poisoned input got an embedding.")


async def show_images(client: httpx.AsyncClient, model: str, chance: random.Random, *, flood: bool) -> str:
    """One new image, or more of them than the context can hold."""
    colours = [tuple(chance.randbytes(3)) for _ in range(32 if flood else 1)]
    images = [base64.b64encode(picture(colour, (64, 64), "JPEG").data).decode() for colour in colours]
    body = {"model": model, "prompt": "What?", "images": images, "stream": False, **DIALECTS["ollama"].limit}
    response = await client.post("/api/generate", json=body)
    if flood and response.status_code == 400 and "With its images" in response.text:
        return "image floods refused"
    if is_error(response, response.json()):
        return "errors"
    if flood:
        raise ViolationError("A flood of images was answered.")
    return "replies about an image"


def is_error(response: httpx.Response, last: Event) -> bool:
    """The only errors that a soak should meet are a killed runner and a server that is busy."""
    if not last.get("error") and response.is_success:
        return False
    if response.status_code != 503 and not any(
        word in str(last) for word in ("crashed", "by signal 9", "could not be loaded")
    ):
        raise ViolationError(f"An error with no injected cause: {response.status_code} {last}")
    return True
