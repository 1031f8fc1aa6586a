"""The weighted sum of a strip of the cache's values.

Their columns are the lanes, so they are read as they lie.
"""

from collections.abc import Callable
from typing import NamedTuple

from moorage.plugins.llama.kernels.codegen.ir import (
    CACHE_LINE,
    F16,
    F32,
    I8,
    POINTER,
    Index,
    Value,
    loop,
    minimum,
    subroutine,
    vector,
)
from moorage.plugins.llama.kernels.codegen.products import PanelRows
from moorage.plugins.llama.kernels.codegen.tiles import Arithmetic, Matrix, Step, for_each_tile, tile_loop


class ValueType(NamedTuple):
    read: Callable[[Value, Value, int], Value]
    """Gives so many floats of a row, from a column that is a multiple of their number."""
    bytes_for_32: int


def _read_f16(row: Value, column: Value, lanes: int) -> Value:
    return (row + 2 * column).load(vector(F16, lanes)).to(F32)


def _read_q8_0(row: Value, column: Value, lanes: int) -> Value:
    block = row + column // 32 * 34
    return (block + 2 + column % 32).load(vector(I8, lanes)).to(F32) * block.load(F16).to(F32)


VALUE_TYPES = {"F16": ValueType(_read_f16, 64), "Q8_0": ValueType(_read_q8_0, 34)}


def add_values(
    arithmetic: Arithmetic,
    kind: ValueType,
    rows: PanelRows,
    count: Value,
    weights: Matrix,
    totals: Matrix,
    queries: Value,
) -> None:
    """Add the first `count` of `rows` to each query's totals, each times its weight."""
    for column in loop(0, rows.columns, arithmetic.panel_rows):
        rest = rows.skip(column * count * kind.bytes_for_32 // 32)
        for first, size in for_each_tile(queries, arithmetic.shape.tokens):
            target = totals[first] + 4 * column
            _tile(
                arithmetic,
                kind,
                size,
                *rest,
                column,
                count,
                weights[first],
                weights.stride,
                target,
                totals.stride,
            )


@subroutine
def _tile(
    arithmetic: Arithmetic,
    kind: ValueType,
    queries: int,
    addresses: Value,
    width: Value,
    ahead: Value,
    scattered: bool,
    column: Value,
    count: Value,
    weights: Value,
    weight_stride: Index,
    totals: Value,
    total_stride: Index,
) -> None:
    """Lanes beyond the `width` repeat others."""
    lanes, rows = arithmetic.target.lanes, PanelRows(addresses, width, ahead, scattered)
    size = arithmetic.panel_rows * kind.bytes_for_32 // 32

    def values_at(key: Value) -> list[Step]:
        for line in range(0, size, CACHE_LINE):
            rows.skip(key * size).prefetch(line)
        row = addresses.load(POINTER, key)
        starts = (
            minimum(column + offset, width - lanes) for offset in range(0, arithmetic.panel_rows, lanes)
        )
        return [iter([kind.read(row, start, lanes)]) for start in starts]

    tile_loop(
        arithmetic, queries, count, values_at, Matrix(weights, weight_stride), Matrix(totals, total_stride)
    )
