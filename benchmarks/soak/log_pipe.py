"""A reader for the server's log that can stop reading, or go away and come back."""

import fcntl
import os
import select
import threading
import time
from pathlib import Path
from typing import Literal

_POLL_SECONDS = 0.05


class LogPipe:
    """Copies a named pipe to the file where `LiveServer` looks for the log."""

    def __init__(self, home: Path) -> None:
        self.state: Literal["read", "stalled", "dead"] = "read"
        self._pipe, self._file = home / "log.pipe", home / "server.log"
        os.mkfifo(self._pipe)
        reader = self._open()
        self._writer = os.open(self._pipe, os.O_WRONLY)
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, 4096)
        threading.Thread(target=self._copy, args=(reader,), daemon=True).start()

    def attach(self) -> None:
        """In the server's process, before it starts."""
        os.dup2(self._writer, 2)

    def _open(self) -> int:
        return os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)

    def _copy(self, reader: int) -> None:
        while True:
            if self.state == "dead":
                os.close(reader)
                while self.state == "dead":
                    time.sleep(_POLL_SECONDS)
                reader = self._open()
            elif self.state == "stalled":
                time.sleep(_POLL_SECONDS)
            elif select.select([reader], [], [], _POLL_SECONDS)[0]:
                with self._file.open("ab") as file:
                    file.write(os.read(reader, 65536))
