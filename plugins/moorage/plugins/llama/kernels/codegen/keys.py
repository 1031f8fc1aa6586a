"""Which cells of the cache a run of tokens attends to, and in what order.

The engine scatters a sequence over whichever cells are free. A sum of floats depends on its order, so the
cells are sorted by their position, and cut into blocks at fixed positions. A token's result is then the same
to the bit wherever its keys lie and whatever shares its batch. No other sequence's cell is ever read.
"""

from typing import NamedTuple

from moorage.plugins.llama.kernels.codegen.graph import Arena, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Value,
    Variable,
    ceil_div,
    clear_bytes,
    constant,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    select,
    subroutine,
    vector,
    when,
)
from moorage.plugins.llama.kernels.codegen.tiles import Matrix

BLOCK = 128
"""The keys in a block."""

_MASKED = -1024  # The bits of minus infinity as an F16.
MASK, SINKS, _CELL_LIST = 3, 4, 5  # Among the node's sources.


class Run(NamedTuple):
    """Neighbouring tokens of one sequence. A batch may come in slices, each with a mask of its own."""

    slice: Value
    first: Value
    tokens: Value


class Columns:
    """The columns of the mask.

    Each stands for a cell: that of its own number, or the one that a list names.
    """

    def __init__(self, node: Tensor) -> None:
        self.node, self._cells = node, node.source(_CELL_LIST)
        self.count = Variable(Tensor(node.source(1)).shape[1])
        with when(~self._cells.is_null):
            self.count.set(Tensor(self._cells).shape[0])

    @property
    def most_blocks(self) -> Value:
        return ceil_div(self.count, BLOCK) + 1


