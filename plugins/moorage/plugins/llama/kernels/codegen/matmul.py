"""Matrix products: ggml's `MUL_MAT`, and `MUL_MAT_ID`, in which each token chooses among experts.

Both are the same here. Each row of the result is routed to one matrix of weights. The rows of a matrix, up to
`_JOB_TOKENS` of them, make a job, and the threads share out each job's panels of weight rows.
"""

from collections.abc import Callable

from moorage.plugins.llama.kernels.codegen.graph import Arena, Team, Tensor
from moorage.plugins.llama.kernels.codegen.ir import (
    BOOL,
    CACHE_LINE,
    I32,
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
    minimum,
    round_up,
    select,
    when,
)
from moorage.plugins.llama.kernels.codegen.products import PanelRows, multiply_rows, prepare_slice
from moorage.plugins.llama.kernels.codegen.tiles import Arithmetic, Matrix

_JOB_TOKENS = 256
_FEW_TOKENS = 8
"""Up to this many, each thread prepares all the inputs for itself. Reading what another core has just written
takes longer, above all if the two share no cache."""
_SMALL_BYTES = 2 << 20
"""With few tokens, a matrix this small is done too soon for stealing to repay its barrier."""
_HINT = 1
"""The node's parameter that says when the engine has a quicker way, as for a Hadamard matrix."""


class MatMul:
    """Implements `Operation`."""

    def __init__(self, arithmetic: Arithmetic, weight_type: str, *, takes_views: bool = True) -> None:
        """A KV cache comes as a view, where a file's weights do not."""
        self._arithmetic, self._type, self._takes_views = arithmetic, weight_type, takes_views
        self._panel_rows = arithmetic.panel_rows

    def accepts(self, node: Tensor) -> Value:
        accepted = Variable(constant(BOOL, 0))
        with when(node.has_operation("MUL_MAT") | self._has_experts(node)):
            weights, inputs = Tensor(node.source(0)), Tensor(node.source(1))
            accepted.set(
                weights.has_type(self._type)
                & inputs.has_type("F32")
                & (weights.strides[0] <= weights.strides[1])
                & inputs.strides[0].equals(4)
                & (weights.shape[0] % self._arithmetic.block_columns).equals(0)
                & node.parameter(I32, _HINT).equals(0)
                & (weights.viewed.is_null | int(self._takes_views))
            )
        return accepted

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value:
        own = Arena(as_value(0))
        self._own_scratch(node, own)
        copies = select(_result_rows(node) <= _FEW_TOKENS, threads, 1)
        return threads * own.size + copies * self._prepared_bytes(node)

    def compute(self, node: Tensor, team: Team) -> None:
        weights, counted, few = Tensor(node.source(0)), Arena(as_value(0)), _result_rows(node) <= _FEW_TOKENS
        self._own_scratch(node, counted)
        routes, scratch = self._own_scratch(node, Arena(team.scratch + team.index * counted.size))
        start = team.size * counted.size + select(few, team.index, 0) * self._prepared_bytes(node)
        prepared = Matrix(team.scratch + start, self._token_bytes(node))
        routes.sort(node, self._has_experts(node), team)
        panels = ceil_div(weights.shape[1], self._panel_rows)
        for job in loop(0, routes.job_count):
            self._prepare(routes, job, weights.shape[0], prepared, team, few)
        is_small = few & (weights.shape[1] * weights.strides[1] <= _SMALL_BYTES)
        for item in team.take(routes.job_count * panels, steals=~is_small):
            self._multiply(
                weights, routes, item // panels, item % panels * self._panel_rows, prepared, scratch
            )

    def _has_experts(self, node: Tensor) -> Value:
        return node.has_operation("MUL_MAT_ID")

    def _token_bytes(self, node: Tensor) -> Value:
        """A job's inputs start at the row of its first token. There they lie by panel, and then by token."""
        return (
            ceil_div(Tensor(node.source(0)).shape[0], self._arithmetic.depth) * self._arithmetic.slice_bytes
        )

    def _prepared_bytes(self, node: Tensor) -> Value:
        return round_up(_result_rows(node) * self._token_bytes(node), CACHE_LINE)

    def _own_scratch(self, node: Tensor, arena: Arena) -> tuple["_Routes", "_PanelScratch"]:
        return _Routes(node, arena), _PanelScratch(self._arithmetic, arena)

    def _prepare(
        self, routes: "_Routes", job: Value, columns: Value, prepared: Matrix, team: Team, alone: Value
    ) -> None:
        arithmetic, (_, first, tokens) = self._arithmetic, routes.job(job)
        slices = ceil_div(columns, arithmetic.depth)
        # Where jobs are many and small, as with experts, the shares rotate so that no thread gets every one.
        start, end = team.share(tokens * slices, (team.index + job) % team.size)
        for item in loop(select(alone, 0, start), select(alone, tokens * slices, end)):
            token = item // slices
            source = routes.sources.load(POINTER, first + token)
            prepare_slice(arithmetic, source, columns, item % slices, prepared[first], token, tokens)

    def _multiply(
        self,
        weights: Tensor,
        routes: "_Routes",
        job: Value,
        row: Value,
        prepared: Matrix,
        scratch: "_PanelScratch",
    ) -> None:
        """One panel's rows, through all their columns, with a job's tokens."""
        arithmetic, (matrix, first, tokens) = self._arithmetic, routes.job(job)
        (columns, rows, *_), stride = weights.shape, weights.strides[1]
        for lane in loop(0, self._panel_rows):  # Lanes beyond the last row repeat it, and are dropped.
            scratch.rows.store(matrix + minimum(row + lane, rows - 1) * stride, lane)
        next_matrix, _, _ = routes.job(minimum(job + 1, routes.job_count - 1))
        following = row + self._panel_rows
        source = PanelRows(
            scratch.rows, columns, select(following < rows, matrix + following * stride, next_matrix)
        )
        clear_bytes(scratch.totals.start, tokens * scratch.totals.stride)
        multiply_rows(arithmetic, source, prepared[first], tokens, scratch.panel, scratch.totals)
        for token in loop(0, tokens):
            result = routes.results.load(POINTER, first + token) + 4 * row
            with when(following <= rows):
                copy_bytes(result, scratch.totals[token], 4 * self._panel_rows)
            with when(following > rows):
                copy_bytes(result, scratch.totals[token], 4 * (rows - row))


