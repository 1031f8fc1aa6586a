"""Where `run` and `bench` send their requests: to the running server, or to a host of their own."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TypeVar

import httpx
import msgspec
from msgspec import structs

from moorage.plugins.control import wire
from moorage.plugins.control.offer import offer_backend
from moorage.plugins.control.responses import checked
from moorage.sdk import (
    Caller,
    Embeddings,
    Event,
    Failed,
    Host,
    Invocation,
    Options,
    Placement,
    Progress,
    Result,
    UnavailableError,
)
from moorage.sdk.store import Name, Store, save

_T = TypeVar("_T")


class Local:
    def __init__(self, host: Host, caller: Caller) -> None:
        self._host, self._caller = host, caller

    async def chat(self, body: wire.ChatBody) -> AsyncGenerator[Event, None]:
        with closing(self._host.generate(body.request(), self._caller)) as reply:
            async for event in reply:
                yield event

    async def embed(self, body: wire.EmbedBody) -> Embeddings:
        return await self._host.embed(body.request(), self._caller)

    async def load(self, body: wire.LoadBody) -> Result:
        return await self._host.load(body.request(), self._caller)

    async def catalog(self) -> wire.Catalog:
        return await wire.catalog(self._host, self._caller)

    async def describe(self, model: str) -> wire.Description:
        return await wire.describe(self._host, model, self._caller)

    async def plan(self, model: str) -> Placement:
        return (await self._host.plan(model, self._caller)).placement

    def pull(self, model: str) -> AsyncIterator[Progress]:
        return self._host.fetch(model, self._caller)

    def prepare(self, model: str) -> AsyncIterator[Progress]:
        return self._host.prepare(model, self._caller)

    async def save(
        self, name: Name, base: str, system: str | None, options: Options, turns: Sequence[wire.Turn]
    ) -> None:
        model = await self._host.resolve(base, self._caller)
        model = structs.replace(
            model,
            system=model.system if system is None else system,
            options=options.over(model.options),
            messages=tuple(turn.message() for turn in turns),
        )
        async with Store(self._host.config).workspace() as work:
            await asyncio.to_thread(save, work, name, model, local=True)


class Remote:
    """A lost connection is an error of one request, so that a chat can go on once the server is back."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    async def chat(self, body: wire.ChatBody) -> AsyncGenerator[Event, None]:
        async for line in self._lines("/moorage/chat", body):
            yield msgspec.json.decode(line, type=Event)

    async def embed(self, body: wire.EmbedBody) -> Embeddings:
        return await self._ask("/moorage/embed", body, Embeddings)

    async def load(self, body: wire.LoadBody) -> Result:
        return await self._ask("/moorage/load", body, Result)

    async def catalog(self) -> wire.Catalog:
        return await self._ask("/moorage/catalog", None, wire.Catalog)

    async def describe(self, model: str) -> wire.Description:
        return await self._ask("/moorage/show", wire.Named(model=model), wire.Description)

    async def plan(self, model: str) -> Placement:
        return await self._ask("/moorage/plan", wire.Named(model=model), Placement)

    def pull(self, model: str) -> AsyncIterator[Progress]:
        return self._steps("/moorage/pull", model)

    def prepare(self, model: str) -> AsyncIterator[Progress]:
        return self._steps("/moorage/prepare", model)

    async def save(
        self, name: Name, base: str, system: str | None, options: Options, turns: Sequence[wire.Turn]
    ) -> None:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        recipe = {"from": base, "system": system, "parameters": options, "messages": messages}
        await self._ask("/api/create", {"model": str(name), "stream": False, **recipe}, object)

    async def _ask(self, path: str, body: object, kind: type[_T]) -> _T:
        async with self._send(path, body) as response:
            return msgspec.json.decode(await response.aread(), type=kind)

    async def _steps(self, path: str, model: str) -> AsyncIterator[Progress]:
        async for line in self._lines(path, wire.Named(model=model)):
            step = msgspec.json.decode(line)
            if "status" not in step:
                raise msgspec.convert(step, Failed).error()
            yield msgspec.convert(step, Progress)

    async def _lines(self, path: str, body: object) -> AsyncIterator[bytes]:
        async with self._send(path, body) as response:
            rest = b""
            # Not `aiter_lines`, which also splits at the separators that a reply's text may hold.
            async for chunk in response.aiter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line

    @asynccontextmanager
    async def _send(self, path: str, body: object) -> AsyncIterator[httpx.Response]:
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._client.stream(method, path, content=content) as response:
                yield await checked(response)
        except httpx.TransportError as error:
            raise UnavailableError(
                f"The server at {self._client.base_url} has stopped answering.", "Start it, and try again."
            ) from error


Session = Local | Remote


@asynccontextmanager
async def open_session(invocation: Invocation, model: str) -> AsyncIterator[Session]:
    """A server takes no path from a client, so a model that is named by one always runs here."""
    if not _is_path(model):
        async with invocation.server() as client:
            if client is not None:
                yield Remote(client)
                return
        if named := os.environ.get("MOORAGE_HOST"):
            print(f"No Moorage server answers at {named}, so the model runs here.", file=sys.stderr)
    async with invocation.host() as host:
        await offer_backend(host)
        yield Local(host, invocation.caller)


def _is_path(model: str) -> bool:
    try:
        return model.lower().endswith(".gguf") or Path(model).expanduser().is_file()
    except (OSError, RuntimeError):
        return False
