"""Gives freed memory back to the system. GNU's allocator otherwise keeps the most that it ever held."""

import asyncio
import ctypes
import sys

_DELAY_SECONDS = 2


class HeapTrimmer:
    def __init__(self) -> None:
        self._malloc_trim = (
            getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        )
        self._is_due = False

    def trim_soon(self) -> None:
        """Call it when a request ends. It trims at most once in a few seconds."""
        if self._malloc_trim and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        assert self._malloc_trim
        self._is_due = False
        self._malloc_trim(0)
