"""Flash attention: ggml's `FLASH_ATTN_EXT`.

A piece of work is a run of tokens with a range of the cache's heads. Its rows are those tokens' queries for
each head that shares a head of the cache. For each block of keys, the scores and then the weighted values are
products of float tiles, so keys and values are read once for all the rows.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moorage.plugins.llama.kernels.codegen import softmax
from moorage.plugins.llama.kernels.codegen.caches import CACHES, COLUMNS
from moorage.plugins.llama.kernels.codegen.formats import FORMATS, Floating
from moorage.plugins.llama.kernels.codegen.graph import Arena, Team, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    BOOL,
    F32,
    I64,
    POINTER,
    Value,
    Variable,
    as_value,
    ceil_div,
    clear_bytes,
    constant,
    copy_bytes,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    when,
)
from moorage.plugins.llama.kernels.codegen.keys import BLOCK, Columns, KeyOrder, Run
from moorage.plugins.llama.kernels.codegen.targets import Target
from moorage.plugins.llama.kernels.codegen.tiles import FloatArithmetic, Matrix, multiply_panel

_ROWS = int(os.environ.get("X_ROWS", 96))
"""The most rows in a piece of work, unless one token has more. Their state then fits the second level of cache."""
_FEW_TOKENS = 16
_MOST_SHARED_BYTES = 32 << 20
_SCALE, _ALIBI, _SOFT_CAP = range(3)  # The node's parameters.
_MASK, _SINKS = 3, 4  # Among its sources.


class Attention:
    """Implements `Operation`."""

    def __init__(self, target: Target, cache_type: str) -> None:
        floats = FORMATS["F32"]
        assert isinstance(floats, Floating)
        self.target, self.cache = target, CACHES[cache_type]
        self.arithmetic = FloatArithmetic(target, floats, target.attention_tile)
        self.strip = target.attention_tile.vectors * target.lanes
        """A panel's width: so many keys for the scores, and so many columns for the values."""
        self._type = cache_type

    def accepts(self, node: Tensor) -> Value:
        accepted = Variable(constant(BOOL, 0))
        with when(node.has_operation("FLASH_ATTN_EXT")):
            queries, keys, values = (Tensor(node.source(index)) for index in range(3))
            accepted.set(
                queries.has_type("F32")
                & keys.has_type(self._type)
                & values.has_type(self._type)
                & keys.shape[2].equals(values.shape[2])
                & ((keys.shape[0] | values.shape[0]) % COLUMNS).equals(0)
            )
            with when(~node.source(_MASK).is_null):
                accepted.set(accepted & Tensor(node.source(_MASK)).shape[2].equals(1))
        return accepted

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value:
        sizes, own = _Sizes(node, self.strip), Arena(as_value(0))
        _Worker(self, sizes, own)
        return sizes.shared_bytes + threads * own.size

    def compute(self, node: Tensor, team: Team) -> None:
        """Few tokens make few pieces, so then the blocks are shared out too, and folded after a barrier."""
        sizes, counted = _Sizes(node, self.strip), Arena(as_value(0))
        _Worker(self, sizes, counted)
        worker = _Worker(self, sizes, Arena(team.scratch + sizes.shared_bytes + team.index * counted.size))
        runs, longest = worker.find_runs()
        rows = longest * sizes.group
        heads = maximum(minimum(_ROWS // rows, ceil_div(sizes.cache_heads, team.size)), 1)
        ranges, by_block = ceil_div(sizes.cache_heads, heads), sizes.shared_bytes > 0
        parts = select(by_block, sizes.columns.most_blocks, 1)

        def piece(index: Value) -> _Piece:
            first = index % ranges * heads
            run = worker.run(index // ranges)
            return _Piece(run, first, minimum(heads, sizes.cache_heads - first), run.tokens * sizes.group)

        def shared_states(work: _Piece, block: Value) -> Matrix:
            tokens = (block * sizes.slices + work.run.slice) * sizes.tokens + work.run.first
            row = tokens * sizes.heads + work.first_head * work.rows
            return Matrix(team.scratch + row * sizes.state_bytes, sizes.state_bytes)

        team.begin(runs * ranges * parts)
        for item in team.take(runs * ranges * parts):
            work = piece(item // parts)
            worker.load(work)
            with when(by_block & (item % parts < worker.blocks)):
                worker.attend(work, item % parts, shared_states(work, item % parts))
            with when(~by_block):
                worker.reduce(work, lambda block: worker.attend(work, block, worker.block_states))  # noqa: B023
        with when(by_block):
            team.barrier()
            for index in loop(*team.share(runs * ranges)):
                work = piece(index)
                worker.sort(work.run)
                worker.reduce(work, lambda block: shared_states(work, block))  # noqa: B023 - it is called at once


@dataclass(frozen=True)
class _Piece:
    run: Run
    first_head: Value
    heads: Value
    """Of the cache."""
    rows: Value
    """For each of those."""


class _Sizes:
    def __init__(self, node: Tensor, strip: int) -> None:
        self.node, self.columns = node, Columns(node)
        self.queries, self.keys, self.values = (Tensor(node.source(index)) for index in range(3))
        self.key_width, self.tokens, self.heads, self.slices = self.queries.shape
        self.value_width, self.cache_heads = self.values.shape[0], self.keys.shape[2]
        self.group = self.heads // self.cache_heads
        self.state_bytes = softmax.VALUES + 4 * round_up(self.value_width, strip)
        tokens = self.tokens * self.slices
        shared = self.columns.most_blocks * tokens * self.heads * self.state_bytes
        self.shared_bytes = select((tokens <= _FEW_TOKENS) & (shared <= _MOST_SHARED_BYTES), shared, 0)
        """For the state of each row in each block, where the blocks are shared out."""


class _Worker:
    """One thread's scratch memory, and what it does with a piece."""

    def __init__(self, kernel: Attention, sizes: _Sizes, arena: Arena) -> None:
        self._kernel, self._sizes, rows = kernel, sizes, maximum(sizes.group, _ROWS)

        def matrix(count: Value | int, stride: Value | int) -> Matrix:
            return Matrix(arena.take(count * stride), stride)

        self._order, self._sorted = KeyOrder(sizes.columns, arena), Variable(-1)
        self._runs = matrix(sizes.tokens * sizes.slices, 24)
        self._queries = matrix(rows, 4 * sizes.key_width)
        self._scores, self._biases = matrix(rows, 4 * BLOCK), matrix(_ROWS, 4 * BLOCK)
        self._states, self.block_states = matrix(rows, sizes.state_bytes), matrix(rows, sizes.state_bytes)
        self._panel = arena.take(maximum(sizes.key_width, kernel.strip) * 4 * kernel.strip)
        self._addresses = arena.take(8 * (2 * BLOCK + kernel.strip))
        """Of cache rows, in the order of their reading: a block's keys, its values, and the next keys."""

    @property
    def blocks(self) -> Value:
        return ceil_div(self._order.end, BLOCK)

    def find_runs(self) -> tuple[Value, Value]:
        """Return their number, and the tokens in the longest."""
        sizes, count, length, longest = self._sizes, Variable(0), Variable(0), Variable(1)
        for slice_index in loop(0, sizes.slices):
            for token in loop(0, sizes.tokens):
                joins = Variable((token > 0) & ((length + 1) * sizes.group <= _ROWS))
                with when(joins):
                    self._order.enter(slice_index)
                    joins.set(self._order.follows(token))
                count.set(select(joins, count, count + 1))
                length.set(select(joins, length + 1, 1))
                longest.set(maximum(longest, length))
                for field, value in enumerate(Run(slice_index, token + 1 - length, length)):
                    self._runs[count - 1].store(value, field)
        return count, longest

    def run(self, index: Value) -> Run:
        return Run(*(self._runs[index].load(I64, field) for field in range(3)))

    def sort(self, run: Run) -> None:
        with when(~self._sorted.equals(token := run.slice * self._sizes.tokens + run.first)):
            self._sorted.set(token)
            self._order.sort(run)

    def load(self, work: _Piece) -> None:
        self.sort(work.run)
        for row, token, head in self._rows(work):
            query = self._sizes.queries.row(work.run.first + token, head, work.run.slice)
            copy_bytes(self._queries[row], query, self._queries.stride)

    def attend(self, work: _Piece, block: Value, states: Matrix) -> Matrix:
        """Write the state of each of the piece's rows in one block, and return `states`."""
        kernel, sizes, node = self._kernel, self._sizes, self._sizes.node
        count = minimum(self._order.end - block * BLOCK, BLOCK)
        self._find_rows(work.run, block)
        self._order.read_biases(work.run, block, self._biases, kernel.target.lanes)
        clear_bytes(self._scores.start, work.heads * work.rows * self._scores.stride)
        clear_bytes(states.start, work.heads * work.rows * states.stride)

        def multiply(head: Value, steps: Value, inputs: Matrix, totals: Matrix) -> None:
            inputs, totals = (Matrix(each[head * work.rows], each.stride) for each in (inputs, totals))
            multiply_panel(kernel.arithmetic, self._panel, steps, inputs, totals, work.rows)

        for key in loop(0, count, kernel.strip):
            for head in loop(0, work.heads):
                offset = (work.first_head + head) * sizes.keys.strides[2]
                kernel.cache.unpack_keys(kernel.target, self._addresses + 8 * key, offset, sizes.key_width, self._panel)
                multiply(head, sizes.key_width, self._queries, self._scores.from_byte(4 * key))
        scale, cap = node.parameter(F32, _SCALE), node.parameter(F32, _SOFT_CAP)
        for row, token, head in self._rows(work):
            slope = softmax.alibi_slope(node.parameter(F32, _ALIBI), head, sizes.heads)
            softmax.weigh(kernel.target, self._scores[row], self._biases[token], slope, scale, cap, states[row])
        for key in loop(0, count, kernel.strip):
            keys, addresses = minimum(count - key, kernel.strip), self._addresses + 8 * (BLOCK + key)
            for head in loop(0, work.heads):
                offset = (work.first_head + head) * sizes.values.strides[2]
                for column in loop(0, sizes.value_width, kernel.strip):
                    kernel.cache.unpack_values(kernel.target, addresses, offset, column, sizes.value_width, self._panel)
                    multiply(head, keys, self._scores.from_byte(4 * key), states.from_byte(softmax.VALUES + 4 * column))
        return states

    def reduce(self, work: _Piece, states_of: Callable[[Value], Matrix]) -> None:
        """Fold the blocks' states in order, and write the piece's results."""
        target, sizes, node = self._kernel.target, self._sizes, self._sizes.node
        for row, _, head in self._rows(work):
            sink = Variable(constant(POINTER, 0))
            with when(~node.source(_SINKS).is_null):
                sink.set(Tensor(node.source(_SINKS)).data + 4 * head)
            softmax.begin(self._states[row], sizes.state_bytes, sink)
        for block in loop(0, self.blocks):
            states = states_of(block)
            for row in loop(0, work.heads * work.rows):
                softmax.fold(target, self._states[row], states[row], sizes.value_width)
        for row, token, head in self._rows(work):
            result = node.row(head, work.run.first + token, work.run.slice)
            softmax.finish(target, self._states[row], result, sizes.value_width)

    def _rows(self, work: _Piece) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the rows: each one's number, its token within the run, and its head."""
        group = self._sizes.group
        for head in loop(0, work.heads):
            for token in loop(0, work.run.tokens):
                for member in loop(0, group):
                    yield head * work.rows + token * group + member, token, (work.first_head + head) * group + member

    def _find_rows(self, run: Run, block: Value) -> None:
        sizes = self._sizes
        keys, values = (each.row(0, 0, run.slice * each.shape[3] // sizes.slices) for each in (sizes.keys, sizes.values))
        for place in loop(0, BLOCK):
            cell = self._order.cell(block * BLOCK + place)
            self._addresses.store(keys + cell * sizes.keys.strides[1], place)
            self._addresses.store(values + cell * sizes.values.strides[1], BLOCK + place)
        for place in loop(0, self._kernel.strip):
            cell = self._order.cell((block + 1) * BLOCK + place)
            self._addresses.store(keys + cell * sizes.keys.strides[1], 2 * BLOCK + place)
