"""Logging: fixed event names with fields, readable on a terminal and JSON elsewhere. Never prompt text."""

import logging
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from moorage.core.launch import import_without

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""Appears on every line that is logged while a request is being served."""


class _LazyLogger:
    """Puts off importing structlog, which most commands and probes never need, until the first line."""

    level = "warning"
    logger: Any = None

    def __getattr__(self, method: str) -> Any:
        if self.logger is None:
            self.logger = _build(self.level)
        return getattr(self.logger, method)


_lazy = _LazyLogger()
log = cast("FilteringBoundLogger", _lazy)
"""The server's structured logger, as in `log.info("event_name", field=value)`."""


def set_log_level(level: str) -> None:
    """Turn the log on, which is off in a command unless that runs as a service."""
    _lazy.level, _lazy.logger = level, None


def _add_request_id(_logger: object, _method: str, event: "EventDict") -> "EventDict":
    if (current := request_id.get()) is not None:
        event.setdefault("request_id", current)
    return event


def _build(level: str) -> Any:
    # It would use rich only for tracebacks that we never print, and rich takes thrice as long to import.
    structlog = import_without("structlog", "rich")
    from structlog import dev, processors

    ending: list[Any]
    if sys.stderr.isatty():
        # The default traceback shows local variables, and those hold prompts.
        renderer = dev.ConsoleRenderer(exception_formatter=dev.plain_traceback, sort_keys=False)
        ending = [processors.TimeStamper("%H:%M:%S", utc=False), renderer]
    else:
        ending = [processors.TimeStamper("iso"), processors.format_exc_info, processors.JSONRenderer()]
    return structlog.wrap_logger(
        structlog.WriteLogger(sys.stderr),
        processors=[_add_request_id, processors.add_log_level, *ending],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
    ).bind()
