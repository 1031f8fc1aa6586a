"""How a command calls Moorage's routes: in the running server, or in a host of its own.

It imports httpx: import it inside the command's `run`.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self, TypeVar

import httpx
import msgspec

from moorage import sdk
from moorage.sdk import Failed, Host, Invocation, MoorageError, Progress

__all__ = ["ApiClient"]

_T = TypeVar("_T")
_ERRORS = {kind.status: kind for kind in (sdk.ForbiddenError, sdk.NotFoundError)}


class ApiClient:
    """Sends JSON through `http`, such as that of `Invocation.server()`. It raises only `MoorageError`."""

    def __init__(self, http: httpx.AsyncClient, host: Host | None = None) -> None:
        self.http = http
        self.host = host
        """The command's own host, or None if a server answers."""

    @classmethod
    @asynccontextmanager
    async def in_process(cls, invocation: Invocation, *plugins: str) -> AsyncIterator[Self]:
        """A client of these plugins' routes, on a host of the command's own and as its local caller."""
        from moorage.sdk.web._in_process import InProcess

        async with invocation.host() as host:
            transport = InProcess(invocation, host, plugins)
            async with httpx.AsyncClient(transport=transport, base_url="http://moorage") as http:
                yield cls(http, host)

    @asynccontextmanager
    async def send(
        self, method: str, path: str, body: object = None, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        """A successful response, its body unread. `options` are httpx's."""
        try:
            options |= {} if body is None else {"content": msgspec.json.encode(body)}
            request = self.http.build_request(method, path, **options)
        except UnicodeEncodeError as error:
            raise sdk.BadRequestError(f"{error.object!a:.200} is not valid UTF-8.", "Correct it.") from error
        try:
            async with aclosing(await self.http.send(request, stream=True)) as response:
                if response.is_error:
                    raise _refusal(response.status_code, await response.aread())
                yield response
        except httpx.TransportError as error:
            cause = f"The server at {self.http.base_url} has stopped answering."
            raise sdk.UnavailableError(cause, "Start it, and try again.") from error

    async def call(self, method: str, path: str, body: object, kind: type[_T], **options: Any) -> _T:
        """The answer, read as a `kind`. An empty one is read as null."""
        async with self.send(method, path, body, **options) as response:
            return _decode(await response.aread() or b"null", kind)

    async def stream(self, path: str, body: object, kind: Any) -> AsyncGenerator[Any, None]:
        """Each line of the answer to a POST, read as a `kind`."""
        async with self.send("POST", path, body) as response:
            rest = b""
            # Not `aiter_lines`, which also splits at the separators that a reply's text may hold.
            async for chunk in response.aiter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield _decode(line, kind)

    async def progress(self, path: str, body: object) -> AsyncGenerator[Progress, None]:
        """The steps of a long task. A line that is `Failed`, or that has an `error`, is raised."""
        async with aclosing(self.stream(path, body, dict[str, Any])) as steps:
            async for step in steps:
                if "error" in step:
                    raise MoorageError(step["error"])
                if "status" not in step:
                    raise msgspec.convert(step, Failed).error()
                yield msgspec.convert(step, Progress)


def _decode(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise MoorageError(f"The server's answer cannot be read: {error}.", "Match its version.") from error


def _refusal(status: int, body: bytes) -> MoorageError:
    try:
        return _ERRORS.get(status, MoorageError)(msgspec.json.decode(body)["error"])
    except (ValueError, LookupError, TypeError):
        return MoorageError(f"The server answered with status {status}.", "Read its log.")
