"""Failures, in the shape and with the codes that OpenAI's clients recognise."""

from starlette.responses import Response

from moorage.sdk import MoorageError, NotFoundError, PromptTooLongError, UnauthorizedError
from moorage.sdk.web import json_response


def error_response(error: MoorageError) -> Response:
    return json_response({"error": describe(error)}, status=error.status)


def describe(error: MoorageError) -> dict[str, object]:
    return {
        "message": _message(error),
        "type": "invalid_request_error" if error.status < 500 else "server_error",
        "param": error.details.get("field"),
        "code": _code(error),
    }


def _message(error: MoorageError) -> str:
    if not isinstance(error, PromptTooLongError):
        return str(error)
    # Agents match this wording, read the numbers from it, and then shorten the conversation.
    bound = "at least " if error.details.get("at_least") else ""
    return (
        f"This model's maximum context length is {error.details.get('limit')} tokens. "
        f"However, your messages resulted in {bound}{error.details.get('prompt_tokens')} tokens. {error}"
    )


def _code(error: MoorageError) -> str:
    match error:
        case PromptTooLongError():
            return "context_length_exceeded"
        case NotFoundError(code=NotFoundError.code):
            return "model_not_found"
        case UnauthorizedError():
            return "invalid_api_key"
    return error.code
