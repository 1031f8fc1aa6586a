"""DRY ("don't repeat yourself"): llama.cpp's penalty on a token that would extend a repeated run."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.generation.chain import CANDIDATE
from moorage.plugins.llama.generation.recipe import Recipe
from moorage.sdk import Floats


class Dry:
    """Used as `Penalties` is. It can touch only tokens that it has seen, so the engine gets just those."""

    def __init__(
        self, recipe: Recipe, prompt: Sequence[int], context: int, vocab: llama.llama_vocab_p
    ) -> None:
        span = context if recipe.dry_penalty_last_n < 0 else min(recipe.dry_penalty_last_n, context)
        breakers = [breaker.encode() for breaker in recipe.dry_sequence_breakers if breaker.strip("\0")]
        settings = recipe.dry_multiplier, recipe.dry_base, recipe.dry_allowed_length, span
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
