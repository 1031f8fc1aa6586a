"""Single nodes of a graph, made from numpy arrays, each with the answer that numpy gives for it."""

import ctypes
from ctypes import POINTER, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.native import bind
from moorage.plugins.llama.kernels.layouts import Tensor
from moorage.sdk import MIB

Array: TypeAlias = NDArray[Any]

_P = c_void_p
_new_tensor = bind("ggml_new_tensor", _P, _P, c_int, c_int, POINTER(c_int64))
_reshape = bind("ggml_reshape_3d", _P, _P, _P, c_int64, c_int64, c_int64)
_mul_mat_id = bind("ggml_mul_mat_id", _P, _P, _P, _P, _P)
_attend = bind("ggml_flash_attn_ext_rows", _P, _P, _P, _P, _P, _P, _P, c_float, c_float, c_float)
_add_sinks = bind("ggml_flash_attn_ext_add_sinks", None, _P, _P)
_gelu = bind("ggml_gelu", _P, _P, _P)
_norm = bind("ggml_norm", _P, _P, _P, c_float)
_pad = bind("ggml_pad", _P, _P, _P, c_int, c_int, c_int, c_int)
_cast = bind("ggml_cast", _P, _P, _P, c_int)
_compute = bind("ggml_graph_compute_with_ctx", c_int, _P, _P, c_int)


@dataclass(frozen=True)
class Stored:
    """Rows in one of ggml's types. The last axis of `data` is their bytes."""

    kind: str
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, values: Array, kind: str) -> "Stored":
        floats, number = np.ascontiguousarray(values, np.float32), ggml.type_named(kind)
        *rows, width = floats.shape
        data = np.empty((*rows, ggml.row_size(number, width)), np.uint8)
        ggml.quantize_rows(number, floats.ctypes.data, data.ctypes.data, 0, floats.size // width, width, None)
        return cls(kind, data)

    @property
    def values(self) -> NDArray[np.float64]:
        """As the gguf package reads them, which shares no code with the engine or with the kernels."""
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind]).astype(np.float64)


class Graph:
    """Holds its tensors, and their data, in `memory`. Its axes are numpy's, which are ggml's in reverse."""

    def __init__(self, memory: NDArray[np.uint8] | None = None) -> None:
        self.memory = np.empty(64 * MIB, np.uint8) if memory is None else memory
        self.context = ggml.init(ggml.InitParameters(self.memory.nbytes, self.memory.ctypes.data, False))

    def close(self) -> None:
        ggml.free(self.context)

    def tensor(self, content: "Stored | Array | None") -> int | None:
        if content is None:
            return None
        if isinstance(content, Stored):
            kind, data, shape = content.kind, content.data, content.values.shape
        else:
            kind, data, shape = f"{content.dtype.kind}{8 * content.itemsize}", content, content.shape
        tensor: int = _new_tensor(
            self.context, ggml.type_named(kind), len(shape), (c_int64 * 4)(*shape[::-1])
        )
        ctypes.memmove(Tensor.from_address(tensor).data, data.tobytes(), data.nbytes)
        return tensor

    def compute(self, node: int, threads: int) -> None:
        graph = ggml.new_graph(self.context)
        ggml.extend_graph(graph, node)
        _compute(self.context, graph, threads)

    @staticmethod
    def result(node: int) -> Array:
        """A view of it, with all four axes."""
        tensor = Tensor.from_address(node)
        data = ctypes.cast(tensor.data, POINTER(ctypes.c_uint8))
        rows = np.ctypeslib.as_array(data, (*tensor.ne[:0:-1], tensor.nb[1]))
        return rows.view(f"f{tensor.nb[0]}")


