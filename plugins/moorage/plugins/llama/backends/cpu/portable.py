"""Cores and memory where there is no /proc. Untested."""

import ctypes
import os
import sys


def cores() -> int:
    """Without a count of physical cores, assume that each runs two threads."""
    if sys.platform == "darwin" and (
        count := _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    ):
        return count
    return max((os.cpu_count() or 1) // 2, 1)


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX as eight words: its length and the load share the first; total and available follow.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1], status[2]
    page = os.sysconf("SC_PAGE_SIZE")
    total = page * os.sysconf("SC_PHYS_PAGES")
    if sys.platform == "darwin":
        return total, page * (_sysctl("vm.page_free_count") + _sysctl("vm.page_pageable_external_count"))
    return total, page * os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else total


def _sysctl(name: str) -> int:
    """0 for a name that this system lacks."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value
