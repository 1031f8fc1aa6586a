"""Sends a heartbeat while the runner makes progress."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from moorage.core.process.channel import Channel

_BUSY_SHARE = 0.005
"""The share of a core that counts as work. Reading weights from the slowest disk takes more."""
_BUSY_PAGES = 100
_CPU_ONLY_TIMEOUTS = 10
"""A hung GPU can keep a core spinning, so CPU time alone counts as progress for only this many timeouts."""


def heartbeat_seconds(stall_timeout: float) -> float:
    return min(1.0, stall_timeout / 10)


class Watchdog:
    """Beats while the decode thread is idle, finishes steps, reads weights or burns CPU time."""

    def __init__(self, channel: Channel, stall_timeout: float) -> None:
        self.idle = False
        self.steps = 0
        self._channel = channel
        self._timeout = stall_timeout
        self._clock = 0.0
        """Counts beats, so that it stands still while the process does."""
        self._preparing: dict[int, float] = {}
        threading.Thread(target=self._beat, name="watchdog", daemon=True).start()

    @contextmanager
    def preparing(self, task: int) -> Iterator[None]:
        """A thread cannot be stopped, so one that stays in this block for too long ends the process."""
        self._preparing[task] = self._clock
        try:
            yield
        finally:
            del self._preparing[task]

    def _beat(self) -> None:
        interval = heartbeat_seconds(self._timeout)
        steps, pages, spent, moved_at = self.steps, _pages_read(), _others_time(), 0.0
        while True:
            time.sleep(interval)
            self._clock += interval
            if self._clock - min(self._preparing.copy().values(), default=self._clock) > self._timeout:
                print(f"Preparing a request took over {self._timeout:g} s.", file=sys.stderr, flush=True)
                os._exit(1)
            loading = self.steps == 0 and _pages_read() - pages > _BUSY_PAGES
            moved_at = self._clock if self.idle or loading or self.steps != steps else moved_at
            working = _others_time() - spent > _BUSY_SHARE * interval
            steps, pages, spent = self.steps, _pages_read(), _others_time()
            if self._clock == moved_at or (
                working and self._clock - moved_at < _CPU_ONLY_TIMEOUTS * self._timeout
            ):
                self._channel.send([])


def _others_time() -> float:
    return time.process_time() - time.thread_time()


def _pages_read() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt + usage.ru_inblock
