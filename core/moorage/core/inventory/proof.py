"""The test that a backend must pass on a device. It runs in a probe, as a wrong build aborts its process."""

import traceback
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from moorage.core.children.context import ProbeContext
from moorage.core.errors import BackendError, MoorageError
from moorage.core.inventory.matching import bind
from moorage.core.inventory.steps import begin_step, locate
from moorage.core.types.engine import Engine, EngineDevice
from moorage.core.types.hardware import Backend, Device

if TYPE_CHECKING:
    from moorage.core.types.engine import Floats

OPENING = "opening it"

_ROWS, _LENGTH = 128, 256
_BATCHES = (1, 64)  # generating and reading a prompt use different kernels

# The most that the typical and the worst error may be, as fractions of a typical entry. Cards may add up in
# half precision, which costs under 1%, as eight-bit weights do; four-bit weights cost about 9%.
_FINE_TYPES = ("f32", "f16", "q8_0")
_FINE_TOLERANCE = (0.02, 0.1)
_COARSE_TOLERANCE = (0.2, 0.75)


class Attempt(Struct, frozen=True):
    backend: Backend
    device: Device | None
    """None only opens the backend and lists what it shows."""


def prove(probe: ProbeContext, attempt: Attempt) -> list[EngineDevice]:
    """Return the device as the engine shows it (with none, every GPU shown), or raise `BackendError`."""
    _import_ahead(probe)
    try:
        return _prove(probe, attempt)
    except MoorageError:
        raise
    except Exception as error:
        remedy = "Mend or upgrade the plugin that opens it."
        raise BackendError(f"{locate(error)}.", remedy, traceback=traceback.format_exc()) from error


def _prove(probe: ProbeContext, attempt: Attempt) -> list[EngineDevice]:
    begin_step(probe, OPENING)
    engine = probe.open_engine(attempt.backend)
    begin_step(probe, "listing its devices")
    shown = list(engine.devices())
    if attempt.device is None:
        return [device for device in shown if device.kind != "cpu"]
    target = bind(shown, [attempt.device]).get(attempt.device.id)
    if target is None:
        raise BackendError("It loads, but does not show this device.", problem="device_not_shown")
    for weight_type in engine.weight_types or ("f32",):  # no engine is excused
        for batch in _BATCHES:
            begin_step(probe, f"multiplying {weight_type} weights")
            check_product(engine, target, weight_type, batch)
    return [target]


def check_product(engine: Engine, device: EngineDevice, weight_type: str, batch: int) -> None:
    """Have the engine multiply matrices that it cannot have seen before, and compare with our own product."""
    import numpy as np

    random = np.random.default_rng()
    weights = random.standard_normal((_ROWS, _LENGTH), dtype=np.float32)
    inputs = random.standard_normal((batch, _LENGTH), dtype=np.float32)
    expected = np.einsum("bk,rk->br", inputs, weights)  # unlike `@`, it wakes no BLAS threads
    fault = _compare(np.asarray(engine.multiply(device, weights, inputs, weight_type)), expected, weight_type)
    if fault:
        raise BackendError(f"Its product of {weight_type} matrices {fault}.", problem="wrong_result")


def _compare(product: "Floats", expected: "Floats", weight_type: str) -> str | None:
    import numpy as np

    if product.shape != expected.shape:
        return f"has the shape {product.shape}, not {expected.shape}"
    if not np.isfinite(product).all():
        return "holds NaN or infinity"
    errors = np.abs(product.astype(np.float64) - expected) / np.sqrt(np.mean(expected**2))
    typical, worst = np.sqrt(np.mean(errors**2)), errors.max()
    typical_limit, worst_limit = _FINE_TOLERANCE if weight_type in _FINE_TYPES else _COARSE_TOLERANCE
    if typical > typical_limit or worst > worst_limit:
        return f"is off by {typical:.0%} on average, and by {worst:.0%} at worst"
    return None


def _import_ahead(probe: ProbeContext) -> None:
    """Imports are slow on a busy machine, and should not count against the driver's deadline."""
    import numpy.random  # noqa: F401

    for plugin in probe.registry.implementers("moorage_prepare_child"):
        with suppress(Exception):  # opening the backend meets it again, and explains it
            probe.registry.one(plugin, "moorage_prepare_child")
