"""Where `run` and `bench` send their requests: to the running server, or to a host of their own."""

import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from moorage.plugins.control import wire
from moorage.plugins.control.offer import offer_backend
from moorage.sdk import Embeddings, Event, Invocation, Options, Placement, Progress, Result
from moorage.sdk.client import ApiClient
from moorage.sdk.store import Name


class Session:
    """A lost connection is an error of one request, so that a chat can go on once the server is back."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self.has_server = client.host is None

    def chat(self, body: wire.ChatBody) -> AsyncGenerator[Event, None]:
        return self._client.stream("/moorage/chat", body, Event)

    async def embed(self, body: wire.EmbedBody) -> Embeddings:
        return await self._client.call("POST", "/moorage/embed", body, Embeddings)

    async def load(self, body: wire.LoadBody) -> Result:
        return await self._client.call("POST", "/moorage/load", body, Result)

    async def catalog(self) -> wire.Catalog:
        return await self._client.call("GET", "/moorage/catalog", None, wire.Catalog)

    async def describe(self, model: str) -> wire.Description:
        return await self._client.call("POST", "/moorage/show", {"model": model}, wire.Description)

    async def plan(self, model: str) -> Placement:
        return await self._client.call("POST", "/moorage/plan", {"model": model}, Placement)

    def pull(self, model: str) -> AsyncIterator[Progress]:
        return self._client.progress("/moorage/pull", {"model": model})

    def prepare(self, model: str) -> AsyncIterator[Progress]:
        return self._client.progress("/moorage/prepare", {"model": model})

    async def save(
        self, name: Name, base: str, system: str | None, options: Options, turns: Sequence[wire.ChatMessage]
    ) -> None:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        spec = {"from": base, "system": system, "parameters": options, "messages": messages}
        await self._client.call("POST", "/api/create", {"model": str(name), "stream": False, **spec}, object)


@asynccontextmanager
async def open_session(invocation: Invocation, model: str) -> AsyncIterator[Session]:
    """A server takes no path from a client, so a model that is named by one always runs here."""
    if not _is_path(model):
        async with invocation.server() as http:
            if http is not None:
                yield Session(ApiClient(http))
                return
        if named := os.environ.get("MOORAGE_HOST"):
            print(f"No Moorage server answers at {named}, so the model runs here.", file=sys.stderr)
    async with ApiClient.in_process(invocation, "control", "library") as client:
        assert client.host
        await offer_backend(client.host)
        yield Session(client)


def _is_path(model: str) -> bool:
    try:
        return model.lower().endswith(".gguf") or Path(model).expanduser().is_file()
    except (OSError, RuntimeError):
        return False
