"""The cached prefixes of unloaded models, which wait in RAM for their next load.

Each model's are in an anonymous file, which its runner writes and reads by its path under /proc. So nothing
passes through the server, nothing reaches a disk but by swapping, and all of it ends with the server.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class _Parked(NamedTuple):
    descriptor: int
    size: int
    room: int
    key: str


class ParkedPrefixes:
    def __init__(self) -> None:
        self._files: dict[str, _Parked] = {}
        """By model, the oldest first."""

    @property
    def size(self) -> int:
        return sum(parked.size for parked in self._files.values())

    @property
    def wanted(self) -> int:
        """All of them together stay within the most `room` that one was given."""
        return min(self.size, max((parked.room for parked in self._files.values()), default=0))

    @contextmanager
    def filling(self, model: str, room: int, key: str = "") -> Iterator[str | None]:
        """The path of a new file, for the most recently used prefixes first."""
        if not room or not hasattr(os, "memfd_create"):
            yield None
            return
        self._drop(model)
        descriptor = os.memfd_create("moorage-prefixes")
        try:
            yield _path(descriptor)
        finally:
            self._files[model] = _Parked(descriptor, os.fstat(descriptor).st_size, room, key)
            if not self._files[model].size:
                self._drop(model)
            self.trim(self.wanted)

    @contextmanager
    def taking(self, model: str, key: str = "") -> Iterator[str | None]:
        """The path of a model's file, which then lives only as long as its runner keeps it open.

        It may have been filled under another name of the load that has this `key`.
        """
        model = next((name for name, parked in self._files.items() if key and parked.key == key), model)
        try:
            yield _path(self._files[model].descriptor) if model in self._files else None
        finally:
            self._drop(model)

    def trim(self, size: int) -> None:
        """Cut the oldest files short, which costs their least recently used prefixes."""
        for model, parked in list(self._files.items()):
            if (kept := parked.size - max(self.size - size, 0)) <= 0:
                self._drop(model)
            elif kept < parked.size:
                os.ftruncate(parked.descriptor, kept)
                self._files[model] = parked._replace(size=kept)

    def _drop(self, model: str) -> None:
        if parked := self._files.pop(model, None):
            os.close(parked.descriptor)


def _path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
