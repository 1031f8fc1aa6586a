"""An encoder's F16 weights, multiplied as 16-bit integers, of which a vector holds twice as many as floats.

Each block of weights, and of inputs, is scaled to the same Euclidean length. By the Cauchy-Schwarz inequality
their product then fits 32 bits. Rounding both costs about 0.014% of a typical result, which is less than
rounding the inputs to F16 would. A block must be read twice, which only many tokens repay.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from moorage.plugins.llama.kernels.codegen.ir import (
    F16,
    F32,
    I16,
    I32,
    Value,
    Variable,
    constant,
    fma,
    reduce_lanes,
    select,
    shuffle,
    sqrt,
    vector,
)
from moorage.plugins.llama.kernels.codegen.rows import Rows
from moorage.plugins.llama.kernels.codegen.targets import Target
from moorage.plugins.llama.kernels.codegen.tiles import ROUNDER, Arithmetic, Step, Sums
from moorage.plugins.llama.loading.cpu_kernels import ENCODER_WIDTH_STEP

_LENGTH = 32760
"""One number may be all of a block's length, and must still fit 16 bits."""


class ShortArithmetic(Arithmetic):
    """A panel is one block deep. In it, and among a token's inputs, the scale follows the last step."""

    block_columns = depth = ENCODER_WIDTH_STEP
    block_bytes, step_columns, streamed_tokens = 2 * block_columns, 2, 0

    def __init__(self, target: Target) -> None:
        self.target, self.shape = target, target.float_tile

    @property
    def panel_bytes(self) -> int:
        return super().panel_bytes + self.panel_step_bytes

    @property
    def slice_bytes(self) -> int:
        return super().slice_bytes + 4

    def unpack(self, block: Rows) -> Iterator[Step]:
        """A row has two neighbouring lanes of the floats."""
        pairs, squares = [], constant(vector(F32, 2 * self.target.lanes), 0)
        for offset in range(0, self.block_bytes, 32):
            for word in block.words(offset, 8):
                pairs.append(floats := word.view(F16).to(F32))
                squares = fma(floats, floats, squares)
        scale, inverse = _scales(squares + shuffle(squares, squares, [n ^ 1 for n in range(squares.lanes)]))
        yield from (iter([_codes(floats, inverse)]) for floats in pairs)
        yield iter([_even_lanes(scale)])

    def prepare(self, source: Value, prepared: Value) -> None:
        kind = vector(F32, 2 * self.target.lanes)
        parts = [source.load(kind, index) for index in range(self.block_columns // kind.count)]
        scale, inverse = _scales(reduce_lanes(add, reduce(add, (part * part for part in parts))))
        for index, part in enumerate(parts):
            prepared.store(_codes(part, inverse), index)
        prepared.store(scale, self.block_steps)

    def new_sums(self, tokens: int, vectors: int) -> Sums:
        return [[Variable(constant(self.target.words, 0)) for _ in range(vectors)] for _ in range(tokens)]

    def step(self, weights: Sequence[Step], inputs: Sequence[Value], sums: Sums) -> None:
        columns = [next(part) for part in weights]
        for pointer, row in zip(inputs, sums, strict=True):
            factor = pointer.load(I32).splat(self.target.lanes)
            for column, total in zip(columns, row, strict=True):
                total.set(self.target.dot_shorts(total, column, factor))

    def scale(self, sums: Sums, following: Callable[[], Sequence[Step]]) -> Sequence[Sequence[Value]]:
        scales = [next(part).view(F32) for part in following()]
        return [[total.to(F32) * scale for total, scale in zip(row, scales, strict=True)] for row in sums]

    def _scaled_sum(self, total: Value, sums: Value, inputs: Value) -> Value:
        return fma(sums, inputs.load(F32, self.block_steps), total)


def _scales(squares: Value) -> tuple[Value, Value]:
    """What a code is worth, and its inverse. NaN reaches the first, and so the result."""
    scale = sqrt(squares) * (1 / _LENGTH)
    return scale, select(squares > 1e-30, 1 / scale, 0)


def _codes(floats: Value, inverse: Value) -> Value:
    return _even_lanes(fma(floats, inverse, ROUNDER).view(I16))


def _even_lanes(value: Value) -> Value:
    return shuffle(value, value, range(0, value.lanes, 2))
