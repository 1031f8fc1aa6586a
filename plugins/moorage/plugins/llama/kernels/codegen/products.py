"""The product of a panel's rows of weights, as they lie in memory, with some tokens.

Many tokens share each unpacked panel. A few wait for memory instead, so their tile takes its weights straight
from the registers in which they were unpacked. Both ways make the same sums in the same order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm

from moorage.plugins.llama.kernels.codegen.ir import (
    CACHE_LINE,
    POINTER,
    Index,
    Value,
    loop,
    minimum,
    prefetch,
    select,
    subroutine,
    touch,
    when,
)
from moorage.plugins.llama.kernels.codegen.rows import Rows
from moorage.plugins.llama.kernels.codegen.tiles import Arithmetic, Matrix, Step, multiply_panel

LEAD, SCATTERED_LEAD = 8192, 1024
"""Each line is prefetched twice, this many bytes apart. Zen drops a prefetch when its queue is full, and the
load of that line would then wait for memory all alone."""
_SWEPT_TOKENS, _SWEPT_BYTES = 2, 32768
"""So few tokens outrun memory, and lose some lines twice. Rows that fit the first level of cache are then
touched all over before the work begins, so that the missing lines come together."""
_FIRST_LEVEL = 1 if llvm.get_host_cpu_name().startswith("znver") else 2
"""The cache that the first prefetch fills. Few other processors let the first level wait for many lines."""


class PanelRows(NamedTuple):
    addresses: Value
    """A table with the address of each row."""
    columns: Value
    ahead: Value
    """What will be read next, and is prefetched meanwhile. If `scattered`, a table of its cache lines."""
    scattered: bool = False

    def skip(self, size: Index) -> "PanelRows":
        """The same, with so many bytes less of what is ahead."""
        return self._replace(ahead=self.ahead + (size // CACHE_LINE * 8 if self.scattered else size))

    def prefetch(self, offset: int, *, once: bool = False) -> None:
        early = SCATTERED_LEAD if self.scattered else LEAD, _FIRST_LEVEL
        for lead, level in ((0, 1),) if once else (early, (0, 1)):
            line = self.skip(offset + lead).ahead
            prefetch(line.load(POINTER) if self.scattered else line, level=level)


def prepare_slice(
    arithmetic: Arithmetic,
    source: Value,
    columns: Value,
    part: Value,
    inputs: Value,
    token: Value,
    tokens: Value,
) -> None:
    """Prepare one token's floats for the `part`th panel. `inputs` holds them by panel, and then by token."""
    blocks = minimum(columns - part * arithmetic.depth, arithmetic.depth) // arithmetic.block_columns
    target = inputs + (part * tokens + token) * arithmetic.slice_bytes
    _prepare(arithmetic, source + part * (4 * arithmetic.depth), target, blocks)


def multiply_rows(
    arithmetic: Arithmetic, rows: PanelRows, inputs: Value, tokens: Value, panel: Value, totals: Matrix
) -> None:
    """Add to `totals`. `inputs` is as `prepare_slice` leaves it."""
    lanes, streamed, all_rows = arithmetic.target.lanes, arithmetic.streamed_tokens, arithmetic.panel_rows
    row_bytes = rows.columns // arithmetic.block_columns * arithmetic.block_bytes

    def from_row(row: Value) -> PanelRows:
        return rows.skip(row * row_bytes)._replace(addresses=rows.addresses + 8 * row)

    with when(tokens <= streamed):
        for row in loop(0, all_rows, lanes):
            part = from_row(row)
            if (
                not rows.scattered
            ):  # The nearer the next rows, the likelier they stay in the first level of cache.
                following = rows.addresses.load(POINTER, minimum(row + lanes, all_rows - 1))
                part = part._replace(ahead=select(row + lanes < all_rows, following, rows.ahead))
            for count in range(1, streamed + 1):
                with when(tokens.equals(count)):
                    _stream(arithmetic, count, *part, inputs, totals.start + 4 * row, totals.stride)
    with when(tokens > streamed):
        for column in loop(0, rows.columns, arithmetic.depth):
            first = column // arithmetic.block_columns
            blocks = minimum(rows.columns - column, arithmetic.depth) // arithmetic.block_columns
            for row in loop(0, all_rows, lanes):
                _fill(arithmetic, *from_row(row), first, blocks, panel + row * (4 * arithmetic.step_vectors))
            start = inputs + column // arithmetic.depth * tokens * arithmetic.slice_bytes
            multiply_panel(arithmetic, panel, blocks * arithmetic.block_steps, start, totals, tokens)


