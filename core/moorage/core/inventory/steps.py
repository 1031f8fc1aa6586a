"""How a probe tells the server what it is about to do, and where a plugin went wrong."""

import traceback

from moorage.core.errors import MoorageError
from moorage.core.registry import describe
from moorage.core.types.host import Probe
from moorage.core.types.models import Progress


def begin_step(probe: Probe, step: str) -> None:
    """The step has the whole deadline to itself, and takes the blame for a crash."""
    probe.report(Progress(status=step))


def locate(error: Exception) -> str:
    """An exception on one line. One that is a bug comes with its place, as `doctor` shows no traceback."""
    if isinstance(error, MoorageError):
        return describe(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{describe(error)} ({frame.filename}, line {frame.lineno})"
