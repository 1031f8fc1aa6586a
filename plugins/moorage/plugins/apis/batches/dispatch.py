"""Sends one line to the route that serves its endpoint."""

import asyncio
from collections.abc import Sequence

import msgspec
from starlette.requests import Request
from starlette.types import Message

from moorage.plugins.apis.batches.lines import body_of
from moorage.plugins.apis.batches.records import Job, Line
from moorage.plugins.apis.batches.results import Result, request_id, tokens_of
from moorage.sdk import BACKGROUND_PRIORITY, BadRequestError, Caller, Host, MoorageError, Route, log
from moorage.sdk.web import decode_json

CLIENT = "moorage-batches"


def route_of(host: Host, endpoint: str) -> Route:
    routes: Sequence[Route] = host.routes.get(endpoint, ())
    for route in routes:
        if "POST" in route.methods and not route.when:
            return route
    raise BadRequestError(f"No plugin serves {endpoint}.", "See `moorage plugin list`.", field="endpoint")


async def dispatch(host: Host, job: Job, line: Line, caller: Caller) -> Result:
    """No line is an admin's, since an admin may raise a request's priority."""
    own = {"request_id": request_id(job, line), "client": CLIENT, "admin": False, "preemptible": True}
    caller = msgspec.structs.replace(caller, **own).with_priority(BACKGROUND_PRIORITY)
    try:
        entry, repairs = decode_json(line.data, host.config.limits.nesting)
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": msgspec.json.encode(body_of(job, entry))})
        scope = {"type": "http", "method": "POST", "path": job.endpoint, "query_string": b"", "headers": []}
        state = {"caller": caller, "routes": host.routes}
        response = await route_of(host, job.endpoint).handler(Request(scope | {"state": state}, received.get))
        warnings = [*(repair.message for repair in repairs), response.headers.get("X-Moorage-Warning")]
        body = bytes(response.body)
        return Result("succeeded", body, " | ".join(filter(None, warnings)), tokens_of(body))
    except MoorageError as error:
        return Result("errored", error=error)
    except Exception:
        log.exception("batch_line_raised", batch=job.id, line=line.number)
        return Result("errored", error=MoorageError("The server failed.", "Its log has the traceback."))
