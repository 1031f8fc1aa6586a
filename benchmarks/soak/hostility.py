"""Requests that meet a hostile upstream or a wayward plugin, and prompts that press on the limit of RAM."""

import asyncio
import random

import httpx

from benchmarks.soak.dialects import ViolationError, is_error
from tests.core import talk

_UPSTREAM_ENDINGS = {
    "flood": "sent too much",
    "endless": "on on",
    "unbroken": "sent too much",
    "verbose": "sent too much",
    "lingering": "Whole",
    "lingering undone": "Whole",
}
_PLUGIN_FAULT = "failed in moorage_wrap_request"
_PLUGIN_ENDINGS = {
    "hang first": _PLUGIN_FAULT,
    "hang midway": _PLUGIN_FAULT,
    "exit": _PLUGIN_FAULT,
    "exit in a task": _PLUGIN_FAULT,
    "hang last": "finish_reason",
}


async def meet_hostile_upstream(client: httpx.AsyncClient, model: str, chance: random.Random) -> str:
    kind = chance.choice([*_UPSTREAM_ENDINGS, "pinging", "unread"])
    if kind in _UPSTREAM_ENDINGS:
        limit = {"max_tokens": 16} if kind == "endless" else {}
        await _expect(client, talk.body(model, f"hostile {kind}") | limit, _UPSTREAM_ENDINGS[kind])
    else:  # the client reads nothing for a while, and leaves
        body = talk.body(model, "hostile pinging" if kind == "pinging" else "hostile flood") | {
            "stream": True
        }
        async with client.stream("POST", "/v1/chat/completions", json=body):
            await asyncio.sleep(3)
    return "hostile answers"


async def meet_wayward_plugin(client: httpx.AsyncClient, model: str, chance: random.Random) -> str:
    order = chance.choice(list(_PLUGIN_ENDINGS))
    await _expect(client, talk.body(model, f"wayward: {order}"), _PLUGIN_ENDINGS[order])
    return "plugin hangs and exits"


async def fill_cache(client: httpx.AsyncClient, model: str, chance: random.Random) -> str:
    """A new prompt, whose cached state takes 25 MiB."""
    body = {"model": model, "prompt": [chance.randrange(300, 500) for _ in range(200)], "max_tokens": 1}
    response = await client.post("/v1/completions", json=body)
    return "errors" if is_error(response, response.json()) else "prefixes of 25 MiB"


async def _expect(client: httpx.AsyncClient, body: dict[str, object], words: str) -> None:
    response = await client.post("/v1/chat/completions", json=body)
    if words not in response.text and not is_error(response, response.json()):
        raise ViolationError(f"{body} did not end with {words!r}: {response.text[:300]}")
