"""The CPU's threads. Without a pool, a build that lacks OpenMP makes and joins them for every graph."""

import ctypes
from functools import cache

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.native import bind

_PARAMETER_BYTES = 1024  # more than `ggml_threadpool_params` takes; ggml fills it in

_default_parameters = bind("ggml_threadpool_params_init", None, ctypes.c_void_p, ctypes.c_int)
_attach = bind("llama_attach_threadpool", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def attach_pool(context: object, threads: int) -> None:
    _attach(context, _pool(threads), None)


@cache
def _pool(threads: int) -> int | None:
    """Shared by a model and its draft, which take turns, and kept through every resize."""
    cpu = ggml.device_registry(ggml.device_of_type(ggml.DeviceType.CPU) or 0)
    create = ggml.registry_function(cpu, "ggml_threadpool_new", ctypes.c_void_p, ctypes.c_void_p)
    parameters = ctypes.create_string_buffer(_PARAMETER_BYTES)
    _default_parameters(parameters, threads)
    return create(parameters) if create else None
