"""The tile loop, and the arithmetic that joins a weight format to an instruction set within it.

Weights are unpacked into a panel that fits the first level of cache, and inputs are prepared once for a whole
product. A tile then multiplies the panel with a few tokens. Each sum is made in one lane, in the order of the
columns, so a token's result is the same to the bit whatever the tile's shape and whoever shares it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, count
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

Sums = Sequence[Sequence[Variable]]
Step = Iterator[Value]
"""The vectors that one vector of rows has for a step. Each is loaded, or unpacked, as it is taken."""


class Arithmetic(ABC):
    """A tile goes through the columns in steps.

    Weights are unpacked, and inputs prepared, a block at a time.
    """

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
    span_steps: int = 0
    """The steps that share an input's scale, and so are summed before the total. 0 for a whole panel's."""
    depth: int
    """The columns in a panel."""

    @property
    def panel_step_bytes(self) -> int:
        return self.shape.vectors * self.step_vectors * self.target.vector_bytes

    @property
    def panel_bytes(self) -> int:
        return self.depth // self.step_columns * self.panel_step_bytes

    @property
    def panel_rows(self) -> int:
        return self.shape.vectors * self.target.lanes

    @property
    def block_steps(self) -> int:
        return self.block_columns // self.step_columns

    @property
    def slice_bytes(self) -> int:
        """Of one token's prepared inputs for a panel's columns."""
        return self.depth // self.step_columns * self.step_input_bytes

    @property
    def streamed_tokens(self) -> int:
        return self.target.streamed_tokens

    @abstractmethod
    def unpack(self, block: Rows) -> Iterator[Step]:
        """The vectors of each step of a block of weights."""

    @abstractmethod
    def prepare(self, source: Value, prepared: Value) -> None:
        """Write a block of one token's floats as the steps read them."""

    @abstractmethod
    def step(self, weights: Sequence[Step], inputs: Sequence[Value], sums: Sums) -> None:
        """Add a step's products to `sums[token][vector]`. `inputs` has the address of each token's."""

    def new_sums(self, tokens: int, vectors: int) -> Sums:
        return [[Variable(constant(self.target.floats, -0.0)) for _ in range(vectors)] for _ in range(tokens)]

    def scale(self, sums: Sums, following: Callable[[], Sequence[Step]]) -> Sequence[Sequence[Value]]:
        """A span's sums, with any scales of the weights, which follow its last step in the panel."""
        return sums

    def add_up(self, sums: Sequence[Sequence[Value]], inputs: Sequence[Value], totals: "Matrix") -> None:
        """Add the sums of a span to the totals in memory.

        `inputs` has the address of each token's first step.
        """
        for token, row in enumerate(sums):
            for index, value in enumerate(row):
                total = totals[token].load(self.target.floats, index)
                totals[token].store(self._scaled_sum(total, value, inputs[token]), index)

    def _scaled_sum(self, total: Value, sums: Value, inputs: Value) -> Value:
        return total + sums


