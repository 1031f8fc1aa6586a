"""/v1/files, for the input and the results of batches."""

import math
import time

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.batches.common import download, find, listing, read_fields, upload_of
from moorage.plugins.apis.batches.records import File, new_id
from moorage.plugins.apis.batches.wire import FileForm, ListQuery
from moorage.plugins.apis.batches.worker import Worker
from moorage.sdk import BadRequestError
from moorage.sdk.web import caller_of, json_response

_REMEDY = "Send multipart/form-data, as with `curl -F purpose=batch -F file=@FILE`."


async def upload(worker: Worker, request: Request) -> Response:
    key, name = caller_of(request).key, new_id("file-")
    if "content-type" not in request.headers:
        raise BadRequestError("The request has no Content-Type.", _REMEDY)
    with worker.store.reserve(key) as hold:
        parser = MultiPartParser(request.headers, upload_of(worker, request, hold), max_files=1, max_fields=8)
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise BadRequestError(f"The upload cannot be read: {error.message}", _REMEDY) from error
        try:
            if not isinstance(given := form.get("file"), UploadFile):
                raise BadRequestError('"file" is required.', _REMEDY, field="file")
            fields = read_fields(FileForm, dict(form))
            file = File(
                id=name, key=key, content=name, purpose=fields.purpose, filename=(given.filename or "")[:255]
            )
            file.expires = time.time() + min(fields.seconds or math.inf, worker.settings.retention)
            await worker.store.add_file(file, given.file)
        finally:
            await form.close()
    worker.refresh()
    return json_response(_describe(file))


async def list_all(worker: Worker, request: Request) -> Response:
    query, key = read_fields(ListQuery, request.query_params), caller_of(request).key
    files, has_more = await worker.store.page(
        File,
        key,
        query.limit or 10_000,
        after=query.after,
        ascending=query.order == "asc",
        purpose=query.purpose,
    )
    return listing([_describe(file) for file in files], has_more)


async def retrieve(worker: Worker, request: Request) -> Response:
    return json_response(_describe(await find(worker, File, request)))


async def content(worker: Worker, request: Request) -> Response:
    return download(worker, await find(worker, File, request))


async def delete(worker: Worker, request: Request) -> Response:
    await worker.store.delete(file := await find(worker, File, request))
    return json_response({"id": file.id, "object": "file", "deleted": True})


def _describe(file: File) -> dict[str, object]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created),
        "expires_at": int(file.expires) if math.isfinite(file.expires) else None,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
