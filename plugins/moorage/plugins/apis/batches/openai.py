"""/v1/batches."""

import math

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.batches.common import cancel_job, check_runnable, find, listing, read_fields
from moorage.plugins.apis.batches.records import Batch, new_id
from moorage.plugins.apis.batches.settings import DAY
from moorage.plugins.apis.batches.wire import BatchBody, ListQuery
from moorage.plugins.apis.batches.worker import REVOKED, Worker
from moorage.plugins.apis.openai.errors import describe
from moorage.sdk.web import Exchange, caller_of, json_response, reply_headers

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": DAY}
_STATUSES = {"succeeded": "completed", "errored": "failed", "canceled": "cancelled", "expired": "expired"}


async def create(worker: Worker, exchange: Exchange) -> Response:
    body, settings = exchange.read(BatchBody), worker.settings
    headers, window = reply_headers(None, exchange.warnings()), body.completion_window
    check_runnable(worker, exchange.caller, body.endpoint)
    batch = Batch(
        id=new_id("batch_"),
        key=exchange.caller.key,
        endpoint=body.endpoint,
        window=int(window[:-1]) * _SECONDS[window[-1]] if window else settings.job_window,
        retention=min(body.output_expires_after.seconds or math.inf, settings.retention),
        input_file_id=body.input_file_id,
        completion_window=window or f"{settings.job_window / 3600:g}h",
        metadata=body.metadata,
    )
    try:
        await worker.store.add_batch(batch)
    finally:  # A client that leaves now cannot stop the transaction.
        worker.refresh()
    return json_response(_describe(worker, batch), headers)


async def list_all(worker: Worker, request: Request) -> Response:
    query, key = read_fields(ListQuery, request.query_params), caller_of(request).key
    batches, has_more = await worker.store.page(
        Batch, key, query.limit or 20, after=query.after, ascending=False
    )
    return listing([_describe(worker, batch) for batch in batches], has_more)


async def retrieve(worker: Worker, request: Request) -> Response:
    return json_response(_describe(worker, await find(worker, Batch, request)))


async def cancel(worker: Worker, request: Request) -> Response:
    return json_response(_describe(worker, await cancel_job(worker, Batch, request)))


def _describe(worker: Worker, batch: Batch) -> dict[str, object]:
    status = _STATUSES[batch.outcome] if batch.outcome else "in_progress"
    completed, ended = batch.counts.get("succeeded", 0), batch.ended and int(batch.ended)
    read, cached, written, reasoning = batch.tokens
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.models[0] if len(batch.models) == 1 else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.file_ids.get("output"),
        "error_file_id": batch.file_ids.get("error"),
        "completion_window": batch.completion_window,
        "status": status,
        "waiting": worker.waiting_reason(batch),
        "errors": {"object": "list", "data": [describe(REVOKED)]} if status == "failed" else None,
        "created_at": int(batch.created),
        "in_progress_at": int(batch.created),
        "expires_at": int(batch.deadline),
        "finalizing_at": ended if status == "completed" else None,
        "cancelling_at": ended if status == "cancelled" else None,
        **{f"{each}_at": ended if each == status else None for each in _STATUSES.values()},
        "request_counts": {
            "total": batch.total,
            "completed": completed,
            "failed": sum(batch.counts.values()) - completed,
        },
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": read + written,
        },
        "metadata": batch.metadata,
    }
