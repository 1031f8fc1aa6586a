"""Failures that a user is meant to read. Each has a cause, then a remedy, and needs no traceback."""

import errno
import traceback
from typing import ClassVar, Literal

from msgspec import Struct


class Problem(Struct, frozen=True, kw_only=True):
    """Something wrong with the machine or the set-up. A `notice` does not make the server degraded."""

    code: str
    message: str
    remedy: str
    severity: Literal["fault", "notice"] = "fault"
    model: str = ""
    """The one model that it is about, if any. Keys that may use that model may read it."""


def notice(code: str, message: str, remedy: str) -> Problem:
    return Problem(code=code, message=message, remedy=remedy, severity="notice")


class Failed(Struct, frozen=True, kw_only=True, tag="failed"):
    """A `MoorageError` as a value: the terminal event of a reply that went wrong."""

    code: str
    cause: str
    remedy: str = ""
    details: dict[str, int | str] = {}

    def error(self) -> "MoorageError":
        kind = MoorageError.kinds.get(self.code, MoorageError)
        return kind(self.cause, self.remedy, **self.details)


class MoorageError(Exception):
    """An error that the user is meant to read: a cause, then a remedy, and no traceback.

    `details` holds what a dialect may need apart from the text, such as the `field` at fault.
    """

    kinds: ClassVar[dict[str, type["MoorageError"]]] = {}
    code: ClassVar[str] = "failed"
    status: ClassVar[int] = 500

    def __init_subclass__(cls) -> None:
        MoorageError.kinds.setdefault(cls.code, cls)

    def __init__(self, cause: str, remedy: str = "", **details: int | str) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy
        self.details = details

    def event(self) -> Failed:
        return Failed(code=self.code, cause=self.cause, remedy=self.remedy, details=self.details)


class BadRequestError(MoorageError):
    """The request is at fault, and sending it again will not help."""

    code, status = "bad_request", 400


class PromptTooLongError(BadRequestError):
    """The prompt does not fit in the context.

    Its details are `prompt_tokens`, `limit`, and `at_least`, which is 1 if the count is a lower bound.
    """

    code = "prompt_too_long"


class UnauthorizedError(MoorageError):
    """The request has no valid credentials."""

    code, status = "unauthorized", 401


class ForbiddenError(MoorageError):
    """The caller is known, and may not do this."""

    code, status = "forbidden", 403


class NotFoundError(MoorageError):
    """There is no such model, file or object."""

    code, status = "not_found", 404


class CancelledRequestError(MoorageError):
    """The request was ended on purpose. Its status is one that clients do not retry."""

    code, status = "cancelled", 499


class TooLargeError(MoorageError):
    """The request exceeds one of the config's limits."""

    code, status = "too_large", 413


class RateLimitError(MoorageError):
    """The caller is over a quota. Its detail is `retry_after`, in seconds."""

    code, status = "rate_limited", 429


class UnavailableError(MoorageError):
    """The request is sound, but cannot be served now: the policy cannot be met, or the server is stopping."""

    code, status = "unavailable", 503


class OverloadedError(UnavailableError):
    """The server is too busy for now. Its detail is `retry_after`, in seconds."""

    code = "overloaded"


class OutOfMemoryError(UnavailableError):
    """An engine raises this when an allocation fails; core then reads free memory again and replans."""

    code = "out_of_memory"


class NoBackendError(UnavailableError):
    """No backend that passed validation can serve the model."""

    code = "no_backend"


class ChildCrashedError(MoorageError):
    """A child process died. Its detail is `log`, the child's last lines."""

    code = "child_crashed"


class ChildTimeoutError(MoorageError):
    """A child process took too long, and was ended. Its detail is `log`, the child's last lines."""

    code = "child_timeout"


class BackendError(MoorageError):
    """A backend cannot be opened. Its detail is `problem`, the problem code to report."""

    code = "backend_failed"


class ConfigError(MoorageError):
    """The config file or the environment has a fault."""

    code = "bad_config"


CHILD_FAILURES = (BackendError, ChildCrashedError, ChildTimeoutError)
"""Failures that cast doubt on a backend or its devices, and call for another validation."""


def describe(error: BaseException) -> str:
    """One line for a person: our own errors as they are, others with their type."""
    return str(error) if isinstance(error, MoorageError) else f"{type(error).__name__}: {error}"


def locate(error: Exception) -> str:
    """The same, with a bug's file and line, for where no traceback is shown."""
    if isinstance(error, MoorageError):
        return describe(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{describe(error)} ({frame.filename}, line {frame.lineno})"


def exhaustion(error: BaseException) -> OverloadedError | None:
    """The true cause, where the process had no file descriptor left."""
    if not (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)):
        return None
    remedy = "Try again, or raise the limit: `ulimit -n`, or LimitNOFILE under systemd."
    return OverloadedError("There are no free file descriptors.", remedy, retry_after=1)


def release_frames(error: BaseException | None) -> None:
    """Call it once an error has been dealt with.

    Its traceback holds the frames that it passed, and so the request. Those often hold the error in turn,
    through a task or a future, and then nothing is freed until the collector runs.
    """
    while error and error.__traceback__:
        error.__traceback__, error = None, error.__cause__ or error.__context__


def unexpected(error: BaseException, **details: int | str) -> MoorageError:
    """What a user is told of an exception that was not meant for them. Its traceback must reach the log."""
    remedy = "The log, on standard error, has the traceback."
    return exhaustion(error) or MoorageError(describe(error), remedy, **details)
