"""How a command reaches the models: through its own host, or a running server that has another store."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping
from functools import partial
from pathlib import Path

import httpx
import msgspec

from moorage.plugins.sources.library import upkeep
from moorage.plugins.sources.library.cards import Card, FullCard
from moorage.plugins.sources.library.finding import unreadable_folders
from moorage.plugins.sources.library.model_spec import ModelSpec
from moorage.sdk import MIB, Caller, Invocation, MoorageError, Progress, reporting
from moorage.sdk.client import ApiClient
from moorage.sdk.store import Name, StoreReader, hash_file


class _Listing(msgspec.Struct):
    models: list[Card]


@contextlib.asynccontextmanager
async def open_library(invocation: Invocation, *, local: bool = False) -> AsyncIterator["Library"]:
    """A server with the same store is left out of it: the store is safe to share, and has no `pull_hosts`."""
    ours = StoreReader.own(invocation.config).identity()
    async with invocation.server() as server:
        if server and not local and await _store_of(server) not in (None, ours):
            print(f"Using the models of the server at {server.base_url}", file=sys.stderr)
            yield Library(ApiClient(server), invocation.caller)
        else:
            async with ApiClient.in_process(invocation, "library") as client:
                yield Library(client, invocation.caller, server)


async def _store_of(server: httpx.AsyncClient) -> object:
    try:
        return (await server.get("/moorage/store", timeout=10)).json()["id"]
    except (httpx.HTTPError, ValueError, KeyError, TypeError):
        return None


class Library:
    def __init__(self, client: ApiClient, caller: Caller, sharer: httpx.AsyncClient | None = None) -> None:
        """`sharer` is a running server that may have the same store."""
        self._client, self._caller, self._sharer = client, caller, sharer

    async def cards(self) -> list[Card]:
        if host := self._client.host:
            for folder, reason in unreadable_folders(host.config).items():
                print(f"warning: The models in {folder} cannot be listed: {reason}.", file=sys.stderr)
        return (await self._client.call("GET", "/moorage/models", None, _Listing)).models

    async def card(self, reference: str) -> FullCard:
        return await self._client.call("GET", "/moorage/models", None, FullCard, params={"name": reference})

    def pull(self, reference: str) -> AsyncIterator[Progress]:
        return self._follow("/api/pull", {"model": reference})

    def create(self, name: Name, spec: ModelSpec) -> AsyncIterator[Progress]:
        """Here, files are used where they are. A server must be sent them."""
        if host := self._client.host:
            return reporting(partial(upkeep.create, host, self._caller, name, spec))
        return self._send(name, spec)

    async def copy(self, source: str, target: Name) -> str | None:
        """Return any warning."""
        body = {"source": source, "destination": str(target)}
        async with self._client.send("POST", "/api/copy", body) as response:
            warning: str | None = response.headers.get("X-Moorage-Warning")
            return warning

    async def remove(self, reference: str) -> str:
        body = {"model": reference, "translation": True}
        answer = await self._client.call("DELETE", "/api/delete", body, Progress)
        if self._sharer:  # the disk is not freed while a runner has the file open
            with contextlib.suppress(httpx.HTTPError):
                await self._sharer.post("/moorage/unload", json={"model": reference}, timeout=10)
        return answer.status

    async def _send(self, name: Name, spec: ModelSpec) -> AsyncIterator[Progress]:
        for warning in spec.warnings:
            yield Progress(status=f"warning: {warning}")
        yield Progress(status="sending files to the server")
        body = {
            "model": str(name),
            "from": spec.base,
            "files": await self._upload(spec.files),
            "adapters": await self._upload(spec.adapters),
            "draft_files": await self._upload(spec.draft),
            "template": spec.template,
            "renderer": spec.renderer,
            "system": spec.system,
            "license": spec.licenses,
            "parameters": spec.options,
            "messages": spec.messages,
            "quantize": spec.quantization,
        }
        async for step in self._follow("/api/create", body):
            yield step

    async def _upload(self, files: Mapping[str, Path]) -> dict[str, str]:
        digests = {file: await hash_file(path) for file, path in files.items()}
        for file, digest in digests.items():
            if (await self._client.http.head(f"/api/blobs/{digest}")).status_code != 200:
                await self._client.call(
                    "POST", f"/api/blobs/{digest}", None, object, content=_read(files[file])
                )
        return digests

    async def _follow(self, path: str, body: object) -> AsyncIterator[Progress]:
        async with contextlib.aclosing(self._client.progress(path, body)) as steps:
            async for step in steps:
                if step.status == "success":
                    return
                yield step
        raise MoorageError("The server stopped before it had finished.", "See its log, and try again.")


async def _read(path: Path) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        while block := await asyncio.to_thread(file.read, MIB):
            yield block
