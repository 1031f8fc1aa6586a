"""What a function has at hand in a child."""

import traceback
from contextlib import suppress

from moorage.core.errors import BackendError, Failed, MoorageError, unexpected
from moorage.core.plugins import PluginManager
from moorage.core.process.channel import Channel
from moorage.core.process.wire import Reported
from moorage.core.types.engine import Engine
from moorage.core.types.hardware import Backend
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config


class ChildContext:
    """The `Probe` that plugins see, with what core's own functions need besides."""

    config: Config
    """Arrives with each call."""

    def __init__(self, plugins: PluginManager, channel: Channel) -> None:
        self.plugins = plugins
        self.channel = channel
        self._opened: tuple[str, Engine] | None = None

    def open_engine(self, backend: Backend) -> Engine:
        if self._opened is None:
            engine = self.plugins.call_first("moorage_load_backend", config=self.config, backend=backend)
            if engine is None:
                missing = self.plugins.missing("moorage_load_backend", f'open backend "{backend.name}"')
                raise BackendError(missing.cause, missing.remedy, problem="dependency_missing")
            self._opened = (backend.name, engine)
        name, engine = self._opened
        if name != backend.name:
            raise MoorageError(
                f'This process has opened backend "{name}".', "Use one child for each backend."
            )
        return engine

    def import_ahead(self) -> None:
        for plugin in self.plugins.implementers("moorage_prepare_child"):
            with suppress(Exception):  # whatever needs the import meets it again, and explains it
                self.plugins.call(plugin, "moorage_prepare_child")

    def report(self, progress: Progress) -> None:
        self.channel.send(Reported(progress))


def failure(error: BaseException) -> Failed:
    """An exception as a message. One that was not meant for the user leaves its traceback in the log."""
    if isinstance(error, MoorageError):
        return error.event()
    trace = "".join(traceback.format_exception(error))
    return unexpected(error, traceback=trace).event()
