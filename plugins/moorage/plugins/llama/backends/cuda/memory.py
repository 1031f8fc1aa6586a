"""Reads each card's free memory, the one part of discovery that waits on the card itself."""

import threading
import time
from collections.abc import Mapping

from msgspec import structs

from moorage.plugins.llama.backends.cuda import nvml
from moorage.plugins.llama.backends.cuda.errors import OUT_OF_MEMORY, DriverError
from moorage.sdk import Device, Problem


def with_free_memory(devices: Mapping[int, Device], seconds: float) -> list[Device]:
    """Ask the cards, given by ordinal, all at once: one that hangs must not cost the others."""
    nvml.bindings()  # their import is no card's fault, so it comes before the clock starts
    answered = {ordinal: device for ordinal, device in devices.items() if device.problems}

    def ask(ordinal: int) -> None:
        answered[ordinal] = _measured(ordinal, devices[ordinal])

    waiting = [ordinal for ordinal in devices if ordinal not in answered]
    threads = [threading.Thread(target=ask, args=(ordinal,), daemon=True) for ordinal in waiting]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + min(seconds, threading.TIMEOUT_MAX / 2)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [answered.get(ordinal) or _timed_out(device, seconds) for ordinal, device in devices.items()]


def _measured(ordinal: int, device: Device) -> Device:
    from moorage.plugins.llama.backends.cuda import driver

    if device.kind == "integrated":
        # The driver counts file cache as used, a model just read among it. Core bounds this by free RAM.
        return structs.replace(device, free_bytes=device.total_bytes)
    try:
        free = nvml.free_bytes(device.uuid or "")
        if free is None:
            free = driver.free_bytes(ordinal)
    except DriverError as error:
        if error.code == OUT_OF_MEMORY:  # too full for one more context, but not broken
            return device
        return structs.replace(device, problems=(error.problem(f"{device.id} ({device.name})"),))
    return structs.replace(device, free_bytes=min(free, device.total_bytes))


def _timed_out(device: Device, seconds: float) -> Device:
    problem = Problem(
        code="probe_timeout",
        message=f"{device.id} ({device.name}) did not tell its free memory in {seconds:g} s.",
        remedy="It is asked again before each load. If it stays stuck, read `dmesg`, and reboot.",
    )
    return structs.replace(device, problems=(problem,))
