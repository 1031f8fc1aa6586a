"""Penalties for repetition. They touch a few logits each, so they come before the vocabulary is narrowed."""

from collections.abc import Sequence

import numpy as np

from moorage.plugins.llama.generation.recipe import LEAST_DIVISOR, Recipe
from moorage.sdk import Floats


class Penalties:
    """As llama.cpp defines them, over the last `repeat_last_n` tokens of the prompt and the reply."""

    def __init__(self, recipe: Recipe, prompt: Sequence[int], context: int) -> None:
        self._recipe = recipe
        self._repeat = recipe.repeat_penalty and max(recipe.repeat_penalty, LEAST_DIVISOR)
        self._span = context if recipe.repeat_last_n < 0 else min(recipe.repeat_last_n, context)
        self._history = np.empty(2 * self._span, np.intp)
        self._end = 0
        self.record(prompt)

    @staticmethod
    def wanted(recipe: Recipe) -> bool:
        """A `repeat_penalty` of 0 would divide by zero; clients send it to mean none."""
        weighs = recipe.repeat_penalty not in (0, 1) or recipe.presence_penalty or recipe.frequency_penalty
        return bool(weighs and recipe.repeat_last_n)

    def record(self, tokens: Sequence[int]) -> None:
        tokens = tokens[-self._span :]
        if self._end + len(tokens) > len(self._history):
            self._history[: self._span] = self._history[self._end - self._span : self._end]
            self._end = self._span
        self._history[self._end : self._end + len(tokens)] = tokens
        self._end += len(tokens)

    def apply(self, logits: Floats) -> None:
        recipe = self._recipe
        recent = self._history[max(self._end - self._span, 0) : self._end]
        values = logits[recent]
        if repeat := self._repeat:
            values = np.where(values > 0, values / repeat, values * repeat)
        logits[recent] = values - recipe.presence_penalty  # Once for each token, however often it occurs.
        if recipe.frequency_penalty:
            np.subtract.at(logits, recent, np.float32(recipe.frequency_penalty))
