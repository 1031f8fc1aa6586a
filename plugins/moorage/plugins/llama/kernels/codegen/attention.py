"""Flash attention: ggml's `FLASH_ATTN_EXT`.

A piece of work is a run of tokens with a range of the cache's heads. Its rows are those tokens' queries for
each head that shares a head of the cache. For each block of keys, the scores and then the weighted values are
products of float tiles, so keys and values are read once for all the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moorage.plugins.llama.kernels.codegen import softmax, values
from moorage.plugins.llama.kernels.codegen.formats import FLOAT, FORMATS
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
    loop,
    maximum,
    minimum,
    round_up,
    select,
    when,
)
from moorage.plugins.llama.kernels.codegen.keys import BLOCK, MASK, SINKS, Columns, KeyOrder, Run
from moorage.plugins.llama.kernels.codegen.products import (
    multiply_rows,
    prepare_slice,
)
from moorage.plugins.llama.kernels.codegen.strips import Strips
from moorage.plugins.llama.kernels.codegen.targets import Target
from moorage.plugins.llama.kernels.codegen.tiles import FloatArithmetic, Matrix, arithmetic_for

_ROWS = 96
"""The most rows in a piece of work, unless one token has more.

Their state then fits the second level of cache.
"""
_EMPTY_BLOCKS = 2
"""About as many are only the engine's padding of the mask."""
_FEW_TOKENS = 16
_MOST_SHARED_BYTES = 32 << 20
_SCALE, _ALIBI, _SOFT_CAP = range(3)  # The node's parameters.


