"""llama.cpp's sampler chain, run on a short list of candidates in place of the whole vocabulary."""

import ctypes
import secrets
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.gumbel import Tokens, gumbel_noise
from moorage.plugins.llama.generation.sampling_params import SamplingParams
from moorage.sdk import Floats

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_GROUPS = 2048
_LOWEST = np.finfo(np.float32).min
_MIROSTAT_ESTIMATE = 100
"""How many tokens Mirostat 1 estimates the distribution's slope from."""


class SamplerChain:
    """Truncates with llama.cpp's samplers, and draws. It implements `moorage.sdk.batcher.GumbelDraw`."""

    def __init__(self, params: SamplingParams, vocabulary: int) -> None:
        self.is_stateless = not (params.mirostat or params.xtc_probability)
        """Whether `shortlist` may be called between draws. Mirostat and XTC have state of their own."""
        self.last_shortlist: Tokens = np.zeros(0, np.int32)
        self._top_k = 0 if params.mirostat else max(params.top_k, 0)
        self._temperature, self._mirostat = params.temperature, params.mirostat
        self._seed = secrets.randbits(63) if params.seed == -1 else params.seed
        self._position = 0
        self._native = llama.llama_sampler_chain_init(llama.llama_sampler_chain_params(no_perf=True))
        weakref.finalize(self, llama.llama_sampler_free, self._native)
        for sampler in _samplers(params, vocabulary, self._seed % llama.LLAMA_DEFAULT_SEED):
            llama.llama_sampler_chain_add(self._native, sampler)
        self._array: Any = llama.llama_token_data_array()
        self._reference: Any = ctypes.byref(self._array)
        self._allocate(0)

    def draw(self, logits: Floats, *, again: bool = False) -> int | None:
        """Return None if no logit is a usable number. `again` draws the last token anew, independently."""
        self._position += not again
        if not len(tokens := self.shortlist(logits)):
            return None
        if self._mirostat:
            return int(tokens[self._array.selected])
        self.last_shortlist = tokens if self._array.sorted else tokens[:0]
        if len(tokens) == 1:
            return int(tokens[0])
        noise = gumbel_noise(self._seed, 2 * self._position + again, tokens)
        return int(tokens[(logits.take(tokens) + self._temperature * noise).argmax()])

    def shortlist(self, logits: Floats) -> Tokens:
        """The result lasts until the next call."""
        tokens = top_k_candidates(logits, self._top_k)
        count = len(tokens)
        if not count:
            return tokens
        if count > len(self._ids):
            self._allocate(min(2 * count, len(logits)))
        self._ids[:count] = tokens
        self._logits[:count] = logits.take(tokens)
        array = self._array
        array.data, array.size, array.selected, array.sorted = self._start, count, -1, False
        llama.llama_sampler_apply(self._native, self._reference)
        if self.is_stateless:
            return self._ids[: array.size]
        # XTC moves the start of the array, past the tokens that it excludes.
        first = (ctypes.addressof(array.data.contents) - self._ids.ctypes.data) // CANDIDATE.itemsize
        return self._ids[first : first + array.size]

    def noise(self, tokens: Tokens, ahead: int) -> Floats:
        noise = gumbel_noise(self._seed, 2 * (self._position + 1 + ahead), tokens)
        return (self._temperature * noise).astype(np.float32)

    def skip(self, count: int) -> None:
        """Pass the positions of fast-forwarded tokens, so that a seeded reply stays the same."""
        for _ in range(count):
            self.draw(np.zeros(2, np.float32))

    def _allocate(self, count: int) -> None:
        candidates = np.zeros(count, CANDIDATE)
        self._ids, self._logits = candidates["id"], candidates["logit"]
        self._start = candidates.ctypes.data_as(llama.llama_token_data_p)


def top_k_candidates(logits: Floats, top_k: int) -> NDArray[np.intp]:
    """A small superset of the best `top_k` tokens; with 0, every token that is not banned.

    The vocabulary is split into strided groups. At least k tokens reach the k-th highest of the groups'
    maxima, so nothing below it can be among the best k, and only the groups that reach it are read again.
    """
    depth = len(logits) // _GROUPS
    if not depth or not 0 < top_k <= _GROUPS:
        return (logits >= _LOWEST).nonzero()[0]
    grouped = depth * _GROUPS
    maxima = np.fmax.reduce(logits[:grouped].reshape(depth, _GROUPS))
    ranked = maxima.copy()
    ranked.partition(-top_k)
    threshold = max(_LOWEST, ranked[-top_k])
    tokens: NDArray[np.intp] = (_offsets(depth) + (maxima >= threshold).nonzero()[0]).ravel()
    tokens = tokens[logits.take(tokens) >= threshold]
    if grouped < len(logits) and len(rest := (logits[grouped:] >= threshold).nonzero()[0]):
        return np.concatenate((tokens, rest + grouped))
    return tokens


@cache
def _offsets(depth: int) -> NDArray[np.intp]:
    """A column of the distances from a group's first token to each of its others."""
    return np.arange(depth, dtype=np.intp)[:, None] * _GROUPS


def _samplers(params: SamplingParams, vocabulary: int, seed: int) -> Iterator[Any]:
    """Mirostat also draws the token. The engine takes the largest 32-bit seed to mean a random one."""
    tau, eta = params.mirostat_tau, params.mirostat_eta
    if params.mirostat:
        yield llama.llama_sampler_init_temp(params.temperature)
    if params.mirostat == 1:
        yield llama.llama_sampler_init_mirostat(vocabulary, seed, tau, eta, _MIROSTAT_ESTIMATE)
    elif params.mirostat == 2:
        yield llama.llama_sampler_init_mirostat_v2(seed, tau, eta)
    else:
        yield llama.llama_sampler_init_top_k(params.top_k)
        yield llama.llama_sampler_init_typical(params.typical_p, 1)
        yield llama.llama_sampler_init_top_p(params.top_p, 1)
        yield llama.llama_sampler_init_min_p(params.min_p, 1)
        if params.xtc_probability:
            yield llama.llama_sampler_init_xtc(params.xtc_probability, params.xtc_threshold, 1, seed)
