"""/v1/messages/batches."""

import asyncio
import tempfile
from datetime import UTC, datetime
from typing import get_args

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.batches.common import (
    cancel_job,
    check_runnable,
    download,
    find,
    listing,
    read_fields,
    upload_of,
)
from moorage.plugins.apis.batches.records import MessageBatch, Outcome, new_id
from moorage.plugins.apis.batches.wire import ListQuery
from moorage.plugins.apis.batches.worker import Worker
from moorage.sdk import BadRequestError
from moorage.sdk.web import caller_of, json_response

_ENDPOINT = "/v1/messages"


async def create(worker: Worker, request: Request) -> Response:
    caller, settings, name = caller_of(request), worker.settings, new_id("msgbatch_")
    check_runnable(worker, caller, _ENDPOINT)
    with worker.store.reserve(caller.key) as hold, tempfile.TemporaryFile() as body:
        async for chunk in upload_of(worker, request, hold):
            await asyncio.to_thread(body.write, chunk)
        body.seek(0)
        batch = MessageBatch(
            id=name,
            key=caller.key,
            content=name,
            endpoint=_ENDPOINT,
            window=settings.job_window,
            retention=settings.retention,
        )
        await worker.store.add_message_batch(batch, body)
    worker.refresh()
    return json_response(_describe(worker, batch))


async def list_all(worker: Worker, request: Request) -> Response:
    query, key = read_fields(ListQuery, request.query_params), caller_of(request).key
    batches, has_more = await worker.store.page(
        MessageBatch,
        key,
        query.limit or 20,
        after=query.before_id or query.after_id,
        ascending=bool(query.before_id),
    )
    batches.sort(key=lambda batch: batch.id, reverse=True)
    return listing([_describe(worker, batch) for batch in batches], has_more)


async def retrieve(worker: Worker, request: Request) -> Response:
    return json_response(_describe(worker, await find(worker, MessageBatch, request)))


async def cancel(worker: Worker, request: Request) -> Response:
    return json_response(_describe(worker, await cancel_job(worker, MessageBatch, request)))


async def results(worker: Worker, request: Request) -> Response:
    return download(worker, await _ended(worker, request))


async def delete(worker: Worker, request: Request) -> Response:
    await worker.store.delete(batch := await _ended(worker, request))
    return json_response({"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"})


async def _ended(worker: Worker, request: Request) -> MessageBatch:
    if not (batch := await find(worker, MessageBatch, request)).ended:
        raise BadRequestError("The batch is still in progress.", "Wait until it has ended, or cancel it.")
    return batch


def _describe(worker: Worker, batch: MessageBatch) -> dict[str, object]:
    """The clients join a `results_url` that is a path to their base URL, which is right behind any proxy."""
    ended = datetime.fromtimestamp(batch.ended, UTC) if batch.ended else None
    counts = {outcome: batch.counts.get(outcome, 0) for outcome in get_args(Outcome)}
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if ended else "in_progress",
        "waiting": worker.waiting_reason(batch),
        "request_counts": {"processing": batch.unanswered, **counts},
        "created_at": datetime.fromtimestamp(batch.created, UTC),
        "expires_at": datetime.fromtimestamp(batch.deadline, UTC),
        "ended_at": ended,
        "cancel_initiated_at": ended if batch.outcome == "canceled" else None,
        "archived_at": None,
        "results_url": f"{_ENDPOINT}/batches/{batch.id}/results" if ended else None,
    }
