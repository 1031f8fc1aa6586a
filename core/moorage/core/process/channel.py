"""A child's end of the pipes to the server."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from moorage.core.process.wire import LENGTH, frame

_PR_SET_PDEATHSIG = 1


class Channel:
    """Takes over standard input and output, and ends the process when the server is gone."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            # The reader below cannot act in a process that is stopped, or hung while holding the GIL.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # whatever a library prints joins the log, instead of corrupting a message
        self._sending = threading.Lock()
        self._received: SimpleQueue[bytes] = SimpleQueue()
        self.deliver: Callable[[bytes], object] = self._received.put
        """Is given each message, on the reading thread. Whoever sets it no longer calls `receive`."""
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def receive(self) -> bytes:
        return self._received.get()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            self._output.write(data)
            self._output.flush()

    def _read(self) -> None:
        while len(header := self._input.read(LENGTH.size)) == LENGTH.size:
            self.deliver(self._input.read(*LENGTH.unpack(header)))
        os._exit(0)
