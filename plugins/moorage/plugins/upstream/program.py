"""The server's handle on a program and all of its processes."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from moorage.plugins.upstream import supervisor

_LOG_BYTES = 4096
_OFFLOADED = re.compile(rb"offloaded (\d+)/(\d+) layers to GPU")
_EXIT_SECONDS = 10  # a process stuck in a driver call can outlast even SIGKILL


class Program:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.pid = 0
        self.exited = asyncio.create_task(self._wait(process.stdout))
        """How it ended, as the end of a sentence."""
        self._supervisor, self._lifeline = process, process.stdin
        self.offloaded: tuple[int, int] | None = None
        """The layers on GPUs and all layers, if its log has said so, as llama.cpp's does."""
        self._log = b""
        self._logging = asyncio.create_task(self._keep_log(process.stderr))

    @classmethod
    async def start(cls, command: Sequence[str], environment: Mapping[str, str], folder: Path) -> "Program":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", supervisor.__file__, *command),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=environment,
            cwd=folder,
            start_new_session=True,  # Ctrl-C is for the server, which then drains
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
        )
        return cls(process)

    @property
    def log_tail(self) -> str:
        return self._log.decode(errors="replace").strip()

    def resident_bytes(self) -> int:
        total = 0
        for process in self._processes():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    async def close(self) -> None:
        """Return once its processes are gone."""
        self._lifeline.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(supervisor.GRACE_SECONDS + _EXIT_SECONDS):
                await self._supervisor.wait()
        self._kill_group()

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self._supervisor.pid).children(recursive=True)
        return []

    def _kill_group(self) -> None:
        """For where the supervisor itself was killed."""
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)

    async def _wait(self, reports: asyncio.StreamReader) -> str:
        self.pid = int(await reports.readline() or 0)
        status = await reports.readline()
        if not status:
            self._kill_group()
        await asyncio.wait([self._logging], timeout=1)
        if not self.pid:
            return "could not be started"
        if not status:
            return "was killed"
        if int(status) < 0:
            return f"was ended by signal {-int(status)} ({signal.strsignal(-int(status))})"
        return f"exited with status {int(status)}"

    async def _keep_log(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(65536):
            log = self._log + chunk
            self._log = log[-_LOG_BYTES:]
            if not self.offloaded and (found := _OFFLOADED.search(log)):
                self.offloaded = int(found[1]), int(found[2])
