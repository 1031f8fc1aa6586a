"""Penalties for repetition. They touch a few logits each, so they come before the vocabulary is narrowed."""

from collections.abc import Sequence

import numpy as np

from moorage.plugins.llama.generation.sampling_params import LEAST_DIVISOR, SamplingParams
from moorage.sdk import Floats


class Penalties:
    """As llama.cpp defines them, over the last `repeat_last_n` tokens of the prompt and the reply."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], context: int) -> None:
        self._params = params
        self._repeat = params.repeat_penalty and max(params.repeat_penalty, LEAST_DIVISOR)
        self._span = context if params.repeat_last_n < 0 else min(params.repeat_last_n, context)
        self._history = np.empty(2 * self._span, np.intp)
        self._end = 0
        self.record(prompt)

    @staticmethod
    def wanted(params: SamplingParams) -> bool:
        """A `repeat_penalty` of 0 would divide by zero; clients send it to mean none."""
        weighs = params.repeat_penalty not in (0, 1) or params.presence_penalty or params.frequency_penalty
        return bool(weighs and params.repeat_last_n)

    def record(self, tokens: Sequence[int]) -> None:
        tokens = tokens[-self._span :]
        if self._end + len(tokens) > len(self._history):
            self._history[: self._span] = self._history[self._end - self._span : self._end]
            self._end = self._span
        self._history[self._end : self._end + len(tokens)] = tokens
        self._end += len(tokens)

    def apply(self, logits: Floats) -> None:
        params = self._params
        recent = self._history[max(self._end - self._span, 0) : self._end]
        values = logits[recent]
        if repeat := self._repeat:
            values = np.where(values > 0, values / repeat, values * repeat)
        logits[recent] = values - params.presence_penalty  # Once for each token, however often it occurs.
        if params.frequency_penalty:
            np.subtract.at(logits, recent, np.float32(params.frequency_penalty))
