"""How a command reaches the models: directly, or through a running server that has another store."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from moorage.plugins.sources.library import upkeep
from moorage.plugins.sources.library.cards import Card, FullCard, cards_of
from moorage.plugins.sources.library.finding import unreadable_folders
from moorage.plugins.sources.library.recipes import Recipe
from moorage.sdk import MIB, Caller, Host, Invocation, MoorageError, Progress, reporting
from moorage.sdk.store import Name, StoreReader, hash_file

_T = TypeVar("_T")


class _Listing(msgspec.Struct):
    models: list[Card]


@contextlib.asynccontextmanager
async def open_library(invocation: Invocation, *, local: bool = False) -> AsyncIterator["Direct | Served"]:
    """A server with the same store is left out of it: the store is safe to share, and has no `pull_hosts`."""
    ours = StoreReader.own(invocation.config).identity()
    async with invocation.server() as server:
        if server and not local and await _store_of(server) not in (None, ours):
            print(f"Using the models of the server at {server.base_url}", file=sys.stderr)
            yield Served(server)
        else:
            async with invocation.host() as host:
                yield Direct(host, invocation.caller, server)


async def _store_of(server: httpx.AsyncClient) -> object:
    try:
        return (await server.get("/moorage/store", timeout=10)).json()["id"]
    except (httpx.HTTPError, ValueError, KeyError, TypeError):
        return None


class Direct:
    def __init__(self, host: Host, caller: Caller, server: httpx.AsyncClient | None) -> None:
        self._host, self._caller, self._server = host, caller, server

    async def cards(self) -> list[Card]:
        for folder, reason in unreadable_folders(self._host.config).items():
            print(f"warning: The models in {folder} cannot be listed: {reason}.", file=sys.stderr)
        return await cards_of(self._host, self._caller)

    async def card(self, reference: str) -> FullCard:
        return FullCard.of(
            await self._host.resolve(reference, self._caller), StoreReader.own(self._host.config)
        )

    def pull(self, reference: str) -> AsyncIterator[Progress]:
        return self._host.fetch(reference, self._caller)

    def create(self, name: Name, recipe: Recipe) -> AsyncIterator[Progress]:
        return reporting(partial(upkeep.create, self._host, self._caller, name, recipe))

    async def copy(self, source: str, target: Name) -> None:
        await upkeep.copy(self._host, self._caller, source, target)

    async def remove(self, reference: str) -> str:
        done = await upkeep.remove(self._host, self._caller, reference)
        if self._server:  # the disk is not freed while a runner has the file open
            with contextlib.suppress(httpx.HTTPError):
                await self._server.post("/moorage/unload", json={"model": reference}, timeout=10)
        return done


class Served:
    def __init__(self, server: httpx.AsyncClient) -> None:
        self._server = server

    async def cards(self) -> list[Card]:
        return _decode(await self._call("GET", "/moorage/models"), _Listing).models

    async def card(self, reference: str) -> FullCard:
        return _decode(await self._call("GET", "/moorage/models", params={"name": reference}), FullCard)

    def pull(self, reference: str) -> AsyncIterator[Progress]:
        return self._follow("/api/pull", {"model": reference})

    async def create(self, name: Name, recipe: Recipe) -> AsyncIterator[Progress]:
        for warning in recipe.warnings:
            yield Progress(status=f"warning: {warning}")
        yield Progress(status="sending files to the server")
        body = {
            "model": str(name),
            "from": recipe.base,
            "files": await self._upload(recipe.files),
            "adapters": await self._upload(recipe.adapters),
            "draft_files": await self._upload(recipe.draft),
            "template": recipe.template,
            "renderer": recipe.renderer,
            "system": recipe.system,
            "license": recipe.licenses,
            "parameters": recipe.options,
            "messages": recipe.turns,
            "quantize": recipe.quantization,
        }
        async for step in self._follow("/api/create", msgspec.to_builtins(body)):
            yield step

    async def copy(self, source: str, target: Name) -> None:
        await self._call("POST", "/api/copy", json={"source": source, "destination": str(target)})

    async def remove(self, reference: str) -> str:
        answer = await self._call("DELETE", "/api/delete", json={"model": reference, "translation": True})
        return _decode(answer, Progress).status if answer else f"Removed {reference}"

    async def _upload(self, files: Mapping[str, Path]) -> dict[str, str]:
        digests = {file: await hash_file(path) for file, path in files.items()}
        for file, digest in digests.items():
            if (await self._server.head(f"/api/blobs/{digest}")).status_code != 200:
                await self._call("POST", f"/api/blobs/{digest}", content=_read(files[file]))
        return digests

    async def _call(self, method: str, path: str, **arguments: Any) -> bytes:
        response = await self._server.request(method, path, timeout=None, **arguments)
        if response.is_error:
            raise _failure(response.content)
        return response.content

    async def _follow(self, path: str, body: object) -> AsyncIterator[Progress]:
        async with self._server.stream("POST", path, json=body, timeout=None) as response:
            async for line in response.aiter_lines():
                if response.is_error or line.startswith('{"error"'):
                    raise _failure(line.encode())
                if (step := _decode(line.encode(), Progress)).status == "success":
                    return
                yield step
        raise MoorageError("The server stopped before it had finished.", "See its log, and try again.")


async def _read(path: Path) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        while block := await asyncio.to_thread(file.read, MIB):
            yield block


def _decode(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise MoorageError(f"The server's answer cannot be read: {error}.", "Match its version.") from error


def _failure(body: bytes) -> MoorageError:
    return MoorageError(str(_decode(body, dict[str, Any]).get("error")))
