"""What a function has at hand in a child."""

import traceback

from moorage.core.children.link import Link
from moorage.core.children.wire import Reported
from moorage.core.errors import BackendError, Failed, MoorageError
from moorage.core.registry import Registry, unexpected
from moorage.core.types.engine import Engine
from moorage.core.types.hardware import Backend
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config


class ProbeContext:
    """The `Probe` that plugins see, with what core's own functions need besides."""

    config: Config
    """Arrives with each call."""

    def __init__(self, registry: Registry, link: Link) -> None:
        self.registry = registry
        self.link = link
        self._opened: tuple[str, Engine] | None = None

    def open_engine(self, backend: Backend) -> Engine:
        if self._opened is None:
            engine = self.registry.first("moorage_load_backend", config=self.config, backend=backend)
            if engine is None:
                missing = self.registry.missing("moorage_load_backend", f'open backend "{backend.name}"')
                raise BackendError(missing.cause, missing.remedy, problem="dependency_missing")
            self._opened = (backend.name, engine)
        name, engine = self._opened
        if name != backend.name:
            raise MoorageError(
                f'This process has opened backend "{name}".', "Use one child for each backend."
            )
        return engine

    def report(self, progress: Progress) -> None:
        self.link.send(Reported(progress))


def failure(error: Exception) -> Failed:
    """An exception as a message. One that was not meant for the user leaves its traceback in the log."""
    if isinstance(error, MoorageError):
        return error.event()
    trace = "".join(traceback.format_exception(error))
    return unexpected(error, traceback=trace).event()
