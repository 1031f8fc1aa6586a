"""Reads the other program's answers in bounded memory and linear time."""

from collections.abc import AsyncGenerator, AsyncIterator

from moorage.sdk import MIB, format_bytes

_LONGEST_LINE = 8 * MIB


class OversizedError(ValueError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is over {format_bytes(limit)}")


async def read_whole(chunks: AsyncIterator[bytes], limit: int) -> bytearray:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > limit:
            raise OversizedError("its body", limit)
    return body


async def server_sent_data(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Each event's data, up to `[DONE]`. httpx's own lines also end at separators that a reply may hold."""
    begun = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            field, _, data = (bytes(begun) + end).partition(b":")
            begun.clear()
            if field == b"data" and (data := data.strip()):
                if data == b"[DONE]":
                    return
                yield data
        begun += rest
        if len(begun) > _LONGEST_LINE:
            raise OversizedError("a line of its stream", _LONGEST_LINE)
