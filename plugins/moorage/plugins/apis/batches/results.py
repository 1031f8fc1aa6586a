"""A line's result, as each API writes it."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from moorage.plugins.apis.anthropic.errors import error_response
from moorage.plugins.apis.batches.records import Batch, Job, Line, Outcome
from moorage.plugins.apis.openai.errors import describe
from moorage.sdk import MoorageError
from moorage.sdk.web import json_line

_UNRUN = {
    "canceled": ("batch_cancelled", "The batch was cancelled before this request was answered."),
    "expired": ("batch_expired", "The batch's completion window ended before this request was answered."),
}


class Result(Struct, frozen=True):
    outcome: Outcome
    body: bytes = b""
    warning: str = ""
    tokens: tuple[int, ...] = (0, 0, 0, 0)
    error: MoorageError | None = None


class _Reply(Struct):
    usage: dict[str, Any] = {}


def request_id(job: Job, line: Line) -> str:
    return f"{job.id}-{line.number}"


def encode(job: Job, line: Line, result: Result) -> bytes:
    entry = _openai(job, line, result) if isinstance(job, Batch) else _anthropic(job, line, result)
    return json_line(entry | ({"warning": result.warning} if result.warning else {}))


def tokens_of(body: bytes) -> tuple[int, ...]:
    """For `Batch.tokens`. Responses have their own words for them, and TEI's reranking is a bare list."""
    reply = msgspec.json.decode(body, type=_Reply | list[Raw])
    usage = reply.usage if isinstance(reply, _Reply) else {}
    read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return (
        usage.get(f"{read}_tokens", 0),
        usage.get(f"{read}_tokens_details", {}).get("cached_tokens", 0),
        usage.get(f"{written}_tokens", 0),
        usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0),
    )


def _openai(job: Job, line: Line, result: Result) -> dict[str, object]:
    name = request_id(job, line)
    response: dict[str, object] | None = None
    error: dict[str, object] | None = None
    if result.error:
        error = describe(_placed(result.error, f"Line {line.number}")) | {"line": line.number}
        response = {"status_code": result.error.status, "request_id": name, "body": {"error": error}}
    elif result.outcome == "succeeded":
        response = {"status_code": 200, "request_id": name, "body": Raw(result.body)}
    else:
        code, message = _UNRUN[result.outcome]
        error = {"code": code, "message": message, "line": line.number}
    return {"id": name, "custom_id": line.custom_id, "response": response, "error": error}


def _anthropic(job: Job, line: Line, result: Result) -> dict[str, object]:
    found: dict[str, object] = {"type": result.outcome}
    if result.error:
        found["error"] = Raw(bytes(error_response(_placed(result.error, f"requests[{line.number}]")).body))
    elif result.outcome == "succeeded":
        found["message"] = Raw(result.body)
    return {"custom_id": line.custom_id or "", "result": found}


def _placed(error: MoorageError, place: str) -> MoorageError:
    return type(error)(f"{place}: {error.cause}", error.remedy, **error.details)
