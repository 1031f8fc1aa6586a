"""A simulated control group: the `cpu` plugin reads its limit, and its use follows a real server's."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from moorage.sdk import GIB, KIB


class SimulatedLimit:
    """Nothing is killed at the limit. `peak` says how far the server and its children went."""

    def __init__(self, root, limit, interval=0.02):
        self.config = f"\n[plugins.cpu]\nroot = '{root}'\n"
        self.limit, self.peak, self._interval = limit, 0, interval
        self._group, self._stop = root / "sys/fs/cgroup", threading.Event()
        self._group.mkdir(parents=True, exist_ok=True)
        (root / "proc").mkdir(exist_ok=True)
        (root / "proc/meminfo").write_text(
            f"MemTotal: {64 * GIB // KIB} kB\nMemAvailable: {60 * GIB // KIB} kB"
        )
        (self._group / "memory.max").write_text(str(limit))
        (self._group / "memory.current").write_text("0")

    def follow(self, server):
        self._server = psutil.Process(server.process.pid)
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def close(self):
        self._stop.set()
        self._thread.join()

    def used(self):
        """What the processes have mapped, with shared pages counted once, and their files in RAM."""
        total, in_ram = 0, {}
        for process in (self._server, *self._server.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                total += process.memory_full_info().pss
                for path in Path(f"/proc/{process.pid}/fd").iterdir():
                    with suppress(OSError):
                        if "memfd:" in os.fspath(path.readlink()):
                            in_ram[path.stat().st_ino] = path.stat().st_blocks * 512
        return total + sum(in_ram.values())

    def _sample(self):
        while not self._stop.wait(self._interval):
            used = self.used()
            self.peak = max(self.peak, used)
            (self._group / "next").write_text(str(used))
            (self._group / "next").replace(self._group / "memory.current")
