"""Failures, in the shape and with the wording that Anthropic's clients recognise."""

from starlette.responses import Response

from moorage.sdk import MoorageError, PromptTooLongError
from moorage.sdk.web import json_response, sse_event

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_response(error: MoorageError) -> Response:
    return json_response({"type": "error", "error": _describe(error)}, status=error.status)


def error_event(error: MoorageError) -> bytes:
    return sse_event("error", error=_describe(error))


def _describe(error: MoorageError) -> dict[str, str]:
    message = str(error)
    if isinstance(error, PromptTooLongError):
        # Claude Code matches this wording, reads the numbers from it, and then compacts the conversation.
        counts = f"{error.details.get('prompt_tokens')} tokens > {error.details.get('limit')} maximum"
        bound = "at least " if error.details.get("at_least") else ""
        message = f"prompt is too long: {bound}{counts}. {message}"
    kind = "overloaded_error" if error.code == "overloaded" else _TYPES.get(error.status, "api_error")
    return {"type": kind, "message": message}
