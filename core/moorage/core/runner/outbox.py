"""Gathers a runner's reports, because each message wakes the server on a core that the engine is using."""

import threading
import time

from moorage.core.process.channel import Channel
from moorage.core.runner.protocol import Batch, Report

_HOLD_SECONDS = 0.04  # under what a reader notices


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._batch: Batch = []
        self._due = 0.0

    def add(self, task: int, report: Report, *, urgent: bool = False) -> None:
        """Hold a report for a later `flush`: the very next, if it is urgent."""
        with self._lock:
            self._batch.append((task, report))
            if urgent:
                self._due = 0.0

    def send(self, task: int, report: Report) -> None:
        self.add(task, report, urgent=True)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._batch and (now := time.monotonic()) >= self._due:
                batch, self._batch, self._due = self._batch, [], now + _HOLD_SECONDS
                self._channel.send(batch)
