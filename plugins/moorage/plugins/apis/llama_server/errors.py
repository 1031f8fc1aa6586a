"""Failures, in llama-server's shape."""

from starlette.responses import Response

from moorage.sdk import MoorageError, PromptTooLongError
from moorage.sdk.web import json_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


def error_response(error: MoorageError) -> Response:
    return json_response(describe(error), status=error.status)


def describe(error: MoorageError) -> dict[str, object]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    fields = {"code": error.status, "message": str(error), "type": kind}
    if isinstance(error, PromptTooLongError):
        counts = {"n_prompt_tokens": error.details.get("prompt_tokens"), "n_ctx": error.details.get("limit")}
        fields |= {"type": "exceed_context_size_error", **counts}
    return {"error": fields}
