"""Tells the server that the runner is getting on, for as long as that is true."""

import threading
import time

from moorage.core.children.link import Link

_BUSY_SHARE = 0.005
"""The share of a core that counts as work. Reading weights from the slowest disk takes more."""
_PATIENCE = 10
"""A hung GPU can keep a core spinning, so one step may lean on CPU time for only this many timeouts."""


def pulse_seconds(stall_timeout: float) -> float:
    return min(1.0, stall_timeout / 10)


class Pulse:
    """Beats while the decode thread is idle, finishes steps or burns CPU time. It starts out loading."""

    def __init__(self, link: Link, stall_timeout: float) -> None:
        self.idle = False
        self.steps = 0
        self._link = link
        self._timeout = stall_timeout
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def _beat(self) -> None:
        interval = pulse_seconds(self._timeout)
        steps, spent, waited = self.steps, _others_time(), 0.0
        while True:
            time.sleep(interval)
            before, spent = spent, _others_time()
            waited = 0.0 if self.idle or self.steps != steps else waited + interval
            steps = self.steps
            patient = steps == 0 or waited < _PATIENCE * self._timeout
            if not waited or (patient and spent - before > _BUSY_SHARE * interval):
                self._link.send([])


def _others_time() -> float:
    return time.process_time() - time.thread_time()
