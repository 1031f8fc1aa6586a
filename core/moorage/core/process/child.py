"""The server's handle on one child process."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, get_type_hints

from msgspec import Raw, msgpack

from moorage.core.errors import ChildCrashedError, ChildTimeoutError, Failed, MoorageError
from moorage.core.logs import log, request_id
from moorage.core.process.wire import LENGTH, Call, Hello, Reported, Response, Returned, frame
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

_A = TypeVar("_A")
_R = TypeVar("_R")
_RESPONSE: msgpack.Decoder[Response] = msgpack.Decoder(Response)
_LOG_BYTES = 8192
_LOG_LINES = 20
_QUOTED_LINES, _QUOTED_CHARACTERS = 3, 400
_EXIT_SECONDS = 10  # a process stuck in a driver call can outlast even SIGKILL


class Child:
    def __init__(self, process: Process, config: Config, lifeline: ExitStack) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.config = config
        self._process, self._lifeline = process, lifeline
        self._input, self._output = process.stdin, process.stdout
        self._log = b""
        self._logging = asyncio.create_task(self._keep_log(process.stderr))

    @classmethod
    async def spawn(cls, config: Config, *, spare: bool = False) -> "Child":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "moorage.core.process"),  # -P: no code from the working directory
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            # Ctrl-C is for the server, which then drains. Each system ignores the other's way to say so.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        child = cls(process, config, _lifeline_of(process.pid))
        child.send(Hello(disabled_plugins=config.disabled_plugins, spare=spare))
        return child

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    @property
    def log_tail(self) -> str:
        return "\n".join(self._log.decode(errors="replace").strip().splitlines()[-_LOG_LINES:])

    def send(self, message: object) -> None:
        """A message to a dead child is dropped; the next `receive` tells of the death."""
        if not self._input.is_closing():
            self._input.write(frame(message))

    async def receive(self) -> bytes:
        try:
            header = await self._output.readexactly(LENGTH.size)
            return await self._output.readexactly(*LENGTH.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._crash() from None

    def begin(self, module: str, function: str, argument: object, environment: Mapping[str, str]) -> None:
        """Start a function by name, so that the server need not import it, and leave the answers unread."""
        self.send(Call(module, function, Raw(msgpack.encode(argument)), self.config, {**environment}))

    async def call(
        self,
        function: Callable[[Any, _A], _R],
        argument: _A,
        *,
        seconds: float | None = None,
        environment: Mapping[str, str] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> _R:
        """Run `function(probe, argument)` there. After a crash or a timeout, the child is of no more use."""
        self.begin(function.__module__, function.__name__, argument, environment or {})
        try:
            async with asyncio.timeout(None if seconds == float("inf") else seconds):
                while isinstance(answer := _RESPONSE.decode(await self.receive()), Reported):
                    if on_progress:
                        on_progress(answer.progress)
        except TimeoutError:
            raise ChildTimeoutError(
                f"The child process gave no answer within {seconds:g} s.", log=self.log_tail
            ) from None
        if not isinstance(answer, Returned):
            raise raised(answer)
        result: _R = msgpack.decode(answer.value, type=get_type_hints(function)["return"])
        return result

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        self._lifeline.close()
        self._input.close()

    async def close(self) -> None:
        """Kill it, and wait until its memory is free."""
        self.kill()
        await self._ended(_EXIT_SECONDS)

    async def _ended(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.shield(self._logging)
                await self._process.wait()

    async def _crash(self) -> ChildCrashedError:
        await self._ended(2)
        status = self._process.returncode
        how = f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return ChildCrashedError(f"The child process {how}.", log=self.log_tail)

    async def _keep_log(self, stream: asyncio.StreamReader) -> None:
        request_id.set(None)  # The child outlives the request that started it.
        while chunk := await stream.read(65536):
            for line in (self._log.rpartition(b"\n")[2] + chunk).split(b"\n")[:-1]:
                _relay_warning(line)
            self._log = (self._log + chunk)[-_LOG_BYTES:]


def _relay_warning(line: bytes) -> None:
    """A child's own warnings belong in this log. The rest of its output is for a crash report only."""
    if b'"level": "warning"' in line:
        with suppress(ValueError, TypeError):
            log.warning(**json.loads(line))


def _lifeline_of(group: int) -> ExitStack:
    """A child's own subprocesses end when this closes; on Linux, also if the server is killed."""
    lifeline = ExitStack()
    if sys.platform != "win32":

        @lifeline.callback
        def kill_group() -> None:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)

    if sys.platform == "linux":
        import fcntl

        # When one end of a pipe closes, the kernel signals the other's owner. Either may be the first.
        with suppress(OSError):
            for end in [lifeline.enter_context(os.fdopen(fd, "rb", 0)) for fd in os.pipe()]:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return lifeline


def raised(failed: Failed) -> MoorageError:
    """A child's failure as an exception. Its traceback, if it has one, goes to the log and no further."""
    error = failed.error()
    if trace := error.details.pop("traceback", None):
        log.error("child_raised", exception=trace)
    return error


def with_log_tail(error: MoorageError) -> str:
    """A failure's cause, and the end of its process's log, on one line."""
    lines = [line.strip() for line in str(error.details.get("log", "")).splitlines()]
    news = [line for line in lines if line and line not in error.cause][-_QUOTED_LINES:]
    quoted = f" Its log ends: {' | '.join(news)[-_QUOTED_CHARACTERS:]}" if news else ""
    return " ".join(error.cause.split()) + quoted
