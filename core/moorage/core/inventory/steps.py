"""How a probe tells the server what it is about to do."""

from moorage.core.types.host import Probe
from moorage.core.types.models import Progress


def begin_step(probe: Probe, step: str) -> None:
    """The step has the whole deadline to itself, and takes the blame for a crash."""
    probe.report(Progress(status=step))
