"""The test that a backend must pass on a device. It runs in a child, as a wrong build aborts its process."""

import traceback
from typing import TYPE_CHECKING

from moorage.core.devices.matching import bind
from moorage.core.errors import BackendError, MoorageError, locate
from moorage.core.process.context import ChildContext
from moorage.core.types.engine import Engine, EngineDevice
from moorage.core.types.hardware import Backend, Device
from moorage.core.types.models import Progress

if TYPE_CHECKING:
    from moorage.core.types.engine import Floats

OPENING = "opening it"

# A GPU picks its kernel by the batch: for one token, for a few, and with small or large tiles. These rows
# and batches leave the last tile partly filled, which takes code of its own.
_ROWS, _LENGTH = 160, 256
_BATCHES = (1, 5, 50, 150)

# The most that the typical and the worst error may be, as fractions of a typical entry. Cards may add up in
# half precision, which costs under 1%, as eight-bit weights do; four-bit weights cost about 9%.
_FINE_TOLERANCE = (0.02, 0.1)
_COARSE_TOLERANCE = (0.2, 0.75)


def prove(child: ChildContext, pair: tuple[Backend, Device | None]) -> list[EngineDevice]:
    """Return the device as the engine shows it (with none, every GPU shown), or raise `BackendError`."""
    import numpy.random  # noqa: F401  (imports are slow on a busy machine, which is no fault of the driver)

    child.import_ahead()
    try:
        return _prove(child, *pair)
    except MoorageError:
        raise
    except Exception as error:
        remedy = "Mend or upgrade the plugin that opens it."
        raise BackendError(f"{locate(error)}.", remedy, traceback=traceback.format_exc()) from error


def _prove(child: ChildContext, backend: Backend, device: Device | None) -> list[EngineDevice]:
    child.report(Progress(status=OPENING))
    engine = child.open_engine(backend)
    child.report(Progress(status="listing its devices"))
    shown = list(engine.devices())
    if device is None:
        return [each for each in shown if each.kind != "cpu"]
    target = bind(shown, [device]).get(device.id)
    if target is None:
        raise BackendError("It loads, but does not show this device.", problem="device_not_shown")
    for weight_type in engine.weight_types or ("f32",):  # no engine is excused
        for batch in _BATCHES:
            child.report(Progress(status=f"multiplying {weight_type} weights"))
            check_product(engine, target, weight_type, batch)
    return [bind(engine.devices(), [device]).get(device.id, target)]  # with the memory that is left now


def check_product(engine: Engine, device: EngineDevice, weight_type: str, batch: int) -> None:
    """Have the engine multiply matrices that it cannot have seen before, and compare with our own product."""
    import numpy as np

    random = np.random.default_rng()
    weights = random.standard_normal((_ROWS, _LENGTH), dtype=np.float32)
    inputs = random.standard_normal((batch, _LENGTH), dtype=np.float32)
    expected = np.einsum("bk,rk->br", inputs, weights)  # unlike `@`, it wakes no BLAS threads
    product = np.asarray(engine.multiply(device, weights, inputs, weight_type))
    tolerance = _FINE_TOLERANCE if weight_type in engine.precise_weight_types else _COARSE_TOLERANCE
    if fault := _compare(product, expected, *tolerance):
        cause = f"Its product of {weight_type} weights and a batch of {batch} {fault}."
        raise BackendError(cause, problem="wrong_result")


def _compare(product: "Floats", expected: "Floats", typical_limit: float, worst_limit: float) -> str | None:
    import numpy as np

    if product.shape != expected.shape:
        return f"has the shape {product.shape}, not {expected.shape}"
    if not np.isfinite(product).all():
        return "holds NaN or infinity"
    errors = np.abs(product.astype(np.float64) - expected) / np.sqrt(np.mean(expected**2))
    typical, worst = np.sqrt(np.mean(errors**2)), errors.max()
    if typical > typical_limit or worst > worst_limit:
        return f"is off by {typical:.0%} on average, and by {worst:.0%} at worst"
    return None