class FloatArithmetic(Arithmetic):
    block_columns, step_columns, depth = 16, 1, 64

    def __init__(self, target: Target, weights: Floating, shape: Shape) -> None:
        self.target, self.weights, self.shape = target, weights, shape
        self.block_bytes = self.block_columns * weights.weight_bytes

    def unpack(self, block: Rows) -> Iterator[Step]:
        for word in block.words(0, self.block_bytes // 4):
            yield from (iter([column]) for column in self.weights.unpack(word))

    def prepare(self, source: Value, prepared: Value) -> None:
        prepared.store(source.load(vector(F32, self.block_columns)))

    def step(self, weights: Sequence[Step], inputs: Sequence[Value], sums: Sums) -> None:
        columns = [next(part).view(F32) for part in weights]
        for pointer, row in zip(inputs, sums, strict=True):
            factor = pointer.load(F32).splat(self.target.lanes)
            for column, total in zip(columns, row, strict=True):
                total.set(self.multiply_add(column, factor, total))

    def multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        return fma(weights, inputs, total)


class BfloatArithmetic(FloatArithmetic):
    """Where the processor multiplies pairs of BF16, inputs are rounded to that, as the engine's are."""

    step_columns, depth = 2, 128

    def unpack(self, block: Rows) -> Iterator[Step]:
        return (iter([word]) for word in block.words(0, self.block_bytes // 4))

    def prepare(self, source: Value, prepared: Value) -> None:
        bits = source.load(vector(I32, self.block_columns))
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        prepared.store(select(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, nearest_even).to(I16))

    def multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        return self.target.dot_bfloats(total, weights, inputs)


class IntegerArithmetic(Arithmetic):
    """Inputs are rounded to eight bits, with a scale for each block of weights, as the engine's are.

    A step is a group. In the panel that is its codes, its scale and any bias. Among a token's inputs it is
    their codes, then their sum as the weights' zero or bias needs it, then their scale.
    """

    depth = 256

    def __init__(self, target: Target, weights: Quantized) -> None:
        self.target, self.weights, self.shape = target, weights, target.integer_tile
        self.block_columns, self.block_bytes = weights.block_columns, weights.block_bytes
        self.step_columns = weights.group_columns
        self.span_steps = weights.block_columns // weights.group_columns
        self._words = weights.group_columns // 4
        self.step_vectors = self._words + 1 + weights.biased
        self.step_input_bytes = weights.group_columns + 8
        self._zero = 0 if target.takes_signed(weights.largest) else weights.zero
        """What is left in the panel's codes, and so must be taken off each dot product."""

    def unpack(self, block: Rows) -> Iterator[Step]:
        for codes, scale, bias in self.weights.unpack(block):
            if table := [value + self._zero for value in self.weights.table]:
                codes = map(partial(self.target.look_up, table), codes)
            else:
                codes = ((word.view(I8) - (self.weights.zero - self._zero)).view(I32) for word in codes)
            yield chain(codes, [scale] if bias is None else [scale, bias])

    def prepare(self, source: Value, prepared: Value) -> None:
        floats = [
            source.load(self.target.floats, index) for index in range(self.block_columns // self.target.lanes)
        ]
        # Compared as integers, NaN is the largest of all, so it reaches the scale and then the result.
        largest = reduce_lanes(
            maximum, reduce(maximum, (each.view(I32) & 0x7FFFFFFF for each in floats))
        ).view(F32)
        inverse = select(largest > 1e-35, 127 / largest, 0)
        rounder = constant(F32, ROUNDER).view(I32)
        codes = [fma(each, inverse, ROUNDER).view(I32) - rounder for each in floats]
        vectors = self.step_columns // self.target.lanes
        for step in range(self.span_steps):
            record, group = (
                prepared + step * self.step_input_bytes,
                codes[step * vectors : (step + 1) * vectors],
            )
            total = reduce_lanes(add, reduce(add, group))
            record.store(concatenate(group).to(I8))
            record.store(total.to(F32) if self.weights.biased else total * -self._zero, self._words)
            record.store(largest * (1 / 127), self._words + 1)

    def step(self, weights: Sequence[Step], inputs: Sequence[Value], sums: Sums) -> None:
        dots = self._dots(weights, inputs)
        for index, part in enumerate(weights):
            scale = next(part).view(F32)
            for token, row in enumerate(sums):
                row[index].set(fma(dots[token][index].to(F32), scale, row[index]))
        for index, part in enumerate(weights if self.weights.biased else ()):
            bias = next(part).view(F32)
            for address, row in zip(inputs, sums, strict=True):
                row[index].set(fma(bias, address.load(F32, self._words), row[index]))

    def _scaled_sum(self, total: Value, sums: Value, inputs: Value) -> Value:
        return fma(sums, inputs.load(F32, self._words + 1), total)

    def _dots(self, weights: Sequence[Step], inputs: Sequence[Value]) -> list[list[Value]]:
        """By token and vector, the exact product of a group's codes."""
        target, largest, zeros = self.target, self.weights.largest, constant(self.target.words, 0)
        starts = [
            token.load(I32, self._words).splat(target.lanes) if self._zero else zeros for token in inputs
        ]
        dots = [[start] * len(weights) for start in starts]
        runs, length = [[zeros] * len(weights) for _ in inputs], target.run_length(largest)
        for word in range(self._words):
            codes = [next(part) for part in weights]
            for token, dot, run in zip(inputs, dots, runs, strict=True):
                factor = token.load(I32, word).splat(target.lanes)
                for index, each in enumerate(codes):
                    if not length:
                        dot[index] = target.dot(dot[index], each, factor, largest)
                        continue
                    run[index] = target.dot(run[index], each, factor, largest)
                    if (word + 1) % length == 0 or word + 1 == self._words:
                        dot[index], run[index] = target.widen(dot[index], run[index]), zeros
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


def for_each_tile(tokens: Value, most: int) -> Iterator[tuple[Value, int]]:
    """A loop over the tiles for so many tokens.

    Its body is emitted for each size, and given the first token.
    """
    for first in loop(0, tokens, most):
        rest = minimum(tokens - first, most)
        for size in range(most, 0, -1):
            with when(rest.equals(size)):
                yield first, size


def multiply_panel(
    arithmetic: Arithmetic, panel: Value, steps: Value, inputs: Value, totals: Matrix, tokens: Value
) -> None:
    """Add the products of a panel with each token's slice of `inputs` to that token's totals."""
    for first, size in for_each_tile(tokens, arithmetic.shape.tokens):
        _tile(
            arithmetic,
            size,
            panel,
            steps,
            inputs + first * arithmetic.slice_bytes,
            totals[first],
            totals.stride,
        )


@subroutine
def _tile(
    arithmetic: Arithmetic,
    tokens: int,
    panel: Value,
    steps: Value,
    inputs: Value,
    totals: Value,
    total_stride: Index,
) -> None:
    vector_bytes = arithmetic.step_vectors * arithmetic.target.vector_bytes

    def weights_at(step: Value) -> list[Step]:
        start = panel + step * arithmetic.panel_step_bytes
        return [
            _loads(start + index * vector_bytes, arithmetic.target)
            for index in range(arithmetic.shape.vectors)
        ]

    tile_loop(
        arithmetic,
        tokens,
        steps,
        weights_at,
        Matrix(inputs, arithmetic.slice_bytes),
        Matrix(totals, total_stride),
    )


def tile_loop(
    arithmetic: Arithmetic,
    tokens: int,
    steps: Value,
    weights_at: Callable[[Value], Sequence[Step]],
    inputs: Matrix,
    totals: Matrix,
) -> None:
    def inputs_at(step: Value) -> list[Value]:
        return [inputs.from_byte(step * arithmetic.step_input_bytes)[token] for token in range(tokens)]

    span = arithmetic.span_steps or steps
    for first in loop(0, steps, span):
        sums = arithmetic.new_sums(tokens, arithmetic.shape.vectors)
        for offset in loop(0, span):
            arithmetic.step(weights_at(first + offset), inputs_at(first + offset), sums)
        scaled = arithmetic.scale(sums, partial(weights_at, first + span))
        arithmetic.add_up(scaled, inputs_at(first), totals)


def _loads(address: Value, target: Target) -> Step:
    return (address.load(target.words, index) for index in count())
