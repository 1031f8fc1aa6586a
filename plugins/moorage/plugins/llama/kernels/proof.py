"""The test that a kernel must pass before it is used: nodes that it cannot have seen, held against numpy."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.nodes import Attending, Case, Cast, Gelu, Graph, Norm, Pad, Product, Stored
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE

TOLERANCE = 1e-4
"""Of a typical entry.

The inputs lose nothing when they are rounded, so only the order of the sums may differ.
"""

ENCODER_TOLERANCE = 2e-3
"""That kernel rounds both sides. Its usual error is a fourteenth of this."""

_TOKENS = range(1, 14)  # Each size of tile is code of its own.
_THREADS = 2


def find_fault(work: str, kernel: linking.LinkedKernel) -> str | None:
    """What is wrong with a kernel, as the end of a sentence."""
    linking.activate([kernel])
    for what, case in known_answers(work, np.random.default_rng()):
        with closing(Graph()) as graph:
            if not kernel.accepts(node := case.node(graph)):
                return f"declined {what}"
            graph.compute(node, _THREADS)
            expected = case.answer()
            error = np.abs(graph.result(node) - expected).max() / np.sqrt(np.mean(expected**2))
        if not error <= (ENCODER_TOLERANCE if work == ENCODER else TOLERANCE):
            return (
                f"was off by {100 * error:.2g}% on {what}"
                if np.isfinite(error)
                else f"gave NaN or infinity on {what}"
            )
    return None


def known_answers(work: str, random: np.random.Generator) -> Iterator[tuple[str, Case]]:
    if work == ROW_WISE:
        rows = np.asarray(random.normal(1, 4, (2, 3, 5, 96)), np.float32)
        cases: dict[str, Case] = {
            "a GELU": Gelu(rows),
            "a norm": Norm(rows, 0.1),
            "a padding": Pad(rows, (1, 6, 2)),
            "a cast": Cast(rows),
        }
        return iter(cases.items())
    kind, _, rest = work.partition(" ")
    return _attentions(kind, random) if rest == "attention" else _products(kind, random)


def exact_inputs(random: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    """Floats that eight bits and a scale hold exactly, whether a scale serves 32 of them or 256."""
    codes = random.integers(-127, 128, shape)
    codes[..., ::32] = 127
    scales = 2.0 ** random.integers(-8, -5, (*shape[:-1], shape[-1] // 256 + 1))
    return np.asarray(codes * np.repeat(scales, 256, axis=-1)[..., : shape[-1]], np.float32)


def _products(kind: str, random: np.random.Generator) -> Iterator[tuple[str, Product]]:
    """The last panel is partly filled.

    The groups differ in size, so that every bit of their scales counts.
    """
    values = random.standard_normal((3, 77, 512)) * np.repeat(
        random.uniform(0.05, 1, (3, 77, 32)), 16, axis=-1
    )
    weights = Stored.of(values, kind)
    for tokens in _TOKENS:
        yield (
            f"a batch of {tokens}",
            Product(Stored(kind, weights.data[:1]), exact_inputs(random, 1, tokens, 512)),
        )
    experts = np.array([[2, 0], [1, 2], [-1, 2]], np.int32)
    yield "a product of experts", Product(weights, exact_inputs(random, 3, 1, 512), experts)


def _attentions(kind: str, random: np.random.Generator) -> Iterator[tuple[str, Attending]]:
    """Over a sequence that lies scattered in the cache, through a window that spans several blocks."""
    length, window = 300, 200
    keys, values = (Stored.of(random.standard_normal((length, 2, 64)), kind) for _ in range(2))
    positions = random.permutation(length).astype(np.int32)
    for tokens in (*_TOKENS, 50):
        behind = np.arange(length - tokens, length)[:, None] - positions
        heads, plain = (2, True) if tokens < 13 else (6, False)
        yield (
            f"a batch of {tokens}",
            Attending(
                queries=exact_inputs(random, 1, tokens, heads, 64),
                keys=keys,
                values=values,
                mask=np.where((behind >= 0) & (behind < window), 0, -np.inf).astype(np.float16)[None],
                cells=np.arange(length, dtype=np.int32)[None],
                positions=positions,
                sinks=None if plain else random.standard_normal(heads, np.float32),
                soft_cap=0 if plain else 3,
            ),
        )
