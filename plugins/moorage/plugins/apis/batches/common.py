"""What the handlers of both APIs share."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from moorage.plugins.apis.batches.dispatch import route_of
from moorage.plugins.apis.batches.records import Job, Record
from moorage.plugins.apis.batches.results import Result
from moorage.plugins.apis.batches.worker import Worker
from moorage.sdk import Caller, ForbiddenError, TooLargeError, format_bytes
from moorage.sdk.web import FieldReader, caller_of, json_response

_T = TypeVar("_T")
_R = TypeVar("_R", bound=Record)
_J = TypeVar("_J", bound=Job)


def read_fields(kind: type[_T], given: Mapping[str, object]) -> _T:
    """A query or a form, whose numbers come as text."""
    numbers = {k: int(v) for k, v in given.items() if isinstance(v, str) and v.isdecimal() and len(v) < 19}
    return FieldReader().read(kind, {**given, **numbers})


async def find(worker: Worker, kind: type[_R], request: Request) -> _R:
    return await worker.store.find(kind, caller_of(request).key, request.path_params["id"])


async def cancel_job(worker: Worker, kind: type[_J], request: Request) -> _J:
    """A job that has ended stays as it is."""
    await worker.store.stop(await find(worker, kind, request), Result("canceled"))
    worker.refresh()
    return await find(worker, kind, request)


def check_runnable(worker: Worker, caller: Caller, endpoint: str) -> None:
    route_of(worker.host, endpoint)
    if worker.host.find_caller(caller.key) is None:
        raise ForbiddenError(
            f'A batch outlives its request, and no plugin can say later if "{caller.key}" is revoked.',
            "Use an API key, or have the plugin that authenticates you implement moorage_find_caller.",
        )


async def upload_of(
    worker: Worker, request: Request, hold: Callable[[int], None]
) -> AsyncGenerator[bytes, None]:
    """The request's body. One that announces too large a size is refused before it is read."""
    limit, size = worker.settings.upload, 0
    announced = int(request.headers.get("content-length", 0))
    cause = f"The upload is over the limit of {format_bytes(limit)}."
    too_large = TooLargeError(cause, "Split it, or raise `upload` under [plugins.batches].")
    if announced > limit:
        raise too_large
    worker.store.check_room(caller_of(request).key, announced)
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        hold(len(chunk))
        yield chunk


def listing(data: Sequence[Mapping[str, object]], has_more: bool) -> Response:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_response(
        {"object": "list", "data": data, "has_more": has_more, "first_id": first, "last_id": last}
    )


def download(worker: Worker, record: Record) -> Response:
    headers = {"Content-Length": str(record.size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(worker.store.read(record), headers=headers, media_type="application/x-jsonl")
