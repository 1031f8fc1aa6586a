"""/api/blobs: files that a client sends ahead of /api/create."""

import asyncio
import hashlib
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from moorage.sdk import MIB, BadRequestError, Host
from moorage.sdk.store import Store, StoreReader


async def has_blob(host: Host, request: Request) -> Response:
    return Response(status_code=200 if StoreReader.own(host.config).holds(_digest(request)) else 404)


async def upload_blob(host: Host, request: Request) -> Response:
    store, digest = Store(host.config), _digest(request)
    try:
        if store.holds(digest):
            # An answer that comes early reaches most clients as a broken pipe.
            async for _ in request.stream():
                pass
            return Response(status_code=200)
        async with store.workspace() as work:
            announced = request.headers.get("Content-Length", "")
            store.require_room(int(announced) if announced.isdecimal() else 0)
            path = work.scratch()
            if (found := await _receive(request, path)) != digest:
                raise BadRequestError(f"The upload's digest is {found}, not {digest}.", "Send it again.")
            await asyncio.to_thread(work.move_in, path, digest)
    except ClientDisconnect as error:
        raise BadRequestError("The upload was cut off.", "Send it again.") from error
    return Response(status_code=201)


def _digest(request: Request) -> str:
    return str(request.path_params["digest"]).lower().replace("sha256-", "sha256:")


async def _receive(request: Request, path: Path) -> str:
    digest, held = hashlib.sha256(), bytearray()

    def append() -> None:
        digest.update(held)
        with path.open("ab") as file:
            file.write(held)
        held.clear()

    async for chunk in request.stream():
        held += chunk
        if len(held) >= MIB:
            await asyncio.to_thread(append)
    await asyncio.to_thread(append)
    return f"sha256:{digest.hexdigest()}"
