"""What an encoder does to each row between its products: ggml's `GELU` and `NORM`, and its `PAD` and `CPY`.

The engine pads the keys and values of even one short text to 256 tokens, and then casts them to F16.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from operator import add, and_, lt

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.kernels.codegen.graph import Team, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    BOOL,
    F16,
    F32,
    I32,
    Value,
    Variable,
    as_value,
    clear_bytes,
    constant,
    copy_bytes,
    fma,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    select,
    sqrt,
    when,
)
from moorage.plugins.llama.kernels.codegen.softmax import exp2
from moorage.plugins.llama.kernels.codegen.targets import Target

_GELU_FACTOR = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
_LARGEST_POWER = 60
_OTHER_PADDING = (0, 1, 2, 4, 6, 8)
"""The parameters of `PAD` that are for anything but rows of zeros at the end."""


class RowWise:
    """Implements `Operation`. The result may lie where the input does."""

    def __init__(self, target: Target) -> None:
        self._lanes, self._floats = target.lanes, target.floats

    def accepts(self, node: Tensor) -> Value:
        accepted = Variable(constant(BOOL, 0))
        is_gelu = node.has_operation("UNARY") & node.parameter(I32, 0).equals(ggml.unary_named("GELU"))
        pads = reduce(
            and_, (node.parameter(I32, at).equals(0) for at in _OTHER_PADDING), node.has_operation("PAD")
        )
        casts = node.has_operation("CPY") & node.has_type("F16") & node.strides[0].equals(2)
        with when(is_gelu | node.has_operation("NORM") | pads | casts):
            inputs = Tensor(node.source(0))
            is_alike = reduce(and_, map(Value.equals, inputs.shape, node.shape))
            accepted.set(
                (is_alike | pads)
                & inputs.has_type("F32")
                & inputs.strides[0].equals(4)
                & (node.shape[0] % self._lanes).equals(0)
            )
        return accepted

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value:
        return as_value(0)

    def compute(self, node: Tensor, team: Team) -> None:
        inputs, width = Tensor(node.source(0)), node.shape[0]
        for indices in _rows(node, team):
            source, result = inputs.row(*indices), node.row(*indices)
            with when(node.has_operation("UNARY")):
                self._map(_gelu, source, result, width)
            with when(node.has_operation("NORM")):
                self._normalize(source, result, width, node.parameter(F32, 0))
            with when(node.has_operation("CPY")):
                self._map(lambda value: value.to(F16), source, result, width)
            with when(node.has_operation("PAD")):
                is_given = reduce(and_, map(lt, indices, inputs.shape[1:]))
                with when(is_given):
                    copy_bytes(result, source, 4 * width)
                with when(~is_given):
                    clear_bytes(result, 4 * width)

    def _normalize(self, source: Value, result: Value, width: Value, epsilon: Value) -> None:
        mean = self._mean(lambda value: value, source, width)
        factor = 1 / sqrt(self._mean(lambda value: (value - mean) * (value - mean), source, width) + epsilon)
        self._map(lambda value: (value - mean) * factor, source, result, width)

    def _map(self, function: Callable[[Value], Value], source: Value, result: Value, width: Value) -> None:
        for index in loop(0, width // self._lanes):
            result.store(function(source.load(self._floats, index)), index)

    def _mean(self, function: Callable[[Value], Value], source: Value, width: Value) -> Value:
        total = Variable(constant(self._floats, 0))
        for index in loop(0, width // self._lanes):
            total.set(total + function(source.load(self._floats, index)))
        return reduce_lanes(add, total) / width.to(F32)


def _rows(node: Tensor, team: Team) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over a thread's rows. Sharing out the longer axis keeps each token on one core."""
    _, rows, matrices, batches = node.shape
    by_matrix = matrices > rows
    for batch in loop(0, batches):
        for outer in loop(*team.share(maximum(rows, matrices))):
            for inner in loop(0, minimum(rows, matrices)):
                yield select(by_matrix, inner, outer), select(by_matrix, outer, inner), batch


def _gelu(value: Value) -> Value:
    """The approximation by tanh, written as a sigmoid."""
    power = fma(value * value, 0.044715 * _GELU_FACTOR, _GELU_FACTOR) * value
    return value / (exp2(minimum(_LARGEST_POWER, power)) + 1)
