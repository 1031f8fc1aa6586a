"""Loads compiled kernels into this process, and has ggml's CPU backend ask them about each node.

The backend keeps a list of extra buffer types, each of which may take a node over, on the backend's own
threads. A kernel joins that list as a buffer type that never holds a buffer: it reads weights wherever they
lie.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, addressof, c_size_t, c_void_p
from functools import cache

import llvmlite.binding as llvm

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.abi import Vector
from moorage.plugins.llama.bindings.native import bind
from moorage.plugins.llama.kernels.layouts import BufferType

_EXTRA_BUFFER_TYPES = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"
_MOST_ENTRIES = 64


class LinkedKernel:
    """It stays loaded for the life of the process."""

    def __init__(self, code: bytes) -> None:
        self._find = find = load_object(code)
        # Each class has two destructors, then two methods. Those that are left null are never called.
        self._tables = (
            (c_void_p * 4)(None, None, None, find("get_tensor_traits")),
            (c_void_p * 4)(None, None, find("work_size"), find("compute_forward")),
        )
        self._objects = (c_void_p * 2)(*map(addressof, self._tables))
        self.buffer_type = BufferType(context=addressof(self._objects))

    def accepts(self, node: int) -> bool:
        """Whether it would compute this node of a graph."""
        return bool(
            ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)(self._find("get_tensor_traits"))(
                self._objects, node
            )
        )


link = cache(LinkedKernel)


def load_object(code: bytes) -> Callable[[str], int]:
    """Return what finds the address of each of its functions. They last as long as that does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.add_symbol("ggml_barrier", ctypes.cast(bind("ggml_barrier", None), c_void_p).value)
    machine = llvm.Target.from_default_triple().create_target_machine()
    library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    library.add_object_file(llvm.ObjectFileRef.from_data(code))
    library.finalize_object()
    find: Callable[[str], int] = library.get_function_address
    return find


@cache
def can_join() -> bool:
    """Whether the engine exports its list, which it does not on Windows."""
    try:
        bind(_EXTRA_BUFFER_TYPES, None)
    except AttributeError:
        return False
    return ctypes.sizeof(c_void_p) == 8


def activate(kernels: Sequence[LinkedKernel]) -> None:
    """From now on these, and no others, compute in this process. Call it while no graph is running."""
    vector, own_end = _extra_buffer_types()
    (c_void_p * len(kernels)).from_address(own_end)[:] = [addressof(each.buffer_type) for each in kernels]
    vector.end = own_end + 8 * len(kernels)


@cache
def _extra_buffer_types() -> tuple[Vector, int]:
    """The list, with room made in it, and where the engine's own entries end."""
    cpu = ggml.device_of_type(ggml.DeviceType.CPU) or 0
    # The model loader reads a copy that is made at the first call. Ours must not be in it.
    listing = ggml.registry_function(
        ggml.device_registry(cpu), "ggml_backend_dev_get_extra_bufts", c_void_p, c_void_p
    )
    assert listing
    listing(cpu)
    vector: Vector = bind(_EXTRA_BUFFER_TYPES, POINTER(Vector))().contents
    size, begin = vector.end - vector.begin, bind("_Znwm", c_void_p, c_size_t)(8 * _MOST_ENTRIES)
    ctypes.memmove(begin, vector.begin, size)
    vector.begin, vector.end, vector.limit = begin, begin + size, begin + 8 * _MOST_ENTRIES
    return vector, vector.end
