"""The CPU copies some types of weights into layouts of its own, for quicker kernels."""

from contextlib import ExitStack
from ctypes import POINTER, c_void_p
from itertools import count, takewhile

from moorage.plugins.llama.bindings import ggml

_TENSORS = 3


def buffer_type_for(device: int, kind: int, width: int) -> int:
    """Where a load that may repack weights would put a matrix of this type."""
    registry = ggml.device_registry(device)
    listing = ggml.registry_function(
        registry, "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p
    )
    extras = listing(device) if listing else None
    for buffer_type in takewhile(bool, (extras[index] for index in count())) if extras else ():
        with ExitStack() as cleanup:
            context = ggml.init(ggml.InitParameters(_TENSORS * ggml.tensor_overhead(), None, True))
            cleanup.callback(ggml.free, context)
            weights = ggml.new_matrix(context, kind, width, 64)
            if buffer := ggml.allocate_tensors_as(context, buffer_type):
                cleanup.callback(ggml.free_buffer, buffer)
                inputs = ggml.new_matrix(context, ggml.type_named("f32"), width, 512)
                if ggml.device_supports_operation(device, ggml.mul_mat(context, weights, inputs)):
                    return int(buffer_type)
    return ggml.device_buffer_type(device)
