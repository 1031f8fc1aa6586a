"""Times a kernel against the engine's, on one thread and by its own clock."""

import statistics
import time
import timeit
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.nodes import Gelu, Graph, Norm
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE
from moorage.plugins.llama.speed.bench import Bench
from moorage.sdk import MIB

_BATCHES = (1, 4, 64)
"""One reply, several, and a prompt."""
_ENCODER_BATCHES = (16, 256)
"""One short text, and a full pack."""
_WIDTH, _ROWS, _WEIGHT_BYTES = 2048, 512, 48 * MIB
_HEAD_WIDTH, _HEADS, _CACHE_HEADS, _CELLS = 128, 8, 4, 1024
_SECONDS = 0.01


def speedup(work: str, kernel: linking.LinkedKernel) -> float:
    """The geometric mean, over the sizes of batch, of the engine's time over the kernel's."""
    theirs, ours = (list(_times(work, kernels)) for kernels in ([], [kernel]))
    return statistics.geometric_mean(slow / quick for slow, quick in zip(theirs, ours, strict=True))


def _times(work: str, kernels: list[linking.LinkedKernel]) -> Iterator[float]:
    linking.activate(kernels)
    if work == ROW_WISE:
        yield from _row_wise_times()
        return
    name, _, rest = work.partition(" ")
    kind, cpu = ggml.type_named(name), ggml.device_of_type(ggml.DeviceType.CPU) or 0
    with Bench(cpu, 1, _SECONDS, time.thread_time) as bench:
        if rest == "attention":
            cache = bench.cube(kind, _HEAD_WIDTH, _CACHE_HEADS, _CELLS)
            queries = [bench.cube(ggml.type_named("f32"), _HEAD_WIDTH, tokens, _HEADS) for tokens in _BATCHES]
            masks = [bench.matrix(ggml.type_named("f16"), _CELLS, tokens) for tokens in _BATCHES]
            bench.allocate(ggml.cpu_buffer_type())
            bench.fill([cache, *queries, *masks])
            yield from (
                bench.attention(query, [(cache, cache)], mask)
                for query, mask in zip(queries, masks, strict=True)
            )
        else:
            count = _WEIGHT_BYTES // (_ROWS * ggml.row_size(kind, _WIDTH))
            weights = [bench.matrix(kind, _WIDTH, _ROWS) for _ in range(count)]
            bench.allocate(bench.buffer_type_for(kind, _WIDTH, repacks=not kernels))
            bench.fill(weights)
            yield from (
                bench.products(weights if tokens < 8 else weights[:2], _WIDTH, tokens)
                for tokens in (_ENCODER_BATCHES if work == ENCODER else _BATCHES)
            )


def _row_wise_times() -> Iterator[float]:
    rows = np.random.default_rng(0).standard_normal((1, 1, 64, _WIDTH), np.float32)
    for case in Gelu(rows), Norm(rows):
        with closing(Graph()) as graph:
            compute = partial(graph.compute, case.node(graph), 1)
            yield min(timeit.repeat(compute, timer=time.thread_time, number=1))
