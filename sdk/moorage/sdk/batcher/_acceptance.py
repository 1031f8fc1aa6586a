"""Predicting which token the sampler will choose, and learning how often such predictions are right."""

from collections.abc import Hashable

import numpy as np

from moorage.sdk import Floats

_DECAY = 0.97
"""The factor by which a kind's counts decay with each further token of that kind."""
_PRIOR_WEIGHT = 3.0
"""The prior counts as this many observed tokens."""
_NEGLIGIBLE = 8.0
"""A logit this far below the top adds nothing worth computing to the softmax."""


class AcceptanceRates:
    """The recent acceptance rate of each kind of draft token."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        accepted, tried = self._counts.get(kind, (0.0, 0.0))
        return (accepted + _PRIOR_WEIGHT * prior) / (tried + _PRIOR_WEIGHT)

    def add(self, kind: Hashable, was_accepted: bool) -> None:
        accepted, tried = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = accepted * _DECAY + was_accepted, tried * _DECAY + 1


def likeliest(scores: Floats) -> tuple[int, float]:
    """The index of the highest score, and its softmax probability, which serves as a confidence."""
    index = int(scores.argmax())
    top = scores[index]
    total = float(np.exp(scores[scores >= top - _NEGLIGIBLE] - top).sum())
    return index, 1 / total if total >= 1 else 0.0  # A damaged model's logits are not numbers.
