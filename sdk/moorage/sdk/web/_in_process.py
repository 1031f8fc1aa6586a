"""Answers a command's requests without a server, by calling the routes' handlers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import cache, partial

import httpx
from starlette.requests import Request
from starlette.types import Message

from moorage.sdk import Host, Invocation, NotFoundError
from moorage.sdk.web._streams import Stream


class InProcess(httpx.AsyncBaseTransport):
    """A handler runs in the command's own task, so Ctrl-C cancels it and its errors arrive unchanged."""

    def __init__(self, invocation: Invocation, host: Host, plugins: Sequence[str]) -> None:
        self._caller, self._plugins = invocation.caller, plugins
        self._routes_of = cache(partial(invocation.routes, host))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        method, path = request.method, request.url.path
        routes = (route for plugin in self._plugins for route in self._routes_of(plugin))
        if (route := next((r for r in routes if r.path == path and method in r.methods), None)) is None:
            raise NotFoundError(f"No plugin serves {method} {path}.", "See `moorage plugin list`.")
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": await request.aread()})
        scope = {"type": "http", "method": method, "path": path, "query_string": request.url.query}
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        given = Request(scope | {"headers": headers, "state": {"caller": self._caller}}, received.get)
        response = await route.handler(given)
        body = _Body(response) if isinstance(response, Stream) else httpx.ByteStream(bytes(response.body))
        return httpx.Response(response.status_code, headers=response.raw_headers, stream=body)


class _Body(httpx.AsyncByteStream):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._stream.chunks

    async def aclose(self) -> None:
        await self._stream.chunks.aclose()
        if self._stream.on_close:
            self._stream.on_close()
