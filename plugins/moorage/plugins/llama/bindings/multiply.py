"""One matrix product on one device, which core checks before it trusts a backend."""

from contextlib import ExitStack
from ctypes import c_int, c_void_p

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings import engine_log, ggml
from moorage.plugins.llama.bindings.failures import explain, first_error
from moorage.plugins.llama.bindings.repacking import buffer_type_for
from moorage.sdk import BackendError, Floats, MoorageError

_TENSORS = 3
_REPACKED_ROWS = 32
"""Rows are repacked in groups of up to this many."""
_DRIVER_REMEDY = "Check the device's driver, then run `moorage doctor`."


def multiply(device: int, weights: Floats, inputs: Floats, weight_type: str) -> Floats:
    """Compute `inputs @ weights.T`. No scheduler is involved, so the work cannot fall back to the CPU.

    A load may repack weights for other kernels, or leave them as they are. So some rows go each way.
    """
    kind, rows = ggml.type_named(weight_type), len(weights) // 2 // _REPACKED_ROWS * _REPACKED_ROWS
    plain, repacked = ggml.device_buffer_type(device), buffer_type_for(device, kind, weights.shape[1])
    if repacked == plain or not rows:
        return _multiply(device, plain, weights, inputs, weight_type)
    parts = (repacked, weights[:rows]), (plain, weights[rows:])
    return np.hstack(
        [_multiply(device, buffer_type, part, inputs, weight_type) for buffer_type, part in parts]
    )


def _multiply(device: int, buffer_type: int, weights: Floats, inputs: Floats, weight_type: str) -> Floats:
    name = ggml.device_name(device).decode()
    kind = ggml.type_named(weight_type)
    stored, inputs = _stored_as(weights, kind), np.ascontiguousarray(inputs, np.float32)
    product = np.empty((len(inputs), len(weights)), np.float32)
    with ExitStack() as cleanup, engine_log.capture() as log:
        backend = ggml.device_start(device, None)
        if backend is None:
            cause = f"{name} could not be started: {first_error(log)}."
            raise BackendError(cause, _DRIVER_REMEDY, problem="driver_unusable")
        cleanup.callback(ggml.stop, backend)
        _use_one_thread(device, backend)

        room = _TENSORS * ggml.tensor_overhead() + ggml.graph_overhead()
        context = ggml.init(ggml.InitParameters(room, None, True))
        cleanup.callback(ggml.free, context)
        left = ggml.new_matrix(context, kind, weights.shape[1], len(weights))
        _allocate(cleanup, context, buffer_type, log, name)
        right = ggml.new_matrix(context, ggml.type_named("f32"), inputs.shape[1], len(inputs))
        result = ggml.mul_mat(context, left, right)
        if not ggml.supports_operation(backend, result):
            raise MoorageError(f"{name} cannot multiply {weight_type} weights.", "Try another backend.")
        graph = ggml.new_graph(context)
        ggml.extend_graph(graph, result)

        _allocate(cleanup, context, ggml.device_buffer_type(device), log, name)
        ggml.write_tensor(left, stored.ctypes.data, 0, stored.nbytes)
        ggml.write_tensor(right, inputs.ctypes.data, 0, inputs.nbytes)
        if ggml.compute(backend, graph) != 0:
            raise explain(log, f"{name} failed to multiply two matrices", _DRIVER_REMEDY)
        ggml.read_tensor(result, product.ctypes.data, 0, product.nbytes)
    return product


def _allocate(
    cleanup: ExitStack, context: int, buffer_type: int, log: engine_log.CapturedLog, name: str
) -> None:
    """Allocate the context's tensors that have no memory yet."""
    if (buffer := ggml.allocate_tensors_as(context, buffer_type)) is None:
        raise explain(log, f"{name} had no room for a small matrix", _DRIVER_REMEDY)
    cleanup.callback(ggml.free_buffer, buffer)


def _stored_as(weights: Floats, kind: int) -> NDArray[np.uint8]:
    source = np.ascontiguousarray(weights, np.float32)
    rows, width = source.shape
    stored = np.empty(rows * ggml.row_size(kind, width), np.uint8)
    ggml.quantize_rows(kind, source.ctypes.data, stored.ctypes.data, 0, rows, width, None)
    return stored


def _use_one_thread(device: int, backend: int) -> None:
    """The CPU's default is four, which spin against each other where the process may use fewer."""
    registry = ggml.device_registry(device)
    setter = ggml.registry_function(registry, "ggml_backend_set_n_threads", None, c_void_p, c_int)
    if setter is not None:
        setter(backend, 1)
