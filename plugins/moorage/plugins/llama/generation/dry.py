"""DRY ("don't repeat yourself"): llama.cpp's penalty on a token that would extend a repeated run."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.sampler_chain import CANDIDATE
from moorage.plugins.llama.generation.sampling_params import SamplingParams
from moorage.sdk import Floats


class Dry:
    """Has the interface of `Penalties`. DRY affects only tokens that it has seen, so it gets just those."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], context: int, vocab: llama.llama_vocab_p
    ) -> None:
        span = context if params.dry_penalty_last_n < 0 else min(params.dry_penalty_last_n, context)
        breakers = [breaker.encode() for breaker in params.dry_sequence_breakers if breaker.strip("\0")]
        settings = params.dry_multiplier, params.dry_base, params.dry_allowed_length, span
        array: Any = (ctypes.c_char_p * len(breakers))(*breakers)
        self._native = llama.llama_sampler_init_dry(vocab, *settings, array, len(breakers))
        weakref.finalize(self, llama.llama_sampler_free, self._native)
        self._seen: set[int] = set()
        self.record(prompt[-span:])

    def record(self, tokens: Sequence[int]) -> None:
        self._seen.update(tokens)
        for token in tokens:
            llama.llama_sampler_accept(self._native, token)

    def apply(self, logits: Floats) -> None:
        candidates = np.zeros(len(self._seen), CANDIDATE)
        candidates["id"] = tokens = np.fromiter(self._seen, np.intp)
        candidates["logit"] = logits[tokens]
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        array: Any = ctypes.byref(llama.llama_token_data_array(data, len(tokens), -1, False))
        llama.llama_sampler_apply(self._native, array)
        logits[tokens] = candidates["logit"]
