"""What a kernel knows of ggml: its tensors, its threads and their scratch memory.

Check it at each upgrade.
"""

from collections.abc import Iterator
from typing import Protocol

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.kernels.codegen.ir import (
    BOOL,
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    Type,
    Value,
    as_value,
    atomic_add,
    atomic_load,
    call,
    loop,
    maximum,
    minimum,
    repeat_while,
    round_up,
    select,
    when,
)
from moorage.plugins.llama.kernels.layouts import ComputeParams
from moorage.plugins.llama.kernels.layouts import Tensor as Fields


class Tensor:
    """A `ggml_tensor`. `shape` and `strides` are its `ne` and `nb`: the first axis is along a row."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer
        self.shape = [(pointer + Fields.ne.offset).load(I64, axis) for axis in range(4)]
        self.strides = [(pointer + Fields.nb.offset).load(I64, axis) for axis in range(4)]
        self.data = (pointer + Fields.data.offset).load(POINTER)
        self.extra = (pointer + Fields.extra.offset).load(POINTER)
        self.viewed = (pointer + Fields.view_src.offset).load(POINTER)

    def has_type(self, name: str) -> Value:
        return (self.pointer + Fields.type.offset).load(I32).equals(ggml.type_named(name))

    def has_operation(self, name: str) -> Value:
        return (self.pointer + Fields.op.offset).load(I32).equals(ggml.operation_named(name))

    def source(self, index: int) -> Value:
        """It may be null."""
        return (self.pointer + Fields.src.offset).load(POINTER, index)

    def parameter(self, kind: Type, index: int) -> Value:
        return (self.pointer + Fields.op_params.offset).load(kind, index)

    def row(self, *indices: Index) -> Value:
        """The address of the row with these indices on the second and later axes."""
        return sum(
            (stride * index for stride, index in zip(self.strides[1:], indices, strict=False)), self.data
        )


class Arena:
    """Lays arrays out one after another, each on a cache line.

    From the number 0, it only counts their bytes.
    """

    def __init__(self, start: Value) -> None:
        self._start = start
        self.size = as_value(0)

    def take(self, size: Index) -> Value:
        taken = self._start + self.size
        self.size += round_up(as_value(size), CACHE_LINE)
        return taken


class Team:
    """The threads that compute a node, as one of them sees it."""

    def __init__(self, params: Value) -> None:
        self.index = (params + ComputeParams.ith.offset).load(I32).to(I64)
        self.size = (params + ComputeParams.nth.offset).load(I32).to(I64)
        self._pool = (params + ComputeParams.threadpool.offset).load(POINTER)
        scratch = (params + ComputeParams.wdata.offset).load(POINTER)
        self._counters = scratch + (-scratch.address & CACHE_LINE - 1)
        self.scratch = self._counters + self.size * CACHE_LINE

    @staticmethod
    def own_bytes(threads: Value) -> Value:
        """What the team takes of the scratch memory, before `scratch`."""
        return (threads + 1) * CACHE_LINE

    def barrier(self) -> None:
        call("ggml_barrier", VOID, self._pool)

    def share(self, count: Value, thread: Value | None = None) -> tuple[Value, Value]:
        """The start and the end of a thread's equal part of `count` items."""
        thread = self.index if thread is None else thread
        return count * thread // self.size, count * (thread + 1) // self.size

    def take(self, count: Value, *, steals: Index = 1) -> Iterator[Value]:
        """A loop in which each item goes to one thread.

        A thread goes through its own share in order, so its reading is one stream that can be prefetched. If
        it `steals`, it first waits until every thread is here, and afterwards takes what the others have
        left, so a slow core holds up the rest by one item at most.
        """
        steals = as_value(steals, BOOL)
        (self._counters + self.index * CACHE_LINE).store(self.share(count)[0])
        with when(steals):
            self.barrier()
        for turn in loop(0, select(steals, self.size, 1)):
            owner = (self.index + turn) % self.size
            counter, end = self._counters + owner * CACHE_LINE, self.share(count, owner)[1]
            with repeat_while(lambda: atomic_load(counter) < end):  # noqa: B023 - it is called at once
                claim = select(steals, maximum((end - minimum(atomic_load(counter), end)) // 3, 1), count)
                first = atomic_add(counter, claim)
                yield from loop(first, minimum(first + claim, end))


class Operation(Protocol):
    """Emits the code for one kind of node."""

    def accepts(self, node: Tensor) -> Value:
        """Whether the kernel computes this node. It is asked about every node of a graph."""
        ...

    def scratch_bytes(self, node: Tensor, threads: Value) -> Value: ...

    def compute(self, node: Tensor, team: Team) -> None: ...