class _PanelScratch:
    def __init__(self, arithmetic: Arithmetic, arena: Arena) -> None:
        rows = arithmetic.panel_rows
        self.rows = arena.take(8 * rows)
        """The address of each of the panel's rows."""
        self.panel = arena.take(arithmetic.panel_bytes)
        self.totals = Matrix(arena.take(_JOB_TOKENS * 4 * rows), 4 * rows)


class _Routes:
    """The result's rows, sorted by their matrix of weights.

    Each thread sorts a copy, which spares a barrier.
    """

    def __init__(self, node: Tensor, arena: Arena) -> None:
        weights, rows = Tensor(node.source(0)), _result_rows(node)
        self._matrices = weights.shape[2] * weights.shape[3]
        self.sources, self.results = arena.take(8 * rows), arena.take(8 * rows)
        """The address of each row's inputs, and of the row."""
        self.job_count = Variable(0)
        self._jobs = Matrix(arena.take(24 * (self._matrices + rows // _JOB_TOKENS)), 24)
        self._places = arena.take(8 * self._matrices)

    def job(self, index: Value) -> tuple[Value, Value, Value]:
        """Its weights, its first row and its number of rows."""
        record = self._jobs[index]
        return record.load(POINTER), record.load(I64, 1), record.load(I64, 2)

    def sort(self, node: Tensor, has_experts: Value, team: Team) -> None:
        weights, places = Tensor(node.source(0)), self._places

        def count(matrix: Value, _source: Value, _result: Value) -> None:
            with when(matrix >= 0):
                places.store(places.load(I64, matrix) + 1, matrix)

        def place(matrix: Value, source: Value, result: Value) -> None:
            with when(matrix >= 0):
                row = places.load(I64, matrix)
                self.sources.store(source, row)
                self.results.store(result, row)
                places.store(row + 1, matrix)
            with when((matrix < 0) & team.index.equals(0)):  # ggml's way to skip an expert
                clear_bytes(result, 4 * node.shape[0])

        clear_bytes(places, 8 * self._matrices)
        _visit_rows(node, has_experts, count)
        start = Variable(0)
        for matrix in loop(0, self._matrices):
            rows = places.load(I64, matrix)
            places.store(start, matrix)
            for first in loop(0, rows, _JOB_TOKENS):
                data = weights.row(0, matrix % weights.shape[2], matrix // weights.shape[2])
                for field, value in enumerate((data, start + first, minimum(rows - first, _JOB_TOKENS))):
                    self._jobs[self.job_count].store(value, field)
                self.job_count.set(self.job_count + 1)
            start.set(start + rows)
        _visit_rows(node, has_experts, place)


def _visit_rows(node: Tensor, has_experts: Value, visit: Callable[[Value, Value, Value], None]) -> None:
    """Call `visit` with the number of each row's matrix, the address of its inputs, and its own."""
    weights, inputs = Tensor(node.source(0)), Tensor(node.source(1))
    for outer in loop(0, node.shape[3]):
        for inner in loop(0, node.shape[2]):
            broadcast = inner * weights.shape[2] // node.shape[2]
            broadcast += outer * weights.shape[3] // node.shape[3] * weights.shape[2]
            for index in loop(0, node.shape[1]):
                matrix = Variable(broadcast)
                with when(has_experts):
                    choices = Tensor(node.source(2))
                    matrix.set((choices.row(inner) + index * choices.strides[0]).load(I32).to(I64))
                source = inputs.row(index % inputs.shape[1], inner, outer)
                visit(matrix, source, node.row(index, inner, outer))


def _result_rows(node: Tensor) -> Value:
    return node.shape[1] * node.shape[2] * node.shape[3]
