"""What an encoder does to each row between its products: ggml's `GELU` and `NORM`."""

import math
from collections.abc import Callable
from operator import add

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.kernels.codegen.graph import Team, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    BOOL,
    F32,
    I32,
    Value,
    Variable,
    as_value,
    constant,
    fma,
    loop,
    minimum,
    reduce_lanes,
    sqrt,
    when,
)
from moorage.plugins.llama.kernels.codegen.softmax import exp2
from moorage.plugins.llama.kernels.codegen.targets import Target

_GELU_FACTOR = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
_LARGEST_POWER = 60


class RowWise:
    """Implements `Operation`. The result may lie where the input does."""

    def __init__(self, target: Target) -> None:
        self._lanes, self._floats = target.lanes, target.floats

    def accepts(self, node: Tensor) -> Value:
        accepted = Variable(constant(BOOL, 0))
        is_gelu = node.has_operation("UNARY") & node.parameter(I32, 0).equals(ggml.unary_named("GELU"))
        with when(is_gelu | node.has_operation("NORM")):
            inputs = Tensor(node.source(0))
            accepted.set(
                inputs.has_type("F32") & inputs.strides[0].equals(4) & (node.shape[0] % self._lanes).equals(0)
            )
        return accepted

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value:
        return as_value(0)

    def compute(self, node: Tensor, team: Team) -> None:
        inputs, (width, rows, matrices, batches) = Tensor(node.source(0)), node.shape
        for row in loop(*team.share(rows * matrices * batches)):
            indices = row % rows, row // rows % matrices, row // (rows * matrices)
            source, result = inputs.row(*indices), node.row(*indices)
            with when(node.has_operation("UNARY")):
                self._map(_gelu, source, result, width)
            with when(node.has_operation("NORM")):
                self._normalize(source, result, width, node.parameter(F32, 0))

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


def _gelu(value: Value) -> Value:
    """The approximation by tanh, written as a sigmoid."""
    power = fma(value * value, 0.044715 * _GELU_FACTOR, _GELU_FACTOR) * value
    return value / (exp2(minimum(_LARGEST_POWER, power)) + 1)
