"""Standard error for a server: a log that is closed, full or unread costs lines, and nothing else."""

import io
import os
import queue
import select
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress

_QUEUED_WRITES = 1024
_LAST_LINES_SECONDS = 1


class LogStream(io.TextIOBase):
    """A file is written at once. A pipe or a terminal, whose reader can stall, is written by a thread."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        """Lines."""
        self._descriptor = descriptor
        self._queue: queue.Queue[bytes | None] = queue.Queue(_QUEUED_WRITES)
        self._writer = threading.Thread(target=self._drain, name="log", daemon=True)
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._writer.start()

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        try:
            self._send(data) if self._is_file else self._queue.put_nowait(data)
        except queue.Full:
            self.dropped += text.count("\n")
        return len(text)

    def finish(self) -> None:
        with suppress(queue.Full):
            self._queue.put(None, timeout=_LAST_LINES_SECONDS)
        self._writer.join(_LAST_LINES_SECONDS)

    def _drain(self) -> None:
        while (data := self._queue.get()) is not None:
            self._send(data)

    def _send(self, data: bytes) -> None:
        try:
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                    select.select([], [self._descriptor], [])
        except OSError:
            self.dropped += data.count(b"\n")


@contextmanager
def lossy_stderr() -> Iterator[LogStream]:
    """Also takes what asyncio, a warning or a plugin writes there."""
    stream = LogStream(sys.stderr.fileno() if sys.stderr else os.open(os.devnull, os.O_WRONLY))
    try:
        with redirect_stderr(stream):
            yield stream
    finally:
        stream.finish()
