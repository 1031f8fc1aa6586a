"""The tile loop, and the arithmetic that joins a weight format to an instruction set within it.

Weights are unpacked into a panel that fits the first level of cache, and inputs are prepared once for a whole
product. A tile then multiplies the panel with a few tokens. Each sum is made in one lane, in the order of the
columns, so a token's result is the same to the bit whatever the tile's shape and whoever shares it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from moorage.plugins.llama.kernels.codegen.formats import BFLOAT, Floating, Quantized
from moorage.plugins.llama.kernels.codegen.ir import (
    F32,
    I8,
    I16,
    I32,
    Index,
    Value,
    Variable,
    concatenate,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    select,
    subroutine,
    vector,
    when,
)
from moorage.plugins.llama.kernels.codegen.rows import Rows
from moorage.plugins.llama.kernels.codegen.targets import Shape, Target

ROUNDER = 1.5 * 2**23
"""Adding this to a small float rounds it to a whole number, which then stands in the sum's lowest bits."""

_Sums = Sequence[Sequence[Variable]]


class Arithmetic(ABC):
    """A tile goes through the columns in steps. Weights are unpacked, and inputs prepared, a block at a time."""

    target: Target
    shape: Shape
    block_columns: int
    block_bytes: int
    """Of one row's block, in the file."""
    step_columns: int
    step_vectors: int = 1
    """What a step of one vector of rows takes in the panel."""
    step_input_bytes: int = 4
    """What a step of one token takes."""
    scaled_steps: int = 0
    """How many steps share an input's scale. 0 if inputs have none."""
    depth: int
    """The columns in a panel."""

    @property
    def panel_step_bytes(self) -> int:
        return self.shape.vectors * self.step_vectors * self.target.vector_bytes

    @abstractmethod
    def unpack(self, block: Rows) -> Iterator[Sequence[Value]]:
        """The vectors of each step of a block of weights."""

    @abstractmethod
    def prepare(self, source: Value, prepared: Value) -> None:
        """Write a block of one token's floats as the steps read them."""

    @abstractmethod
    def step(self, weights: Sequence[Value], inputs: Sequence[Value], sums: _Sums) -> None:
        """Add a step's products to `sums[token][vector]`, given where each one's operands are."""

    def add_to(self, total: Value, sums: Value, inputs: Value) -> Value:
        return total + sums


