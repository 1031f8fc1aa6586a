"""A child's end of the pipes to the server."""

import ctypes
import os
import signal
import sys
import threading
import traceback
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
        """A message that the server's end has cut short is no message."""
        try:
            while len(header := self._input.read(LENGTH.size)) == LENGTH.size:
                (size,) = LENGTH.unpack(header)
                if len(message := self._input.read(size)) == size:
                    self.deliver(message)
            os._exit(0)
        finally:  # with no reader, the process would outlive the server
            traceback.print_exc()
            os._exit(1)