@subroutine
def _prepare(arithmetic: Arithmetic, source: Value, prepared: Value, blocks: Value) -> None:
    size = arithmetic.block_steps * arithmetic.step_input_bytes
    for block in loop(0, blocks):
        arithmetic.prepare(source + block * (4 * arithmetic.block_columns), prepared + block * size)


@subroutine
def _fill(
    arithmetic: Arithmetic,
    addresses: Value,
    columns: Value,
    ahead: Value,
    scattered: bool,
    first: Value,
    blocks: Value,
    panel: Value,
) -> None:
    """Unpack blocks of one vector of rows into its place in a panel."""
    rows = PanelRows(addresses, columns, ahead, scattered)
    once = _FIRST_LEVEL == 1 and not scattered  # An early prefetch would push the panel out of that cache.
    for block in loop(0, blocks):
        for step, vectors in enumerate(_unpack(arithmetic, rows, first + block, once)):
            for index, value in enumerate(vectors):
                (panel + (block * arithmetic.block_steps + step) * arithmetic.panel_step_bytes).store(
                    value, index
                )


@subroutine
def _stream(
    arithmetic: Arithmetic,
    tokens: int,
    addresses: Value,
    columns: Value,
    ahead: Value,
    scattered: bool,
    inputs: Value,
    totals: Value,
    total_stride: Index,
) -> None:
    rows = PanelRows(addresses, columns, ahead, scattered)
    blocks = columns // arithmetic.block_columns
    slice_blocks = arithmetic.depth // arithmetic.block_columns
    span_blocks = arithmetic.span_steps // arithmetic.block_steps or slice_blocks

    def inputs_at(block: Value, step: int) -> list[Value]:
        start = inputs + block // slice_blocks * (tokens * arithmetic.slice_bytes)
        start += (block % slice_blocks * arithmetic.block_steps + step) * arithmetic.step_input_bytes
        return [start + token * arithmetic.slice_bytes for token in range(tokens)]

    if tokens <= _SWEPT_TOKENS and not scattered:
        _sweep(addresses, arithmetic.target.lanes, blocks * arithmetic.block_bytes)
    for first in loop(0, blocks, span_blocks):
        sums = arithmetic.new_sums(tokens, 1)
        for block in loop(first, minimum(first + span_blocks, blocks)) if span_blocks > 1 else [first]:
            for step, weights in enumerate(_unpack(arithmetic, rows, block)):
                arithmetic.step([weights], inputs_at(block, step), sums)
        arithmetic.add_up(sums, inputs_at(first, 0), Matrix(totals, total_stride))


def _sweep(addresses: Value, lanes: int, row_bytes: Value) -> None:
    with when(lanes * row_bytes <= _SWEPT_BYTES):
        for offset in loop(0, row_bytes, CACHE_LINE):
            for lane in range(lanes):
                touch(addresses.load(POINTER, lane) + offset)


def _unpack(arithmetic: Arithmetic, rows: PanelRows, block: Value, once: bool = False) -> Iterator[Step]:
    """The steps of one block of a vector of rows. As many bytes are prefetched, evenly over the steps."""
    lanes, size, steps = arithmetic.target.lanes, arithmetic.block_bytes, arithmetic.block_steps
    starts = [rows.addresses.load(POINTER, row) + block * size for row in range(lanes)]
    lines, rest = range(0, lanes * size, CACHE_LINE), rows.skip(block * (lanes * size))
    for index, step in enumerate(arithmetic.unpack(Rows(starts, size))):
        for line in lines[index * len(lines) // steps : (index + 1) * len(lines) // steps]:
            rest.prefetch(line, once=once)
        yield step
