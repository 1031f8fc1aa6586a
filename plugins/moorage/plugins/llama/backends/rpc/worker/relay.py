"""Carries one RPC connection between a client and a child.

A request is a command byte, a 64-bit length and that many bytes. A client waits for each reply before it
sends more. Little else of the protocol is known here.
"""

import asyncio
import struct
from asyncio import StreamReader, StreamWriter
from enum import IntEnum

from moorage.plugins.llama.backends.rpc.worker.cache import StagingFolder
from moorage.sdk import MIB, log


class Request(IntEnum):
    """Of `rpc_cmd` in ggml-rpc.cpp."""

    SET_TENSOR = 6
    SET_TENSOR_HASH = 7
    HELLO = 14
    COMM_INIT = 20


Stream = tuple[StreamReader, StreamWriter]

_LENGTH = struct.Struct("<Q")
_TENSOR_BYTES = 296  # sizeof(rpc_tensor)
_SET_TENSOR_PREFIX = _TENSOR_BYTES + 1 + 8  # then a flag and an offset, then the data
_HASH_REQUEST = struct.Struct(f"<{_TENSOR_BYTES + 8}xQ")  # then an offset, then the hash
_PARTING_SECONDS = 10
_STALL_SECONDS = 600
_MID_REQUEST_SECONDS = 60


async def relay(client: Stream, child: Stream, staging: StagingFolder) -> bool:
    """Relay until either side leaves. The client's first byte, a hello, has already been read.

    Returns whether the child is fit for another client: whether it let this one go when asked to.
    """
    requests = asyncio.create_task(_pass_requests(client[0], child[1], staging))
    replies = asyncio.create_task(_pass_replies(child[0], client[1], staging))
    try:
        await asyncio.wait([requests, replies], return_when=asyncio.FIRST_COMPLETED)
        if replies.done():
            return False
        parted_cleanly = requests.result()
        child[1].write_eof()
        await asyncio.wait_for(replies, _PARTING_SECONDS)
        return parted_cleanly
    except OSError:
        return False
    finally:
        for task in (requests, replies):
            task.cancel()
        await asyncio.gather(requests, replies, return_exceptions=True)


async def _pass_requests(client: StreamReader, child: StreamWriter, staging: StagingFolder) -> bool:
    """Returns whether the client left between requests."""
    command = bytes([Request.HELLO])
    try:
        while command:
            if command[0] == Request.COMM_INIT:
                # It would have the child listen on every interface, whatever address the worker was given.
                log.warning("rpc_request_refused", request="COMM_INIT")
                return False
            await _pass_request(command, client, child, staging)
            command = await client.read(1)
    except asyncio.IncompleteReadError:
        return False
    return True


async def _pass_request(
    command: bytes, client: StreamReader, child: StreamWriter, staging: StagingFolder
) -> None:
    header = await _read(client, _LENGTH.size)
    (length,) = _LENGTH.unpack(header)
    start = await _read(client, min(length, MIB))
    if command[0] == Request.SET_TENSOR_HASH and length == _HASH_REQUEST.size:
        staging.asked_for(*_HASH_REQUEST.unpack(start))
    elif command[0] == Request.SET_TENSOR:
        staging.sending(length - _SET_TENSOR_PREFIX)
    await _send(child, command + header + start)
    for done in range(len(start), length, MIB):
        await _send(child, await _read(client, min(length - done, MIB)))


async def _read(client: StreamReader, size: int) -> bytes:
    """A client may idle between requests for as long as its model is loaded, but not inside one."""
    async with asyncio.timeout(_MID_REQUEST_SECONDS):
        return await client.readexactly(size)


async def _send(child: StreamWriter, data: bytes) -> None:
    child.write(data)
    # While this waits the client is not read, so its leaving would go unseen and a frozen child be kept.
    async with asyncio.timeout(_STALL_SECONDS):
        await child.drain()


async def _pass_replies(child: StreamReader, client: StreamWriter, staging: StagingFolder) -> None:
    while True:
        data = await child.read(MIB)
        if staging.unsettled:
            await asyncio.to_thread(staging.settle)
        if not data:
            return
        client.write(data)
        await client.drain()
