"""The parts of ggml that llama-cpp-python does not bind. Pointers are plain integers, and NULL is None."""

from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_void_p,
)
from enum import IntEnum
from itertools import count
from typing import Any

from moorage.plugins.llama.bindings.native import bind, llama


class DeviceType(IntEnum):
    CPU = 0
    GPU = 1
    INTEGRATED = 2
    ACCELERATOR = 3


class DeviceProperties(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("capabilities", c_bool * 5),
    )


class InitParameters(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p

# The registry of backends
backend_register: Callable[[int], None] = bind("ggml_backend_register", None, _P)
registry_count: Callable[[], int] = bind("ggml_backend_reg_count", c_size_t)
registry_at: Callable[[int], int] = bind("ggml_backend_reg_get", _P, c_size_t)
registry_name: Callable[[int], bytes] = bind("ggml_backend_reg_name", c_char_p, _P)
registry_device_count: Callable[[int], int] = bind("ggml_backend_reg_dev_count", c_size_t, _P)
registry_device: Callable[[int, int], int] = bind("ggml_backend_reg_dev_get", _P, _P, c_size_t)
_registry_address: Callable[[int, bytes], int | None] = bind(
    "ggml_backend_reg_get_proc_address", _P, _P, c_char_p
)

# Devices and their kinds of buffer
device_of_type: Callable[[int], int | None] = bind("ggml_backend_dev_by_type", _P, c_int)
device_name: Callable[[int], bytes] = bind("ggml_backend_dev_name", c_char_p, _P)
device_type: Callable[[int], int] = bind("ggml_backend_dev_type", c_int, _P)
device_registry: Callable[[int], int] = bind("ggml_backend_dev_backend_reg", _P, _P)
device_properties: Callable[[int, DeviceProperties], None] = bind(
    "ggml_backend_dev_get_props", None, _P, POINTER(DeviceProperties)
)
device_start: Callable[[int, None], int | None] = bind("ggml_backend_dev_init", _P, _P, c_char_p)
device_buffer_type: Callable[[int], int] = bind("ggml_backend_dev_buffer_type", _P, _P)
cpu_buffer_type: Callable[[], int] = bind("ggml_backend_cpu_buffer_type", _P)
buffer_type_is_host: Callable[[int], bool] = bind("ggml_backend_buft_is_host", c_bool, _P)
buffer_is_host: Callable[[int], bool] = bind("ggml_backend_buffer_is_host", c_bool, _P)
buffer_type_device: Callable[[int], int | None] = bind("ggml_backend_buft_get_device", _P, _P)

# Tensors and graphs
init: Callable[[InitParameters], int] = bind("ggml_init", _P, InitParameters)
free: Callable[[int], None] = bind("ggml_free", None, _P)
tensor_overhead: Callable[[], int] = bind("ggml_tensor_overhead", c_size_t)
graph_overhead: Callable[[], int] = bind("ggml_graph_overhead", c_size_t)
new_matrix: Callable[[int, int, int, int], int] = bind("ggml_new_tensor_2d", _P, _P, c_int, c_int64, c_int64)
new_cube: Callable[..., int] = bind("ggml_new_tensor_3d", _P, _P, c_int, c_int64, c_int64, c_int64)
tensor_bytes: Callable[[int], int] = bind("ggml_nbytes", c_size_t, _P)
attend: Callable[..., int] = bind("ggml_flash_attn_ext", _P, _P, _P, _P, _P, _P, c_float, c_float, c_float)
permute: Callable[..., int] = bind("ggml_permute", _P, _P, _P, c_int, c_int, c_int, c_int)
mul_mat: Callable[[int, int, int], int] = bind("ggml_mul_mat", _P, _P, _P, _P)
new_graph: Callable[[int], int] = bind("ggml_new_graph", _P, _P)
extend_graph: Callable[[int, int], None] = bind("ggml_build_forward_expand", None, _P, _P)
row_size: Callable[[int, int], int] = bind("ggml_row_size", c_size_t, c_int, c_int64)
quantize_rows: Callable[[int, int, int, int, int, int, None], int] = bind(
    "ggml_quantize_chunk", c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P
)

# Computing on one started device
allocate_tensors: Callable[[int, int], int | None] = bind("ggml_backend_alloc_ctx_tensors", _P, _P, _P)
allocate_tensors_as: Callable[[int, int], int | None] = bind(
    "ggml_backend_alloc_ctx_tensors_from_buft", _P, _P, _P
)
clear_buffer: Callable[[int, int], None] = bind("ggml_backend_buffer_clear", None, _P, c_uint8)
free_buffer: Callable[[int], None] = bind("ggml_backend_buffer_free", None, _P)
write_tensor: Callable[[int, int, int, int], None] = bind(
    "ggml_backend_tensor_set", None, _P, _P, c_size_t, c_size_t
)
read_tensor: Callable[[int, int, int, int], None] = bind(
    "ggml_backend_tensor_get", None, _P, _P, c_size_t, c_size_t
)
device_supports_operation: Callable[[int, int], bool] = bind("ggml_backend_dev_supports_op", c_bool, _P, _P)
supports_operation: Callable[[int, int], bool] = bind("ggml_backend_supports_op", c_bool, _P, _P)
compute: Callable[[int, int], int] = bind("ggml_backend_graph_compute", c_int, _P, _P)
stop: Callable[[int], None] = bind("ggml_backend_free", None, _P)

_type_name: Callable[[int], bytes] = bind("ggml_type_name", c_char_p, c_int)
_operation_name: Callable[[int], bytes] = bind("ggml_op_name", c_char_p, c_int)
_unary_name: Callable[[int], bytes] = bind("ggml_unary_op_name", c_char_p, c_int)


def registry_function(registry: int, name: str, result: Any, *arguments: Any) -> Callable[..., Any] | None:
    """One of the functions that a backend offers by name, or None if it has no such one."""
    address = _registry_address(registry, name.encode())
    return None if address is None else CFUNCTYPE(result, *arguments)(address)


def type_named(name: str) -> int:
    """The `ggml_type` that a name such as `q8_0` stands for."""
    return next(
        number
        for number in range(llama.GGML_TYPE_COUNT)
        if _type_name(number).lower() == name.lower().encode()
    )


def operation_named(name: str) -> int:
    """The `ggml_op` that a name such as `MUL_MAT` stands for.

    There must be one: nothing says where they end.
    """
    return next(number for number in count() if _operation_name(number) == name.encode())


def unary_named(name: str) -> int:
    """Likewise, the `ggml_unary_op` for a name such as `GELU`."""
    return next(number for number in count() if _unary_name(number) == name.encode())
