"""Notices a model that runs far below its predicted speed."""

from collections import deque
from collections.abc import Iterator

from moorage.core.errors import Problem
from moorage.core.types.events import Usage
from moorage.core.types.placement import Placement

_REPLIES = 3
_LEAST_TOKENS = 16
_MOST_CONTEXT = 1024
"""A prediction is for a short context."""
_FAR_BELOW = 3


class Pace:
    """The speeds of a model's last few replies that had it to themselves."""

    def __init__(self, predicted: float) -> None:
        self._predicted = predicted
        self._rates: deque[float] = deque(maxlen=_REPLIES)

    def add(self, usage: Usage) -> None:
        tokens, seconds = usage.completion_tokens, usage.completion_seconds
        if tokens >= _LEAST_TOKENS and usage.prompt_tokens + tokens <= _MOST_CONTEXT and seconds > 0:
            self._rates.append(tokens / seconds)

    def problems(self, model: str, placement: Placement) -> Iterator[Problem]:
        predicted = self._predicted
        if len(self._rates) < _REPLIES or (best := max(self._rates)) * _FAR_BELOW > predicted:
            return
        causes = []
        if placement.gpu_layers:
            causes += ["another program on the GPU", "its power limit", "a driver that spills into RAM"]
        if placement.gpu_layers < placement.layers or placement.cpu_experts:
            causes += ["more `threads` than free cores", "weights that are paged out for want of RAM"]
        yield Problem(
            code="model_slow",
            severity="notice",
            message=f'Model "{model}" writes {best:.3g} tokens/s at best, of {predicted:.0f} predicted.',
            remedy=f"The likely causes are {', '.join(causes[:-1])} or {causes[-1]}. "
            f"`moorage bench {model}` measures it again.",
        )
