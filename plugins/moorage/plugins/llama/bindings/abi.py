"""All that Moorage knows of the engine's C++ interface: mangled names, and the layouts of a few objects.

It holds for GNU's C++ library on 64-bit machines. Anywhere else each function returns None, and its caller
does without. Check this file first when the engine is upgraded.
"""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from ctypes import Structure, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any, NamedTuple

from moorage.plugins.llama.bindings.native import bind

# A function that takes a `std::string` tells GNU's library, in its new ABI and in the old one of the engine's
# prebuilt wheels. The functions that are called have the same names everywhere. Strings and lists have
# another layout in the old ABI, so nothing here may read one, or any member that follows one.
_GNU_ONLY = (
    "_Z20llm_arch_from_stringRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "_Z20llm_arch_from_stringRKSs",
)
_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
_PROJECTOR_USAGE = "_Z21mtmd_get_memory_usagePKc19mtmd_context_params"
_BACKEND_OF = "_ZNK13llama_context16backend_from_devEP19ggml_backend_device"
_LAYER_DEVICE = "_ZNK11llama_model9dev_layerEi"
_OUTPUT_DEVICE = "_ZNK11llama_model10dev_outputEv"
_LAYER_IDS = "_ZNK14llama_kv_cache13get_layer_idsEv"
_KEYS = "_ZNK14llama_kv_cache13get_k_storageEi"
_CELLS = "_ZNK14llama_kv_cache9get_cellsEi"
_POSITIONS_OFFSET = 56  # in `llama_kv_cells`, after a `bool` and a `std::set`
_INNER_MEMORIES = {
    b"19llama_kv_cache_iswa": ("_ZNK19llama_kv_cache_iswa8get_baseEv", "_ZNK19llama_kv_cache_iswa7get_swaEv"),
    b"19llama_memory_hybrid": ("_ZNK19llama_memory_hybrid12get_mem_attnEv",),
    b"24llama_memory_hybrid_iswa": ("_ZNK24llama_memory_hybrid_iswa12get_mem_attnEv",),
}
_DELETE = "_ZdlPv"
_MOST_ENTRIES = 256


class _Node(Structure):
    """The links of a red-black tree. The key and the value follow them in memory."""

    _fields_ = (("colour", c_int), ("parent", c_void_p), ("left", c_void_p), ("right", c_void_p))


class _Map(Structure):
    _fields_ = (("comparison", c_size_t), ("header", _Node), ("size", c_size_t))


class Vector(Structure):
    """A `std::vector`: three addresses."""

    _fields_ = (("begin", c_size_t), ("end", c_size_t), ("limit", c_size_t))


class _ProjectorUsage(Structure):
    _fields_ = (("by_device", _Map), ("image_max_tokens", c_int), ("use_non_causal", c_bool))


class Sizes(NamedTuple):
    """Bytes of memory, by what they are for."""

    weights: int = 0
    kv: int = 0
    compute: int = 0


class ProjectorUsage(NamedTuple):
    total_bytes: int
    """0 if the projector cannot be loaded."""
    image_max_tokens: int
    non_causal: bool


def memory_breakdown(context: int) -> dict[int, Sizes] | None:
    """What a context and its model hold, or would hold, by ggml buffer type."""
    function = _function(_BREAKDOWN, _Map, c_void_p)
    entries = None if function is None else _take_entries(function(context), words=4)
    return {key: Sizes(*sizes) for key, *sizes in entries} if entries else None


def projector_usage(library: ctypes.CDLL, path: bytes, params: Structure) -> ProjectorUsage | None:
    """What a projector would hold. `library` is libmtmd."""
    if not _is_known_library() or not hasattr(library, _PROJECTOR_USAGE):
        return None
    function = ctypes.CFUNCTYPE(_ProjectorUsage, c_char_p, type(params))((_PROJECTOR_USAGE, library))
    usage = function(path, params)
    entries = _take_entries(usage.by_device, words=2)
    if entries is None:
        return None
    return ProjectorUsage(
        sum(size for _device, size in entries), usage.image_max_tokens, usage.use_non_causal
    )


def backend_of(context: int, device: int) -> int | None:
    """The ggml backend with which a context computes on a device."""
    function = _function(_BACKEND_OF, c_void_p, c_void_p, c_void_p)
    return None if function is None else function(context, device)


def layer_devices(model: int, blocks: int) -> list[int] | None:
    """The ggml device of each of a model's blocks, and last of its output layer."""
    of_block = _function(_LAYER_DEVICE, c_void_p, c_void_p, c_int)
    of_output = _function(_OUTPUT_DEVICE, c_void_p, c_void_p)
    if of_block is None or of_output is None:
        return None
    return [*(of_block(model, block) for block in range(blocks)), of_output(model)]


def cell_positions(memory: int | None) -> Iterator[tuple[int, int]]:
    """Each layer's tensor of keys, with the address of its cells' positions, which never move.

    It gives nothing for a kind of memory that is not known here.
    """
    if not memory or not _is_known_library():
        return
    type_info = c_size_t.from_address(c_size_t.from_address(memory).value - 8).value
    kind = c_char_p.from_address(type_info + 8).value or b""
    for getter in _INNER_MEMORIES.get(kind, ()):
        yield from cell_positions(bind(getter, c_void_p, c_void_p)(memory))
    if kind == b"14llama_kv_cache":
        positions = Vector.from_address(
            bind(_CELLS, c_size_t, c_void_p, c_int)(memory, 0) + _POSITIONS_OFFSET
        )
        ids = bind(_LAYER_IDS, Vector, c_void_p)(memory)
        layers = list((c_uint32 * ((ids.end - ids.begin) // 4)).from_address(ids.begin))
        bind(_DELETE, None, c_void_p)(ids.begin)
        for layer in layers:
            yield bind(_KEYS, c_size_t, c_void_p, c_int)(memory, layer), positions.begin


@cache
def _is_known_library() -> bool:
    for name in _GNU_ONLY:
        with suppress(AttributeError):
            bind(name, None)
            return ctypes.sizeof(c_void_p) == 8
    return False


def _function(name: str, result: Any, *arguments: Any) -> Any:
    try:
        return bind(name, result, *arguments) if _is_known_library() else None
    except AttributeError:
        return None


def _take_entries(tree: _Map, words: int) -> list[list[int]] | None:
    """Read each entry as machine words and free it, as the map's destructor would."""
    if tree.size > _MOST_ENTRIES or bool(tree.size) != bool(tree.header.parent):
        return None
    nodes = list(_walk(tree.header.parent))
    entries = [list((c_size_t * words).from_address(node + ctypes.sizeof(_Node))) for node in nodes]
    delete = bind(_DELETE, None, c_void_p)
    for node in nodes:
        delete(node)
    return entries if len(entries) == tree.size else None


def _walk(address: int | None) -> Iterator[int]:
    # ctypes has moved the map's header, so only the links that lead away from it can be followed.
    if address:
        node = _Node.from_address(address)
        yield from _walk(node.left)
        yield address
        yield from _walk(node.right)
