"""The driver API, through cuda-python, with failures as exceptions."""

import re
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver  # type: ignore[import-untyped]

from moorage.plugins.llama.backends.cuda.errors import DriverError

_Attribute = driver.CUdevice_attribute


class Card(NamedTuple):
    name: str
    uuid: str
    pci: str
    capability: str
    total_bytes: int
    bandwidth: float
    integrated: bool
    compute_mode: int


def version() -> str:
    """The newest CUDA that the driver can run, as in `12.4`."""
    number = _call(driver.cuDriverGetVersion)
    return f"{number // 1000}.{number % 1000 // 10}"


def count_cards() -> int:
    _call(driver.cuInit, 0)
    return int(_call(driver.cuDeviceGetCount))


def describe(ordinal: int) -> Card:
    """Creates no context, so it takes no memory on the card."""
    handle = _call(driver.cuDeviceGet, ordinal)

    def attribute(name: str) -> int:
        return int(
            _call(driver.cuDeviceGetAttribute, getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        )

    name = _text(_call(driver.cuDeviceGetName, 256, handle))
    number = uuid.UUID(bytes=bytes(_call(driver.cuDeviceGetUuid_v2, handle).bytes))
    return Card(
        name=name,
        uuid=f"{'MIG' if ' MIG ' in name else 'GPU'}-{number}",
        pci=_text(_call(driver.cuDeviceGetPCIBusId, 32, handle)).lower(),
        capability=f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
        total_bytes=int(_call(driver.cuDeviceTotalMem, handle)),
        # The clock is in kHz, and the bus, in bits, moves data twice a cycle.
        bandwidth=attribute("MEMORY_CLOCK_RATE") * 1000 * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        integrated=bool(attribute("INTEGRATED")),
        compute_mode=attribute("COMPUTE_MODE"),
    )


def free_bytes(ordinal: int) -> int:
    """Needs a context for a moment, whose own memory then counts as used."""
    handle = _call(driver.cuDeviceGet, ordinal)
    context = _call(driver.cuDevicePrimaryCtxRetain, handle)
    try:
        _call(driver.cuCtxPushCurrent, context)
        try:
            return int(_call(driver.cuMemGetInfo))
        finally:
            driver.cuCtxPopCurrent()
    finally:
        driver.cuDevicePrimaryCtxRelease(handle)


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The call's first result."""
    try:
        status, *results = function(*arguments)
    except ValueError as error:  # the bindings raise this for a code that they do not know
        code = re.match(r"\d+", str(error))
        raise DriverError(function.__name__, int(code[0]) if code else None, str(error)) from error
    except RuntimeError as error:  # the driver lacks the function
        raise DriverError(function.__name__, None, str(error)) from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(function.__name__, int(status), status.name)
    return next(iter(results), None)


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace").strip()
