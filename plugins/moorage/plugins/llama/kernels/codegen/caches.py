"""The types of the KV cache, and how a strip of keys or values becomes a panel of floats.

Both take a table of the addresses of cache rows, and prefetch from the rows that the next strip will read.
"""

from collections.abc import Callable
from dataclasses import dataclass

from moorage.plugins.llama.kernels.codegen.ir import (
    F16,
    F32,
    I8,
    POINTER,
    Index,
    Value,
    loop,
    minimum,
    prefetch,
    subroutine,
    vector,
)
from moorage.plugins.llama.kernels.codegen.rows import transpose
from moorage.plugins.llama.kernels.codegen.targets import Target

COLUMNS = 16
"""A head's width must be a multiple of this."""


@dataclass(frozen=True)
class CacheType:
    locate: Callable[[Value], Value]
    """Where a column's block starts in its row."""
    read: Callable[[Value, Value, int], Value]
    """So many floats of the block at this address, from a column of the row that is a multiple of their number."""

    @subroutine
    def unpack_keys(self, target: Target, rows: Value, offset: Value, width: Value, panel: Value) -> None:
        """Each lane is a key, and each step a column."""
        lanes, vectors = target.lanes, target.attention_tile.vectors
        for index in loop(0, vectors):
            for column in loop(0, width, lanes):
                keys = [self._fetch(target, rows, index * lanes + lane, offset, column) for lane in range(lanes)]
                for step, floats in enumerate(transpose(keys)):
                    panel.store(floats, (column + step) * vectors + index)

    @subroutine
    def unpack_values(
        self, target: Target, rows: Value, offset: Value, first: Value, width: Value, panel: Value
    ) -> None:
        """Each lane is a column from `first`, and each step a key. Lanes beyond the width repeat others."""
        lanes, vectors = target.lanes, target.attention_tile.vectors
        for key in loop(0, lanes * vectors):
            for index in range(vectors):
                column = minimum(first + index * lanes, width - lanes)
                panel.store(self._fetch(target, rows, key, offset, column), key * vectors + index)

    def _fetch(self, target: Target, rows: Value, row: Index, offset: Value, column: Value) -> Value:
        start = offset + self.locate(column)
        prefetch(rows.load(POINTER, row + target.lanes * target.attention_tile.vectors) + start)
        return self.read(rows.load(POINTER, row) + start, column, target.lanes)


def _read_q8_0(block: Value, column: Value, lanes: int) -> Value:
    return (block + 2 + column % 32).load(vector(I8, lanes)).to(F32) * block.load(F16).to(F32)


CACHES = {
    "F16": CacheType(lambda column: 2 * column, lambda block, _, lanes: block.load(vector(F16, lanes)).to(F32)),
    "Q8_0": CacheType(lambda column: column // 32 * 34, _read_q8_0),
}
