"""Reads a block of the cache a strip of cells at a time, and says what to prefetch meanwhile."""

from collections.abc import Iterator

from moorage.plugins.llama.kernels.codegen.graph import Arena, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    CACHE_LINE,
    I64,
    POINTER,
    Value,
    as_value,
    ceil_div,
    constant,
    loop,
    maximum,
    minimum,
    select,
    touch,
    vector,
)
from moorage.plugins.llama.kernels.codegen.keys import BLOCK, KeyOrder
from moorage.plugins.llama.kernels.codegen.products import SCATTERED_LEAD, PanelRows

_LEAD_LINES = SCATTERED_LEAD // CACHE_LINE

_Strips = Iterator[tuple[Value, Value, PanelRows]]
"""A loop over a block's strips, and within each over the heads.

It gives the first key, the head and its rows.
"""


class Strips:
    def __init__(
        self, keys: Tensor, values: Tensor, length: int, most_heads: Value, bytes_for_32: int, arena: Arena
    ) -> None:
        self._keys, self._values, self._length, self._bytes_for_32 = keys, values, length, bytes_for_32
        self._cells = arena.take(8 * (2 * BLOCK + length + _LEAD_LINES))
        """Addresses in the order of their reading: a block's keys, its values, and the next keys."""
        self._rows = arena.take(8 * length)
        lines = self._lines(most_heads, maximum(keys.shape[0], values.shape[0]))
        self._ahead = arena.take(8 * (lines + 4) * (length + _LEAD_LINES))

    def enter(self, order: KeyOrder, block: Value, slice_index: Value, slices: Value) -> None:
        keys, values = (
            each.row(0, 0, slice_index * each.shape[3] // slices) for each in (self._keys, self._values)
        )
        for place in loop(0, BLOCK):
            cell = order.cell(block * BLOCK + place)
            self._cells.store(keys + cell * self._keys.strides[1], place)
            self._cells.store(values + cell * self._values.strides[1], BLOCK + place)
        for place in loop(0, self._length + _LEAD_LINES):
            cell = order.cell((block + 1) * BLOCK + place)
            self._cells.store(keys + cell * self._keys.strides[1], 2 * BLOCK + place)

    def of_keys(self, count: Value, first_head: Value, heads: Value) -> _Strips:
        """Often nothing has prefetched the first strip. Its lines come sooner if they are read in order."""
        for place in loop(0, minimum(count, self._length)):
            start = self._cells.load(POINTER, place) + first_head * self._keys.strides[2]
            for line in loop(0, self._lines(heads, self._keys.shape[0])):
                touch(start + line * CACHE_LINE)
        return self._read(self._keys, self._cells, count, first_head, heads)

    def of_values(self, count: Value, first_head: Value, heads: Value) -> _Strips:
        return self._read(self._values, self._cells + 8 * BLOCK, count, first_head, heads)

    def _read(self, cache: Tensor, cells: Value, count: Value, first_head: Value, heads: Value) -> _Strips:
        length, head_bytes, lines = self._length, cache.strides[2], self._lines(heads, cache.shape[0])
        for key in loop(0, count, length):
            following = cells + 8 * select(key + length < count, key + length, BLOCK)
            self._list_lines(following, first_head * head_bytes, lines)
            for head in loop(0, heads):
                for place in loop(0, length):
                    self._rows.store(
                        cells.load(POINTER, key + place) + (first_head + head) * head_bytes, place
                    )
                ahead = self._ahead + 8 * (head * length * lines // heads)
                yield key, head, PanelRows(self._rows, cache.shape[0], ahead, scattered=True)

    def _list_lines(self, cells: Value, offset: Value, lines: Value) -> None:
        """A cell has its heads side by side, so a strip is prefetched cell by cell, and not head by head."""
        four = constant(vector(I64, 4), range(0, 4 * CACHE_LINE, CACHE_LINE))
        for place in loop(0, self._length + ceil_div(as_value(_LEAD_LINES), lines)):
            start = (cells.load(POINTER, place) + offset).address
            for line in loop(0, lines, 4):  # The next cell's lines replace any that are too many.
                (self._ahead + 8 * (place * lines + line)).store(four + (start + line * CACHE_LINE))

    def _lines(self, heads: Value, width: Value) -> Value:
        """How many lines of the processor's cache so many heads take in a cell."""
        return ceil_div(heads * width * self._bytes_for_32, 32 * CACHE_LINE)
