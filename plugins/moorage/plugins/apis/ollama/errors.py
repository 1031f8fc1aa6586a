"""Failures, with the phrases that Ollama's clients match on."""

from starlette.responses import Response

from moorage.sdk import MoorageError, PromptTooLongError
from moorage.sdk.web import plain_error

LONG_INPUT = "the input length exceeds the context length"
LONG_PROMPT = "the prompt is longer than the context length currently available to the model"


def error_response(too_long: str, error: MoorageError) -> Response:
    if isinstance(error, PromptTooLongError):
        error = PromptTooLongError(f"{too_long}. {error.cause}", error.remedy, **error.details)
    return plain_error(error)
