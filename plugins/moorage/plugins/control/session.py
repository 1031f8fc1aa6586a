"""Where `run` sends its turns: to the running server, or to a host of its own."""

import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from moorage.sdk import (
    Caller,
    Chat,
    Event,
    Failed,
    GenerateRequest,
    Host,
    Invocation,
    Message,
    MoorageError,
    Progress,
)

if TYPE_CHECKING:
    import httpx


class Session(Protocol):
    def chat(self, messages: Sequence[Message]) -> AsyncGenerator[Event, None]: ...

    def pull(self) -> AsyncIterator[Progress]: ...


@asynccontextmanager
async def open_session(invocation: Invocation, model: str) -> AsyncIterator[Session]:
    """A server takes no path from a client, so a model that is named by one always runs here."""
    if not _is_path(model):
        async with invocation.server() as client:
            if client is not None:
                yield _Remote(client, model)
                return
        if named := os.environ.get("MOORAGE_HOST"):
            print(f"No Moorage server answers at {named}, so the model runs here.", file=sys.stderr)
    async with invocation.host() as host:
        yield _Local(host, invocation.caller, model)


async def checked(response: "httpx.Response") -> "httpx.Response":
    """Raise the server's refusal as an error of our own."""
    if response.is_error:
        await response.aread()
        try:
            raise MoorageError(response.json()["error"])
        except (ValueError, KeyError):
            raise MoorageError(
                f"The server answered with status {response.status_code}.", "Read its log."
            ) from None
    return response


def _is_path(model: str) -> bool:
    try:
        return model.lower().endswith(".gguf") or Path(model).expanduser().is_file()
    except (OSError, RuntimeError):
        return False


class _Local:
    def __init__(self, host: Host, caller: Caller, model: str) -> None:
        self._host, self._caller, self._model = host, caller, model

    async def chat(self, messages: Sequence[Message]) -> AsyncGenerator[Event, None]:
        request = GenerateRequest(
            model=self._model, input=Chat(messages=tuple(messages)), overflow="truncate"
        )
        with closing(self._host.generate(request, self._caller)) as reply:
            async for event in reply:
                yield event

    def pull(self) -> AsyncIterator[Progress]:
        return self._host.fetch(self._model, self._caller)


class _Remote:
    def __init__(self, client: "httpx.AsyncClient", model: str) -> None:
        self._client, self._model = client, model

    async def chat(self, messages: Sequence[Message]) -> AsyncGenerator[Event, None]:
        turns = [{"role": message.role, "content": message.text} for message in messages]
        async for line in self._lines("/moorage/chat", messages=turns):
            yield msgspec.json.decode(line, type=Event)

    async def pull(self) -> AsyncIterator[Progress]:
        async for line in self._lines("/moorage/pull"):
            step = msgspec.json.decode(line)
            if "status" not in step:
                raise msgspec.convert(step, Failed).error()
            yield msgspec.convert(step, Progress)

    async def _lines(self, path: str, **fields: object) -> AsyncIterator[bytes]:
        async with self._client.stream("POST", path, json={"model": self._model, **fields}) as response:
            rest = b""
            # Not `aiter_lines`, which also splits at the separators that a reply's text may hold.
            async for chunk in (await checked(response)).aiter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line
