"""NVML, where it loads. Unlike the driver API, it reads free memory without taking any."""

import ctypes
import sys
from functools import cache
from typing import Any

_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"


def free_bytes(uuid: str) -> int | None:
    """None where NVML is absent or will not say, as for shared memory or some slices of a card."""
    if (nvml := bindings()) is None:
        return None
    try:
        return int(nvml.device_get_memory_info_v2(nvml.device_get_handle_by_uuid(uuid)).free)
    except (nvml.NvmlError, RuntimeError, ValueError):
        return None


@cache
def bindings() -> Any:
    """The module, started; or None."""
    try:
        ctypes.CDLL(_LIBRARY)  # the bindings are slow to import, so look first
    except OSError:
        return None
    from cuda.bindings import nvml  # type: ignore[import-untyped]

    try:
        nvml.init_v2()
    except (nvml.NvmlError, RuntimeError, ValueError):
        return None
    return nvml
