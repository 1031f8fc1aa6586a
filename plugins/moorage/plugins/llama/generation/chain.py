"""llama.cpp's own samplers, given only the tokens that can win."""

import ctypes
import secrets
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.recipe import Recipe
from moorage.sdk import Floats

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_GROUPS = 2048
_LOWEST = np.finfo(np.float32).min
_MIROSTAT_ESTIMATE = 100
"""How many tokens Mirostat 1 estimates the distribution's slope from."""


class Chain:
    """Truncates, applies the temperature and draws: one random number for each token."""

    def __init__(self, recipe: Recipe, vocabulary: int) -> None:
        self._top_k = 0 if recipe.mirostat else max(recipe.top_k, 0)
        self._native = llama.llama_sampler_chain_init(llama.llama_sampler_chain_params(no_perf=True))
        weakref.finalize(self, llama.llama_sampler_free, self._native)
        for link in _links(recipe, vocabulary):
            llama.llama_sampler_chain_add(self._native, link)
        self._array: Any = llama.llama_token_data_array()
        self._reference: Any = ctypes.byref(self._array)
        self._allocate(0)

    def draw(self, logits: Floats) -> int | None:
        """Return None if no logit is a usable number."""
        tokens = contenders(logits, self._top_k)
        count = len(tokens)
        if not count:
            return None
        if count > len(self._ids):
            self._allocate(min(2 * count, len(logits)))
        self._ids[:count] = tokens
        self._logits[:count] = logits[tokens]
        array = self._array
        # XTC moves the start of the array, past the tokens that it excludes.
        array.data, array.size, array.selected, array.sorted = self._start, count, -1, False
        llama.llama_sampler_apply(self._native, self._reference)
        return int(array.data[array.selected].id)

    def skip(self, count: int) -> None:
        """Spend the random numbers of tokens that were not drawn, so that a seeded reply is the same."""
        for _ in range(count):
            self.draw(np.zeros(2, np.float32))

    def _allocate(self, count: int) -> None:
        candidates = np.zeros(count, CANDIDATE)
        self._ids, self._logits = candidates["id"], candidates["logit"]
        self._start = candidates.ctypes.data_as(llama.llama_token_data_p)


def contenders(logits: Floats, top_k: int) -> NDArray[np.intp]:
    """Tokens among which the best `top_k` are, and not many more; with 0, all that are possible.

    The vocabulary is dealt into groups. At least k tokens reach the k-th highest of the groups' maxima, so
    nothing below it can be among the best k, and only the groups that reach it need be read again.
    """
    depth = len(logits) // _GROUPS
    if not depth or not 0 < top_k <= _GROUPS:
        return (logits >= _LOWEST).nonzero()[0]
    dealt = depth * _GROUPS
    maxima = np.fmax.reduce(logits[:dealt].reshape(depth, _GROUPS))
    ranked = maxima.copy()
    ranked.partition(-top_k)
    bar = max(_LOWEST, ranked[-top_k])
    tokens: NDArray[np.intp] = (_offsets(depth) + (maxima >= bar).nonzero()[0]).ravel()
    tokens = tokens[logits.take(tokens) >= bar]
    if dealt < len(logits) and len(rest := (logits[dealt:] >= bar).nonzero()[0]):
        return np.concatenate((tokens, rest + dealt))
    return tokens


@cache
def _offsets(depth: int) -> NDArray[np.intp]:
    """A column of the distances from a group's first token to each of its others."""
    return np.arange(depth, dtype=np.intp)[:, None] * _GROUPS


def _links(recipe: Recipe, vocabulary: int) -> Iterator[Any]:
    # The engine takes the largest 32-bit seed to mean a random one.
    seed = (secrets.randbits(32) if recipe.seed == -1 else recipe.seed) % llama.LLAMA_DEFAULT_SEED
    tau, eta = recipe.mirostat_tau, recipe.mirostat_eta
    if not recipe.mirostat:
        yield llama.llama_sampler_init_top_k(recipe.top_k)
        yield llama.llama_sampler_init_typical(recipe.typical_p, 1)
        yield llama.llama_sampler_init_top_p(recipe.top_p, 1)
        yield llama.llama_sampler_init_min_p(recipe.min_p, 1)
        if recipe.xtc_probability:
            yield llama.llama_sampler_init_xtc(recipe.xtc_probability, recipe.xtc_threshold, 1, seed)
    yield llama.llama_sampler_init_temp(recipe.temperature)
    if recipe.mirostat == 1:
        yield llama.llama_sampler_init_mirostat(vocabulary, seed, tau, eta, _MIROSTAT_ESTIMATE)
    elif recipe.mirostat == 2:
        yield llama.llama_sampler_init_mirostat_v2(seed, tau, eta)
    else:
        yield llama.llama_sampler_init_dist(seed)
