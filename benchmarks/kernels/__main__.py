"""Run with `python -m benchmarks.kernels`. The tables go to standard output, a row at a time."""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.kernels import limits
from benchmarks.peers.__main__ import describe_machine
from moorage.plugins.llama.bindings import engine_log, ggml
from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.catalog import CACHE_TYPES, WEIGHT_TYPES
from moorage.plugins.llama.kernels.choice import runnable_instruction_sets
from moorage.plugins.llama.kernels.codegen.compiler import compile_kernel
from moorage.plugins.llama.kernels.codegen.targets import TARGETS
from moorage.plugins.llama.loading.cpu_kernels import attention_over
from moorage.plugins.llama.speed.bench import Bench
from moorage.sdk import MIB

_WORK = (*WEIGHT_TYPES, *map(attention_over, CACHE_TYPES))
_BATCHES = (1, 4, 8, 512)
_BYTES = 512 * MIB
"""What a small batch reads in all, which no cache holds."""
_HEAD_WIDTH, _HEADS, _CACHE_HEADS, _CELLS = 128, 32, 8, 2048
_SECONDS = 0.3


class Rate(NamedTuple):
    bytes: float
    multiply_adds: float
    """Both in a second."""


def products(bench: Bench, kind: int, width: int, *, repacks: bool) -> Iterator[Rate]:
    size = width * ggml.row_size(kind, width)
    weights = [bench.matrix(kind, width, width) for _ in range(min(_BYTES // size, 1000))]
    bench.allocate(bench.buffer_type_for(kind, width, repacks=repacks))
    bench.fill(weights)
    for tokens in _BATCHES:
        used = weights if tokens < 64 else weights[:8]
        rate = len(used) / bench.products(used, width, tokens)
        yield Rate(rate * size, rate * width * width * tokens)


def attentions(bench: Bench, kind: int) -> Iterator[Rate]:
    size = 2 * _CELLS * _CACHE_HEADS * ggml.row_size(kind, _HEAD_WIDTH)
    caches = [bench.cube(kind, _HEAD_WIDTH, _CACHE_HEADS, _CELLS) for _ in range(2 * (_BYTES // size))]
    queries = [bench.cube(ggml.type_named("f32"), _HEAD_WIDTH, tokens, _HEADS) for tokens in _BATCHES]
    masks = [bench.matrix(ggml.type_named("f16"), _CELLS, tokens) for tokens in _BATCHES]
    bench.allocate(ggml.cpu_buffer_type())
    bench.fill([*caches, *queries, *masks])
    for tokens, query, mask in zip(_BATCHES, queries, masks, strict=True):
        layers = list(zip(caches[::2], caches[1::2], strict=True))[: None if tokens < 64 else 1]
        rate = len(layers) / bench.attention(query, layers, mask)
        yield Rate(rate * size, rate * 2 * _CELLS * _HEADS * _HEAD_WIDTH * tokens)


def measure(work: str, kernels: list[linking.LinkedKernel], arguments: argparse.Namespace) -> list[Rate]:
    linking.activate(kernels)
    name, _, attention = work.partition(" ")
    kind = ggml.type_named(name)
    with (
        engine_log.capture(echo=False),
        Bench(ggml.device_of_type(ggml.DeviceType.CPU) or 0, arguments.threads, _SECONDS) as bench,
    ):
        return list(
            attentions(bench, kind)
            if attention
            else products(bench, kind, arguments.width, repacks=not kernels)
        )


def main() -> None:
    runnable = runnable_instruction_sets()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=_WORK, default=_WORK, help="only these kernels")
    parser.add_argument("--instructions", choices=runnable, default=next(iter(runnable), None))
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    parser.add_argument("--width", type=int, default=2048, help="of the square matrices, a multiple of 256")
    arguments = parser.parse_args()
    target, threads = TARGETS[arguments.instructions], arguments.threads
    bandwidth = limits.bandwidth(target, threads)
    kinds = ("bytes", "floats", *["bfloats"] * target.multiplies_bfloats)
    peaks = {kind: limits.peak(target, threads, kind) for kind in kinds}
    print(f"{describe_machine()}, {arguments.instructions}, {threads} threads: {bandwidth / 1e9:.1f} GB/s")
    print(
        "G multiply-adds a second:", ", ".join(f"{rate / 1e9:.0f} of {kind}" for kind, rate in peaks.items())
    )
    print("\nEach cell is the share of whichever limit is nearer, and then the speed over the engine's.\n")
    print(f"| kernel | {' | '.join(map(str, _BATCHES))} tokens |\n{'|---' * (len(_BATCHES) + 1)}|")
    for work in arguments.work:
        floats = work in ("F32", "F16", "BF16") or work.endswith("attention")
        peak = peaks["bfloats" if work == "BF16" and "bfloats" in peaks else "floats" if floats else "bytes"]
        ours = measure(work, [linking.link(compile_kernel(work, arguments.instructions))], arguments)
        cells = []
        for rate, theirs in zip(ours, measure(work, [], arguments), strict=True):
            share, limit = max((rate.bytes / bandwidth, "memory"), (rate.multiply_adds / peak, "peak"))
            cells.append(f"{share:.0%} of {limit}, {rate.bytes / theirs.bytes:.2f}")
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
