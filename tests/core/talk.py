"""Talks to a server in the neutral stream of `/moorage/chat`."""

import json
from contextlib import contextmanager

from moorage.sdk.testing import wait_until

LEAN = "[server]\nspare_child = false\n"
TOY_ONLY = '\n[plugins]\ndisable = ["llama", "cuda", "rocm", "rpc"]\n'
"""Spares each test the real engine's validation."""


def body(model, *texts):
    roles = ["user", "assistant"] * len(texts)
    return {
        "model": model,
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)],
    }


@contextmanager
def streaming(server, model, *texts, headers=None):
    with server.http.stream("POST", "/moorage/chat", json=body(model, *texts), headers=headers) as response:
        yield (json.loads(line) for line in response.iter_lines())


def chat(server, model, *texts, headers=None):
    with streaming(server, model, *texts, headers=headers) as events:
        return list(events)


def until(events, kind):
    return next(event for event in events if event["type"] == kind)


def text_of(events):
    return "".join(event["text"] for event in events if event["type"] == "text")


def status(server, headers=None):
    return server.http.get("/moorage/status", headers=headers).json()


def loaded(server):
    return {model["name"]: model for model in status(server)["models"]}


def wait_for_requests(server, count, headers=None):
    wait_until(lambda: len(status(server, headers)["requests"]) == count)


def problem_codes(server):
    return {problem["code"] for problem in server.http.get("/health").json()["problems"]}