class Attention:
    """Implements `Operation`."""

    def __init__(self, target: Target, cache_type: str) -> None:
        self.target, self.value_type = target, values.VALUE_TYPES[cache_type]
        self.scoring = arithmetic_for(target, FORMATS[cache_type])
        self.summing = FloatArithmetic(target, FLOAT, target.attention_tile)
        self.strip = self.scoring.panel_rows
        """The cells that are read together."""
        self._type = cache_type

    def accepts(self, node: Tensor) -> Value:
        accepted = Variable(constant(BOOL, 0))
        with when(node.has_operation("FLASH_ATTN_EXT")):
            queries, keys, cached = (Tensor(node.source(index)) for index in range(3))
            accepted.set(
                queries.has_type("F32")
                & keys.has_type(self._type)
                & cached.has_type(self._type)
                & keys.shape[2].equals(cached.shape[2])
                & ((keys.shape[0] | cached.shape[0]) % self.scoring.block_columns).equals(0)
            )
            with when(~node.source(MASK).is_null):
                accepted.set(accepted & Tensor(node.source(MASK)).shape[2].equals(1))
        return accepted

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value:
        sizes, own = _Sizes(node, self.summing.panel_rows), Arena(as_value(0))
        _Worker(self, sizes, own)
        return sizes.shared_bytes + threads * own.size

    def compute(self, node: Tensor, team: Team) -> None:
        """Few tokens make few pieces, so then the blocks are shared out too, and folded after a barrier."""
        sizes, counted = _Sizes(node, self.summing.panel_rows), Arena(as_value(0))
        _Worker(self, sizes, counted)
        worker = _Worker(self, sizes, Arena(team.scratch + sizes.shared_bytes + team.index * counted.size))
        runs, longest = worker.find_runs()
        by_block = sizes.shared_bytes > 0
        parts = select(by_block, sizes.columns.most_blocks, 1)
        # Whole cells read best, so the heads are divided only as far as it takes to keep every thread busy.
        ways = minimum(ceil_div(2 * team.size, runs * maximum(parts - _EMPTY_BLOCKS, 1)), team.size)
        heads = maximum(minimum(_ROWS // (longest * sizes.group), ceil_div(sizes.cache_heads, ways)), 1)
        ranges = ceil_div(sizes.cache_heads, heads)

        def piece(index: Value) -> _Piece:
            first = index % ranges * heads
            run = worker.run(index // ranges)
            return _Piece(run, first, minimum(heads, sizes.cache_heads - first), run.tokens * sizes.group)

        def shared_states(work: _Piece, block: Value) -> Matrix:
            tokens = (block * sizes.slices + work.run.slice) * sizes.tokens + work.run.first
            row = tokens * sizes.heads + work.first_head * work.rows
            return Matrix(team.scratch + row * sizes.state_bytes, sizes.state_bytes)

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
    def __init__(self, node: Tensor, lanes: int) -> None:
        self.node, self.columns = node, Columns(node)
        self.queries, self.keys, self.values = (Tensor(node.source(index)) for index in range(3))
        self.key_width, self.tokens, self.heads, self.slices = self.queries.shape
        self.value_width, self.cache_heads = self.values.shape[0], self.keys.shape[2]
        self.group = self.heads // self.cache_heads
        self.state_bytes = softmax.VALUES + 4 * round_up(self.value_width, lanes)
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
        self._queries = matrix(
            rows, ceil_div(sizes.key_width, kernel.scoring.depth) * kernel.scoring.slice_bytes
        )
        self._scores, self._biases = matrix(rows, 4 * BLOCK), matrix(_ROWS, 4 * BLOCK)
        self._states, self.block_states = matrix(rows, sizes.state_bytes), matrix(rows, sizes.state_bytes)
        self._panel = arena.take(kernel.scoring.panel_bytes)
        heads, bytes_for_32 = minimum(sizes.cache_heads, _ROWS), kernel.value_type.bytes_for_32
        self._strips = Strips(sizes.keys, sizes.values, kernel.strip, heads, bytes_for_32, arena)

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
            inputs, scoring = self._queries[row - row % work.rows], self._kernel.scoring
            for part in loop(0, ceil_div(self._sizes.key_width, scoring.depth)):
                prepare_slice(scoring, query, self._sizes.key_width, part, inputs, row % work.rows, work.rows)

    def attend(self, work: _Piece, block: Value, states: Matrix) -> Matrix:
        """Write the state of each of the piece's rows in one block, and return `states`."""
        kernel, sizes, node = self._kernel, self._sizes, self._sizes.node
        count = minimum(self._order.end - block * BLOCK, BLOCK)
        self._strips.enter(self._order, block, work.run.slice, sizes.slices)
        self._order.read_biases(work.run, block, self._biases, kernel.target.lanes)
        clear_bytes(self._scores.start, work.heads * work.rows * self._scores.stride)
        clear_bytes(states.start, work.heads * work.rows * states.stride)

        for key, head, rows in self._strips.of_keys(count, work.first_head, work.heads):
            scores = Matrix(self._scores[head * work.rows] + 4 * key, self._scores.stride)
            multiply_rows(
                kernel.scoring, rows, self._queries[head * work.rows], work.rows, self._panel, scores
            )
        scale, cap = node.parameter(F32, _SCALE), node.parameter(F32, _SOFT_CAP)
        for row, token, head in self._rows(work):
            slope = softmax.alibi_slope(node.parameter(F32, _ALIBI), head, sizes.heads)
            softmax.weigh(
                kernel.target, self._scores[row], self._biases[token], slope, scale, cap, states[row]
            )
        for key, head, rows in self._strips.of_values(count, work.first_head, work.heads):
            weights = Matrix(self._scores[head * work.rows] + 4 * key, self._scores.stride)
            totals = Matrix(states[head * work.rows] + softmax.VALUES, states.stride)
            keys = minimum(count - key, kernel.strip)
            values.add_values(kernel.summing, kernel.value_type, rows, keys, weights, totals, work.rows)
        return states

    def reduce(self, work: _Piece, states_of: Callable[[Value], Matrix]) -> None:
        """Fold the blocks' states in order, and write the piece's results."""
        target, sizes, node = self._kernel.target, self._sizes, self._sizes.node
        for row, _, head in self._rows(work):
            sink = Variable(constant(POINTER, 0))
            with when(~node.source(SINKS).is_null):
                sink.set(Tensor(node.source(SINKS)).data + 4 * head)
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
                first_row, first_head = head * work.rows + token * group, (work.first_head + head) * group
                for member in loop(0, group):
                    yield first_row + member, token, first_head + member
