"""The other program's failures, as errors that say whose fault they are."""

import re
from typing import Any

from moorage import sdk

_LONGEST_MESSAGE = 1000
_TOO_LONG = (
    re.compile(r"maximum context length is (?P<limit>\d+) tokens.*?(?P<tokens>\d+)(?: input)? tokens"),
    re.compile(r"passed (?P<tokens>\d+) input tokens.*?context length is only (?P<limit>\d+) tokens"),
)


class UpstreamError(sdk.MoorageError):
    code, status = "upstream_failed", 502


def error_of(name: str, status: int, said: Any, retry_after: str = "") -> sdk.MoorageError:
    """A fault of the request stays the client's. Any other, a refused key included, is the upstream's."""
    error = said.get("error") or said if isinstance(said, dict) else said
    fields = error if isinstance(error, dict) else {"message": error}
    message = " ".join(str(fields.get("message") or fields.get("detail") or error).split())[:_LONGEST_MESSAGE]
    cause = f'The server of model "{name}" answered {status}: {message.removesuffix(".")}.'
    found = next(filter(None, (pattern.search(message) for pattern in _TOO_LONG)), None)
    limit, tokens = (
        found.group("limit", "tokens") if found else (fields.get("n_ctx"), fields.get("n_prompt_tokens"))
    )
    if limit and tokens:
        remedy = "Shorten it, or give that server a larger context."
        return sdk.PromptTooLongError(cause, remedy, prompt_tokens=int(tokens), limit=int(limit))
    if status in (400, 413, 422, 501):
        return sdk.BadRequestError(cause)
    if status in (429, 503):
        seconds = int(retry_after) if retry_after.isdecimal() and len(retry_after) < 6 else 1
        return sdk.OverloadedError(cause, "Try again soon.", retry_after=seconds)
    remedies = {
        401: "Check `upstream_key`.",
        404: "Check `url` and `upstream_model`, and that it has this route.",
    }
    return UpstreamError(cause, remedies.get(status, "Read its log."))