class FloatArithmetic(Arithmetic):
    block_columns, step_columns, depth = 16, 1, 64

    def __init__(self, target: Target, weights: Floating, shape: Shape) -> None:
        self.target, self.weights, self.shape = target, weights, shape
        self.block_bytes = self.block_columns * weights.weight_bytes

    def unpack(self, block: Rows) -> Iterator[Sequence[Value]]:
        for word in block.words(0, self.block_bytes // 4):
            yield from ([column] for column in self.weights.unpack(word))

    def prepare(self, source: Value, prepared: Value) -> None:
        prepared.store(source.load(vector(F32, self.block_columns)))

    def step(self, weights: Sequence[Value], inputs: Sequence[Value], sums: _Sums) -> None:
        columns = [pointer.load(self.target.floats) for pointer in weights]
        for pointer, row in zip(inputs, sums, strict=True):
            factor = pointer.load(F32).splat(self.target.lanes)
            for column, total in zip(columns, row, strict=True):
                total.set(self.multiply_add(column, factor, total))

    def multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        return fma(weights, inputs, total)


class BfloatArithmetic(FloatArithmetic):
    """Where the processor multiplies pairs of BF16, inputs are rounded to that, as the engine's are."""

    step_columns, depth = 2, 128

    def unpack(self, block: Rows) -> Iterator[Sequence[Value]]:
        return ([word] for word in block.words(0, self.block_bytes // 4))

    def prepare(self, source: Value, prepared: Value) -> None:
        bits = source.load(vector(I32, self.block_columns))
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        prepared.store(select(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, nearest_even).to(I16))

    def multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        return self.target.dot_bfloats(total, weights, inputs)


class IntegerArithmetic(Arithmetic):
    """Inputs are rounded to eight bits, with a scale for each block of the weights' length, as the engine's are.

    A step is a group. In the panel that is its codes, its scale and any bias. Among a token's inputs it is
    their codes, then their sum as the weights' zero or bias needs it, then their scale.
    """

    depth = 256

    def __init__(self, target: Target, weights: Quantized) -> None:
        self.target, self.weights, self.shape = target, weights, target.integer_tile
        self.block_columns, self.block_bytes = weights.block_columns, weights.block_bytes
        self.step_columns = weights.group_columns
        self.scaled_steps = weights.block_columns // weights.group_columns
        self._words = weights.group_columns // 4
        self.step_vectors = self._words + 1 + weights.biased
        self.step_input_bytes = weights.group_columns + 8
        self._zero = 0 if target.takes_signed(weights.largest) else weights.zero
        """What is left in the panel's codes, and so must be taken off each dot product."""

    def unpack(self, block: Rows) -> Iterator[Sequence[Value]]:
        for codes, scale, bias in self.weights.unpack(block):
            if table := [value + self._zero for value in self.weights.table]:
                codes = [self.target.look_up(table, word) for word in codes]
            else:
                codes = [(word.view(I8) - (self.weights.zero - self._zero)).view(I32) for word in codes]
            yield [*codes, scale] if bias is None else [*codes, scale, bias]

    def prepare(self, source: Value, prepared: Value) -> None:
        floats = [source.load(self.target.floats, index) for index in range(self.block_columns // self.target.lanes)]
        # Compared as integers, NaN is the largest of all, so it reaches the scale and then the result.
        largest = reduce_lanes(maximum, reduce(maximum, (each.view(I32) & 0x7FFFFFFF for each in floats))).view(F32)
        inverse = select(largest > 1e-35, 127 / largest, 0)
        rounder = constant(F32, ROUNDER).view(I32)
        codes = [fma(each, inverse, ROUNDER).view(I32) - rounder for each in floats]
        count = self.step_columns // self.target.lanes
        for step in range(self.scaled_steps):
            record, group = prepared + step * self.step_input_bytes, codes[step * count : (step + 1) * count]
            total = reduce_lanes(add, reduce(add, group))
            record.store(concatenate(group).to(I8))
            record.store(total.to(F32) if self.weights.biased else total * -self._zero, self._words)
            record.store(largest * (1 / 127), self._words + 1)

    def step(self, weights: Sequence[Value], inputs: Sequence[Value], sums: _Sums) -> None:
        floats, dots = self.target.floats, self._dots(weights, inputs)
        for index, pointer in enumerate(weights):
            scale = pointer.load(floats, self._words)
            for token, row in enumerate(sums):
                row[index].set(fma(dots[token][index].to(F32), scale, row[index]))
        for index, pointer in enumerate(weights if self.weights.biased else ()):
            bias = pointer.load(floats, self._words + 1)
            for token, row in zip(inputs, sums, strict=True):
                row[index].set(fma(bias, token.load(F32, self._words), row[index]))

    def add_to(self, total: Value, sums: Value, inputs: Value) -> Value:
        return fma(sums, inputs.load(F32, self._words + 1), total)

    def _dots(self, weights: Sequence[Value], inputs: Sequence[Value]) -> list[list[Value]]:
        """By token and vector, the exact product of a group's codes."""
        target, largest, zeros = self.target, self.weights.largest, constant(self.target.words, 0)
        starts = [token.load(I32, self._words).splat(target.lanes) if self._zero else zeros for token in inputs]
        dots = [[start] * len(weights) for start in starts]
        if not (length := target.run_length(largest)):
            return self._run(dots, weights, inputs, range(self._words))
        for first in range(0, self._words, length):
            words = range(first, min(first + length, self._words))
            runs = self._run([[zeros] * len(weights) for _ in inputs], weights, inputs, words)
            dots = [
                [dot + target.widen(run) for dot, run in zip(*rows, strict=True)]
                for rows in zip(dots, runs, strict=True)
            ]
        return dots

    def _run(
        self, dots: list[list[Value]], weights: Sequence[Value], inputs: Sequence[Value], words: range
    ) -> list[list[Value]]:
        target = self.target
        for word in words:
            codes = [pointer.load(target.words, word) for pointer in weights]
            for token, row in zip(inputs, dots, strict=True):
                factor = token.load(I32, word).splat(target.lanes)
                row[:] = [
                    target.dot(dot, each, factor, self.weights.largest) for dot, each in zip(row, codes, strict=True)
                ]
        return dots


def arithmetic_for(target: Target, weights: Quantized | Floating) -> Arithmetic:
    if isinstance(weights, Quantized):
        return IntegerArithmetic(target, weights)
    kind = BfloatArithmetic if weights is BFLOAT and target.multiplies_bfloats else FloatArithmetic
    return kind(target, weights, target.float_tile)


@dataclass(frozen=True)
class Matrix:
    """Rows in memory, one for each token."""

    start: Value
    stride: Index

    def __getitem__(self, row: Index) -> Value:
        return self.start + row * self.stride

    def from_byte(self, offset: Index) -> "Matrix":
        """The rest of each row."""
        return Matrix(self.start + offset, self.stride)


def multiply_panel(
    arithmetic: Arithmetic, panel: Value, steps: Value, inputs: Matrix, totals: Matrix, tokens: Value
) -> None:
    """Add the products of a panel with each token's inputs to that token's totals."""
    most = arithmetic.shape.tokens
    for first in loop(0, tokens, most):
        count = minimum(tokens - first, most)
        for size in range(most, 0, -1):
            with when(count.equals(size)):
                _tile(arithmetic, size, panel, steps, inputs[first], inputs.stride, totals[first], totals.stride)


@subroutine
def _tile(
    arithmetic: Arithmetic,
    tokens: int,
    panel: Value,
    steps: Value,
    inputs: Value,
    input_stride: Index,
    totals: Value,
    total_stride: Index,
) -> None:
    floats, vectors = arithmetic.target.floats, range(arithmetic.shape.vectors)
    vector_bytes = arithmetic.step_vectors * arithmetic.target.vector_bytes

    def inputs_at(step: Value) -> list[Value]:
        return [inputs + step * arithmetic.step_input_bytes + token * input_stride for token in range(tokens)]

    span = arithmetic.scaled_steps or steps
    for first in loop(0, steps, span):
        sums = [[Variable(constant(floats, -0.0)) for _ in vectors] for _ in range(tokens)]
        for offset in loop(0, span):
            weights = panel + (first + offset) * arithmetic.panel_step_bytes
            arithmetic.step([weights + index * vector_bytes for index in vectors], inputs_at(first + offset), sums)
        for token, (source, row) in enumerate(zip(inputs_at(first), sums, strict=True)):
            for index, value in enumerate(row):
                total = totals + token * total_stride
                total.store(arithmetic.add_to(total.load(floats, index), value, source), index)