@dataclass(frozen=True)
class Product:
    weights: Stored
    """By matrix, row and column."""
    inputs: NDArray[np.float32]
    """By matrix, token and column. With experts: by token, choice and column, where one row may serve all."""
    experts: NDArray[np.int32] | None = None
    """The matrix for each token and choice, or -1 for none."""

    def node(self, graph: Graph) -> int:
        weights, inputs = graph.tensor(self.weights) or 0, graph.tensor(self.inputs) or 0
        if self.experts is None:
            return ggml.mul_mat(graph.context, weights, inputs)
        return int(_mul_mat_id(graph.context, weights, inputs, graph.tensor(self.experts)))

    def answer(self) -> Array:
        weights = self.weights.values
        if self.experts is None:
            weights = np.repeat(weights, len(self.inputs) // len(weights), axis=0)
            return np.asarray(np.einsum("mtc,mrc->mtr", self.inputs, weights)[None])
        inputs = np.broadcast_to(self.inputs, (*self.experts.shape, weights.shape[-1]))
        products = np.einsum("tec,terc->ter", inputs, weights[self.experts])
        return np.where(self.experts[..., None] < 0, 0, products)[None]


@dataclass(frozen=True, kw_only=True)
class Attending:
    queries: NDArray[np.float32]
    """By slice of the batch, token, head and column."""
    keys: Stored
    values: Stored
    """Both by cell, head and column."""
    mask: NDArray[np.float16] | None = None
    """By slice, token and column."""
    cells: NDArray[np.int32] | None = None
    """For each slice, the cell that each of the mask's columns stands for, or -1."""
    positions: NDArray[np.int32] | None = None
    """Of each cell."""
    sinks: NDArray[np.float32] | None = None
    scale: float = 0.125
    soft_cap: float = 0
    alibi: float = 0

    def node(self, graph: Graph) -> int:
        cells, heads, _ = self.keys.data.shape
        cache = graph.tensor(
            Stored(self.keys.kind, self.keys.data.reshape(cells, -1))
        )  # as the engine has it
        if cache and (positions := graph.tensor(self.positions)):
            Tensor.from_address(cache).extra = Tensor.from_address(positions).data
        keys = _reshape(graph.context, cache, self.queries.shape[-1], heads, cells)
        queries, values = graph.tensor(self.queries), graph.tensor(self.values)
        views = [ggml.permute(graph.context, tensor, 0, 2, 1, 3) for tensor in (queries, keys, values)]
        mask = graph.tensor(None if self.mask is None else self.mask[:, None])
        node: int = _attend(
            graph.context, *views, mask, graph.tensor(self.cells), self.scale, self.alibi, self.soft_cap
        )
        _add_sinks(node, graph.tensor(self.sinks))
        return node

    def answer(self) -> Array:
        slices, _, heads, _ = self.queries.shape
        cells = np.tile(np.arange(len(self.keys.data)), (slices, 1)) if self.cells is None else self.cells
        keys, values = (
            np.repeat(each.values[cells], heads // each.data.shape[1], axis=2)
            for each in (self.keys, self.values)
        )
        scores = np.einsum("sthc,skhc->sthk", self.queries, keys) * self.scale
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        if self.mask is not None:
            scores += self.mask[:, :, None] * _alibi_slopes(self.alibi, heads)[:, None]
        scores = np.where(cells[:, None, None] < 0, -np.inf, scores)
        sinks = np.full(heads, -1e30) if self.sinks is None else self.sinks
        largest = np.maximum(scores.max(-1), sinks)
        weights = np.exp(scores - largest[..., None])
        totals = weights.sum(-1) + np.exp(sinks - largest)
        return np.asarray(np.einsum("sthk,skhc->sthc", weights / totals[..., None], values))


@dataclass(frozen=True)
class Gelu:
    inputs: NDArray[np.float32]
    """With all four axes."""

    def node(self, graph: Graph) -> int:
        return int(_gelu(graph.context, graph.tensor(self.inputs)))

    def answer(self) -> Array:
        x = self.inputs.astype(np.float64)
        return np.asarray(x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))))


@dataclass(frozen=True)
class Norm:
    inputs: NDArray[np.float32]
    """With all four axes."""
    epsilon: float = 1e-5

    def node(self, graph: Graph) -> int:
        return int(_norm(graph.context, graph.tensor(self.inputs), self.epsilon))

    def answer(self) -> Array:
        x = self.inputs.astype(np.float64)
        return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.epsilon))


@dataclass(frozen=True)
class Pad:
    inputs: NDArray[np.float32]
    """With all four axes."""
    zeros: tuple[int, int, int]
    """How many to add at the end of each axis but the last."""

    def node(self, graph: Graph) -> int:
        return int(_pad(graph.context, graph.tensor(self.inputs), 0, *self.zeros[::-1]))

    def answer(self) -> Array:
        return np.pad(self.inputs, [(0, count) for count in (*self.zeros, 0)])


@dataclass(frozen=True)
class Cast:
    """To F16, with the two middle axes exchanged, as for attention's keys."""

    inputs: NDArray[np.float32]

    def node(self, graph: Graph) -> int:
        view = ggml.permute(graph.context, graph.tensor(self.inputs), 0, 2, 1, 3)
        return int(_cast(graph.context, view, ggml.type_named("f16")))

    def answer(self) -> Array:
        return self.inputs.swapaxes(1, 2).astype(np.float16).astype(np.float64)


Case: TypeAlias = Product | Attending | Gelu | Norm | Pad | Cast


def _alibi_slopes(most_bias: float, heads: int) -> Array:
    power = 2 ** (heads.bit_length() - 1)
    ranks = np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5])
    return np.asarray(2 ** (-most_bias * ranks / power))
