"""Chooses, by timing both, between the CPU's two ways to multiply a few tokens.

For more than one token the engine takes a kernel that works on tiles. That reads several rows of weights at
once, which defeats some processors' prefetching: a step with two tokens can then take over twice as long as
a step with one. Its plain kernel reads one row after another. Which wins depends on the processor, the model
and the number of tokens, so it is not assumed.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_bool, c_void_p
from dataclasses import dataclass
from functools import partial

from moorage.plugins.llama import abi, ggml
from moorage.plugins.llama.session import Session

_MOST_TOKENS = 12
"""Beyond this, tiles win by doing less arithmetic."""
_OPENING_STEPS = 6
_STEPS_BETWEEN_TRIALS = 64
_MEMORY = 0.3
"""The weight of the latest trial."""
_LARGEST_LEAD = 0.4
"""A step that another program interrupted must not outweigh the trials before it."""


@dataclass(slots=True)
class _Contest:
    """Between the kernels, on steps of one shape. A trial sets the loser against the winner's last step."""

    steps: int = 0
    lead: float = 0.0
    """Of the plain kernel, as the logarithm of how many times quicker it is."""
    seconds: float = 0.0

    @property
    def plain(self) -> bool:
        """Whether the next step is to use the plain kernel."""
        return (self.lead > 0) != self._is_trial

    def record(self, seconds: float) -> None:
        if self._is_trial and seconds > 0 and self.seconds > 0:
            lead = math.log(self.seconds / seconds) * (1 if self.plain else -1)
            self.lead += _MEMORY * (max(-_LARGEST_LEAD, min(lead, _LARGEST_LEAD)) - self.lead)
        self.steps += 1
        self.seconds = seconds

    @property
    def _is_trial(self) -> bool:
        return self.steps % (2 if self.steps < _OPENING_STEPS else _STEPS_BETWEEN_TRIALS) == 1


class KernelChoice:
    """Call `choose` before each decode, and `record` after one that succeeded."""

    def __init__(self, use_plain: Callable[[bool], None]) -> None:
        self._use_plain = use_plain
        self._contests: defaultdict[tuple[int, int], _Contest] = defaultdict(_Contest)
        self._current: _Contest | None = None
        self._plain = False

    @classmethod
    def of(cls, session: Session) -> "KernelChoice | None":
        """None if the CPU computes no layer, or the engine's backend for it is out of reach."""
        cpu = ggml.device_of_type(ggml.DeviceType.CPU)
        if cpu is None or not session.computes_on_cpu:
            return None
        backend, registry = abi.backend_of(session.context, cpu), ggml.device_registry(cpu)
        switch = ggml.registry_function(registry, "ggml_backend_cpu_set_use_ref", None, c_void_p, c_bool)
        return cls(partial(switch, backend)) if backend and switch else None

    def choose(self, tokens: int, rows: int) -> None:
        self._begin(self._contests[tokens, rows] if 1 < tokens <= _MOST_TOKENS else None)

    def leave_to_engine(self) -> None:
        """Instead of `choose`, where the rounding must not depend on a timing."""
        self._begin(None)

    def record(self, seconds: float) -> None:
        if self._current is not None:
            self._current.record(seconds)

    def _begin(self, contest: _Contest | None) -> None:
        self._current = contest
        plain = contest is not None and contest.plain
        if plain != self._plain:
            self._use_plain(plain)
            self._plain = plain
