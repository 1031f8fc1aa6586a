"""A script that runs a program, and leaves none of its processes behind.

It ends them all when the program exits, or when its own standard input closes, as that does however the
server dies. It prints the program's pid, and later its exit status. The program's output goes to stderr.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 5
"""Between SIGTERM, which a container's client passes on, and SIGKILL."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def supervise(command: list[str]) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    die_with_us = None
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process that detaches itself still becomes our child

        def die_with_us() -> None:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    try:
        program = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=die_with_us)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")

    def wait_for_program() -> None:
        status = program.wait()
        with suppress(OSError):
            os.write(1, b"%d\n" % status)
        stop.set()

    def wait_for_server() -> None:
        os.read(0, 1)
        stop.set()

    try:
        os.write(1, b"%d\n" % program.pid)
        for wait in (wait_for_program, wait_for_server):
            threading.Thread(target=wait, daemon=True).start()
        stop.wait()
    finally:
        _end_descendants()


def _end_descendants() -> None:
    """Looks again until none is left, as one may fork while it is being ended."""
    deadline, asked = time.monotonic() + GRACE_SECONDS, set[psutil.Process]()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(descendants)
        psutil.wait_procs(descendants, timeout=0.05)


if __name__ == "__main__":
    supervise(sys.argv[1:])
