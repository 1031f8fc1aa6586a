"""Requests of a plugin's own kinds, which take turns on the decode thread."""

from collections.abc import Generator

from msgspec import Raw, ValidationError, msgpack

from moorage.core.errors import BadRequestError, MoorageError
from moorage.core.process.context import failure
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.protocol import Outcome, PluginResult, PluginTask, Report
from moorage.core.types.engine import LoadedModel
from moorage.core.types.events import Heartbeat, Result, Text, Warned
from moorage.core.types.requests import Request


def read_request(task: PluginTask, loaded: LoadedModel, name: str) -> Request:
    for kind in loaded.request_types:
        if kind.__struct_config__.tag == task.kind:
            try:
                return msgpack.decode(task.request, type=kind)
            except ValidationError as error:  # a constructor checks no types, so they are first met here
                raise BadRequestError(f'The "{task.kind}" request is not valid: {error}.') from error
    raise BadRequestError(f'Model "{name}" does not take "{task.kind}" requests.', "Name a model that does.")


class PluginRequests:
    def __init__(self, loaded: LoadedModel, outbox: Outbox) -> None:
        self._loaded, self._outbox = loaded, outbox
        self._running: dict[int, Generator[Report, None, None]] = {}

    def start(self, task: int, request: Request) -> None:
        self._running[task] = self._reports(request)

    def step(self) -> bool:
        """Take the next event of each request; return whether any is unfinished."""
        for task, reports in list(self._running.items()):
            if not isinstance(report := next(reports), Heartbeat):
                self._outbox.send(task, report)
            if isinstance(report, Outcome):
                self.cancel(task)
        return bool(self._running)

    def cancel(self, task: int) -> None:
        if reports := self._running.pop(task, None):
            reports.close()

    def _reports(self, request: Request) -> Generator[Report, None, None]:
        try:
            for event in self._loaded.serve(request):
                if isinstance(event, Result):
                    yield PluginResult(Raw(msgpack.encode(event)))
                elif isinstance(event, Text | Warned | Heartbeat):
                    yield event
                else:
                    raise TypeError(f"`serve` yielded a {type(event).__name__}")
            raise MoorageError(
                f'The model gave no result for a "{request.kind}" request.', "Mend its plugin."
            )
        except GeneratorExit:
            raise
        except BaseException as error:  # `sys.exit` and a Rust extension's panic raise no `Exception`
            yield failure(error)
