"""Random nodes, and running one on a kernel."""

from contextlib import closing
from functools import cache, partial

import gguf
import numpy as np
import pytest
from filelock import FileLock

from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.catalog import INSTRUCTION_SETS, WORK
from moorage.plugins.llama.kernels.choice import runnable_instruction_sets
from moorage.plugins.llama.kernels.nodes import Attending, Cast, Gelu, Graph, Norm, Pad, Product, Stored
from moorage.plugins.llama.kernels.proof import ENCODER_TOLERANCE, TOLERANCE, exact_inputs
from moorage.plugins.llama.kernels.verdicts import Verdicts
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE
from tests.conftest import CACHE

RUNNABLE = [
    pytest.param(
        name, marks=pytest.mark.skipif(name not in runnable_instruction_sets(), reason=f"needs {name}")
    )
    for name in INSTRUCTION_SETS
    if name != "dotprod" or name in runnable_instruction_sets()  # `test_emulated.py` has it otherwise
]


@cache
def _verdicts(instructions):
    return Verdicts(str(CACHE), instructions, "the tests", 60)


def linked(work, instructions):
    """Compiled and proved in a probe, as a load has it done."""
    with FileLock(CACHE / f"{instructions}.lock"):  # or each worker would compile them all
        verdict = _verdicts(instructions).get(WORK, timed=False)[work]
    assert not verdict.failure
    return linking.link(verdict.code)


def run(kernel, case, threads=1):
    linking.activate([kernel] if kernel else [])
    with closing(Graph()) as graph:
        node = case.node(graph)
        assert kernel is None or kernel.accepts(node)
        graph.result(node)[:] = np.nan
        graph.compute(node, threads)
        return graph.result(node).copy()


def assert_close(found, expected, work=None):
    tolerance = ENCODER_TOLERANCE if work == ENCODER else TOLERANCE
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def random_case(random, work):
    if work == ROW_WISE:
        shape = *random.integers(1, 5, 3), 16 * random.integers(1, 30)
        rows = random.normal(random.normal(), random.choice([0.01, 1, 1e4]), shape)
        pad = partial(Pad, zeros=tuple(random.integers(0, 9, 3).tolist()))
        return random.choice([Gelu, Norm, pad, Cast])(rows.clip(-6e4, 6e4).astype(np.float32))
    if work == ENCODER:
        width, rows = 128 * random.integers(1, 5), random.choice([16, 33, 64, 130])
        inputs = random.standard_normal((1, random.choice([1, 2, 7, 30, 400]), width), np.float32)
        return Product(random_weights(random, "F16", 1, rows, width), inputs)
    kind, _, attention = work.partition(" ")
    return (random_attention if attention else random_product)(random, kind)


def random_weights(random, kind, *shape):
    """Random bits, so that every field takes all its values, the extremes among them."""
    if kind in ("F32", "F16", "BF16"):
        return Stored.of(random.standard_normal(shape), kind)
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // columns, size), np.uint8)
    blocks[random.random(len(blocks)) < 0.1] = random.choice([0, 255, 0x80, 0x7F])
    halves = {"Q6_K": [208], "Q3_K": [108], "Q2_K": [80, 82], "MXFP4": []}
    for offset in halves.get(kind, [0, 2] if kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else [0]):
        blocks[:, offset : offset + 2] = (
            random.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        )
    if kind == "MXFP4":
        blocks[:, 0] = random.choice([0, 1, 2, 120, 125, 127], len(blocks))
    return Stored(kind, blocks.reshape(*shape[:-1], -1))


def random_product(random, kind):
    columns = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    width = max(columns, 16) * random.integers(1, 4 if columns > 32 else 20)
    rows, matrices = random.choice([1, 5, 16, 33, 64, 130]), random.choice([1, 1, 2, 5])
    weights, tokens = (
        random_weights(random, kind, matrices, rows, width),
        random.choice([1, 2, 3, 7, 11, 30, 400]),
    )
    if random.random() < 0.6:
        inputs = exact_inputs(random, matrices * random.integers(1, 3), tokens, width)
        return Product(
            weights,
            np.where(random.random(inputs.shape[:-1])[..., None] < 0.2, np.sign(inputs) * 127, inputs),
        )
    used = random.integers(1, matrices + 1)
    experts = random.integers(-1, matrices, (min(tokens, 30), used), np.int32)
    return Product(weights, exact_inputs(random, len(experts), random.choice([1, used]), width), experts)


def random_attention(random, kind):
    """Up to three sequences, scattered through one cache, whose newest tokens make the batch."""
    step = 32 if kind == "Q8_0" else 16
    key_width, value_width = step * random.integers(1, 5, 2)
    cache_heads, group = random.choice([1, 2, 3]), random.choice([1, 1, 3, 8])
    sequences, sliced = random.integers(1, 4), random.random() < 0.5
    lengths = random.choice([1, 20, 128, 129, 300], sequences)
    new = np.minimum(random.choice([1, 2, 5, 17, 110], sequences), lengths)
    new = np.full(sequences, new.min()) if sliced else new
    owners = np.concatenate([np.repeat(np.arange(sequences), lengths), np.full(random.integers(0, 40), -1)])
    positions = np.concatenate([*map(np.arange, lengths), np.full(np.sum(owners < 0), -1)]).astype(np.int32)
    if random.random() < 0.7:
        order = random.permutation(len(owners))
        owners, positions = owners[order], positions[order]
    asking = np.repeat(np.arange(sequences), new)[:, None]
    behind = (
        np.concatenate([np.arange(n - k, n) for n, k in zip(lengths, new, strict=True)])[:, None] - positions
    )
    alibi = random.choice([0, 0, 8])
    visible = (owners == asking) & (behind >= 0) & (behind < random.choice([1, 50, 1000]))
    mask = (
        np.where(visible, -behind * bool(alibi), -np.inf)
        .astype(np.float16)
        .reshape(sequences if sliced else 1, -1, len(owners))
    )
    cells = None
    if sliced:
        cells = np.full((sequences, len(owners)), -1, np.int32)
        for index, length in enumerate(lengths):
            cells[index, :length] = np.flatnonzero(owners == index)
        mask = np.where(cells[:, None] < 0, -np.inf, np.take_along_axis(mask, cells[:, None], -1)).astype(
            np.float16
        )
    return Attending(
        queries=exact_inputs(random, *mask.shape[:2], cache_heads * group, key_width),
        keys=Stored.of(random.standard_normal((len(owners), cache_heads, key_width)), kind),
        values=Stored.of(random.standard_normal((len(owners), cache_heads, value_width)), kind),
        mask=None if not (sliced or alibi) and random.random() < 0.15 else mask,
        cells=cells,
        positions=positions if random.random() < 0.8 else None,
        sinks=random.standard_normal(cache_heads * group, np.float32) if random.random() < 0.3 else None,
        scale=random.choice([0.1, 1]),
        soft_cap=random.choice([0, 0, 5]),
        alibi=alibi,
    )
