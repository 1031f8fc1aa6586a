"""What the machine can do at best: loops that only read memory, or only multiply."""

import ctypes
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import add

import numpy as np

from moorage.plugins.llama.kernels.codegen import ir
from moorage.plugins.llama.kernels.codegen.compiler import compile_module
from moorage.plugins.llama.kernels.codegen.targets import Target
from moorage.plugins.llama.kernels.linking import load_object
from moorage.sdk import GIB

_CHAINS, _TURNS, _TRIES = 12, 10_000_000, 5
_Loop = AbstractContextManager[Callable[[], object]]


def bandwidth(target: Target, threads: int) -> float:
    """Bytes a second, with the best of several ways to read a GiB. numpy asks for huge pages for it."""
    memory = np.ones(GIB, np.uint8)
    ways = (
        reading(target, memory, threads, streams, ahead) for streams in (1, 4) for ahead in (0, 2048, 16384)
    )
    return memory.size / min(map(_least_seconds, ways))


def reading(target: Target, memory: np.ndarray, threads: int, streams: int = 1, ahead: int = 0) -> _Loop:
    """A loop that reads all of `memory`, with so many streams in each thread, and prefetches so far ahead."""
    size = memory.size // threads // 4096 * 4096

    def read(start: ir.Value) -> ir.Value:
        total = ir.Variable(ir.constant(target.words, 0))
        for offset in ir.loop(0, size // streams, ir.CACHE_LINE):
            for line in (start + offset + stream * (size // streams) for stream in range(streams)):
                if ahead:
                    ir.prefetch(line + ahead, level=2)
                total.set(total + line.load(target.words))
        return ir.reduce_lanes(add, total)

    return _in_threads(target, read, memory[: size * threads].reshape(threads, size))


def peak(target: Target, threads: int, kind: str) -> float:
    """Multiply-adds a second, of `bytes`, `bfloats` or `floats`."""
    step, each, register = {
        "bytes": (
            lambda total, x: target.dot(total, total if target.run_length(15) else x, x, 15),
            4,
            target.words,
        ),
        "bfloats": (lambda total, x: target.dot_bfloats(total, x, x), 2, target.floats),
        "floats": (lambda total, x: ir.fma(x, x, total), 1, target.floats),
    }[kind]

    def multiply(start: ir.Value) -> ir.Value:
        factor, *totals = (ir.Variable(start.load(register, index)) for index in range(_CHAINS + 1))
        for _ in ir.loop(0, _TURNS):
            for total in totals:
                total.set(step(total, factor))
        return ir.reduce_lanes(add, reduce(add, totals).view(ir.I32))

    memory = np.zeros((threads, 4096), np.uint8)
    return (
        threads
        * _TURNS
        * _CHAINS
        * target.lanes
        * each
        / _least_seconds(_in_threads(target, multiply, memory))
    )


@contextmanager
def _in_threads(
    target: Target, body: Callable[[ir.Value], ir.Value], memory: np.ndarray
) -> Iterator[Callable[[], object]]:
    """Gives what runs `body` once, with a thread on each row of `memory`."""
    module = ir.Module()
    module.export("run", 1, body)
    find = load_object(compile_module(module, target))
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(find("run"))
    with ThreadPoolExecutor(max(len(memory) - 1, 1)) as pool:

        def once() -> object:
            others = pool.map(run, [row.ctypes.data for row in memory[1:]])
            return run(memory.ctypes.data), list(others)

        yield once


def _least_seconds(loop: _Loop) -> float:
    with loop as run:
        return min(timeit.repeat(run, number=1, repeat=_TRIES))
