"""Streamed responses: newline-delimited JSON, and server-sent events."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moorage.sdk import MoorageError, log
from moorage.sdk.web._disconnects import while_connected

NDJSON = "application/x-ndjson"
"""The media type of a stream of `json_line` chunks."""
SSE = "text/event-stream"
"""The media type of a stream of server-sent events."""

_encode = msgspec.json.Encoder().encode
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_line(value: object) -> bytes:
    """One line of newline-delimited JSON."""
    return _encode(value) + b"\n"


def sse_data(value: object) -> bytes:
    """An unnamed server-sent event, whose data is `value` as JSON."""
    return b"data: %b\n\n" % _encode(value)


def sse_event(kind: str, **fields: object) -> bytes:
    """A named event, whose data repeats the name as its `type`."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), _encode({"type": kind, **fields}))


def sse_comment(text: str) -> bytes:
    """A line that clients skip, and that a person with curl can read."""
    return b": %b\n\n" % " ".join(text.split()).encode()


class Stream(Response):
    """Sends each chunk as it comes, and stops `chunks` when the client leaves.

    It never just ends: if `chunks` raises, the last thing sent is `failure` of that error.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        media_type: str,
        failure: Callable[[MoorageError], bytes],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({**_UNBUFFERED, **(headers or {})})
        self.on_close: Callable[[], object] | None = None
        """Called when the response is over, however it ended."""
        self.chunks = chunks
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._send(send))
        finally:
            if self.on_close is not None:
                self.on_close()

    async def _send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        last = b""
        try:
            async with aclosing(self.chunks) as chunks:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except MoorageError as error:
            last = self._failure(error)
        except Exception:
            log.exception("stream_failed")
            last = self._failure(MoorageError("The server failed while replying.", "Its log has the cause."))
        await send({"type": "http.response.body", "body": last, "more_body": False})