class KeyOrder:
    """One thread's view of a slice's columns, and of the keys of the run that it is working on."""

    def __init__(self, columns: Columns, arena: Arena) -> None:
        self._node, self._count = columns.node, Value(columns.count.raw)
        self._cells, self._positions, self._tallies = (arena.take(4 * self._count + 4) for _ in range(3))
        self._seen, self._no_mask = arena.take(self._count), arena.take(2 * self._count)
        self._order = arena.take(4 * BLOCK * (columns.most_blocks + 1))
        """The run's columns. Their block, and their place in it, follow from their position."""
        self._slice, self._start, self.end = Variable(-1), Variable(0), Variable(0)
        self._has_positions = Variable(constant(I8, 0))
        self._mask, self._mask_stride = Variable(constant(POINTER, 0)), Variable(0)

    def enter(self, slice_index: Value) -> None:
        """Read a slice's cells and their positions, unless it is the one that was read last."""
        node = self._node
        with when(~self._slice.equals(slice_index)):
            self._slice.set(slice_index)
            listed, positions = Variable(constant(POINTER, 0)), Variable(constant(POINTER, 0))
            with when(~node.source(_CELL_LIST).is_null):
                listed.set(Tensor(node.source(_CELL_LIST)).row(slice_index))
            with when(~(keys := Tensor(node.source(1))).viewed.is_null):
                cache = Tensor(keys.viewed)
                with when(keys.data.address.equals(cache.data.address) & (keys.shape[1] <= cache.shape[1])):
                    positions.set(cache.extra)
            self._has_positions.set((~positions.is_null).to(I8))
            _read_cells(self._count, listed, positions, self._cells, self._positions)
            with when(node.source(MASK).is_null):
                clear_bytes(self._no_mask, 2 * self._count)
                self._mask.set(self._no_mask)
            with when(~node.source(MASK).is_null):
                mask = Tensor(node.source(MASK))
                self._mask.set(mask.row(0, 0, slice_index % mask.shape[3]))
                self._mask_stride.set(mask.strides[1])

    def follows(self, token: Value) -> Value:
        """Whether the token sees the newest key that the one before it sees, and so is of its sequence."""
        before, own = self._mask_of(token - 1), self._mask_of(token)
        newest, shared = Variable(constant(I32, -1)), Variable(constant(I32, -1))
        for column in loop(0, self._count):
            position = select(_is_masked(before, column), -1, self._positions.load(I32, column))
            newest.set(maximum(newest, position))
            shared.set(maximum(shared, select(_is_masked(own, column), -1, position)))
        return newest.equals(shared)

    def sort(self, run: Run) -> None:
        """List the keys that any of the run's tokens sees. It is a counting sort."""
        self.enter(run.slice)
        count, seen, tallies, positions = self._count, self._seen, self._tallies, self._positions
        clear_bytes(seen, count)
        for token in loop(run.first, run.first + run.tokens):
            mask = self._mask_of(token)
            for column in loop(0, count):
                visible = ~_is_masked(mask, column) & (positions.load(I32, column) >= 0)
                seen.store(seen.load(I8, column) | visible.to(I8), column)
        oldest = Variable(constant(I32, 2**31 - 1))
        for column in loop(0, count):
            oldest.set(
                minimum(oldest, select(seen.load(I8, column) > 0, positions.load(I32, column), 2**31 - 1))
            )

        def rank(column: Value) -> Value:
            return minimum((positions.load(I32, column) - oldest).to(I64), count)

        clear_bytes(tallies, 4 * count + 4)
        for column in loop(0, count):
            with when(seen.load(I8, column) > 0):
                tallies.store(tallies.load(I32, rank(column)) + 1, rank(column))
        # Without a cache, a sequence's first column is where the batch happens to have it.
        self._start.set(select(self._has_positions > 0, oldest.to(I64) % BLOCK, 0))
        self.end.set(self._start)
        for place in loop(0, count + 1):
            tally = tallies.load(I32, place)
            tallies.store(self.end.to(I32), place)
            self.end.set(self.end + tally.to(I64))
        for column in loop(0, count):
            with when(seen.load(I8, column) > 0):
                place = tallies.load(I32, rank(column))
                tallies.store(place + 1, rank(column))
                self._order.store(column.to(I32), place.to(I64))
        self.end.set(select(self.end > self._start, self.end, 0))

    def cell(self, place: Value) -> Value:
        """A place that holds no key gives the nearest that does, so that it can be read."""
        return self._cells.load(I32, self._column(place)).to(I64)

    def read_biases(self, run: Run, block: Value, biases: Matrix, lanes: int) -> None:
        """For each token, the mask's value for each place of the block, as a float."""
        steps = constant(vector(I32, lanes), range(lanes))
        for offset in loop(0, BLOCK, lanes):
            first = block * BLOCK + offset
            places, columns = steps + first.to(I32), (self._order + 4 * first).load(steps.type)
            has_key = (places >= self._start.to(I32)) & (places < self.end.to(I32))
            # Keys in neighbouring columns take one load, which must stay within the mask's row.
            start = self._column(first) - maximum(self._start - first, 0)
            start = maximum(minimum(start, self._count - lanes), 0)
            strays = select(has_key, columns - steps ^ start.to(I32), 0)
            whole = reduce_lanes(Value.__or__, strays).equals(0) & (self._count >= lanes)
            for token in loop(0, run.tokens):
                mask, target = self._mask_of(run.first + token), biases[token] + 4 * offset
                with when(whole):
                    loaded = (mask + 2 * start).load(vector(F16, lanes)).to(F32)
                    target.store(select(has_key, loaded, float("-inf")))
                with when(~whole):
                    for lane in loop(0, lanes):
                        place = first + lane
                        bias = mask.load(F16, self._column(place)).to(F32)
                        target.store(
                            select((place >= self._start) & (place < self.end), bias, float("-inf")), lane
                        )

    def _column(self, place: Value) -> Value:
        return self._order.load(I32, maximum(minimum(place, self.end - 1), self._start)).to(I64)

    def _mask_of(self, token: Value) -> Value:
        return self._mask + token * self._mask_stride


def _is_masked(mask: Value, column: Value) -> Value:
    return mask.load(I16, column).equals(_MASKED)


@subroutine
def _read_cells(count: Value, listed: Value, cell_positions: Value, cells: Value, positions: Value) -> None:
    """An unused column gets the position -1.

    With no positions to go by, the cells' order stands for theirs.
    """
    for column in loop(0, count):
        cell = Variable(column.to(I32))
        with when(~listed.is_null):
            cell.set(listed.load(I32, column))
        cells.store(cell, column)
        with when(~cell_positions.is_null & (cell >= 0)):
            cell.set(maximum(cell_positions.load(I32, cell.to(I64)), 0))
        positions.store(cell, column)
