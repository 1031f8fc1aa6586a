"""The cost model that decides how many tokens to draft."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from moorage.sdk.batcher._primitives import Traits

_CHECKPOINT_COST = 1.0
"""The time to copy a recurrent state out, and perhaps back in, in decode steps."""

_UNLIKELY = 0.05
"""A draft ends where the probability that all of it is accepted falls below this."""

_CURVE_WEIGHT = 0.2
"""The measured curve counts as much as live steps whose predicted changes have this sum of squares."""
_DECAY, _SMOOTHING = 0.995, 0.1
_LEAST_SCALE = 0.25
_OUTLIER = 6.0
"""A step that changes by more than this multiple of the prediction was disturbed by something else."""


class Proposal(NamedTuple):
    tokens: list[int]
    rate: float
    """The tokens that the step is then expected to give, divided by its time."""


class DraftCost(Struct, frozen=True, gc=False):
    """What draft tokens cost in this step. Times are multiples of a step with one token."""

    traits: Traits
    batch: int
    """The tokens that the step has already."""
    previous: int = 0
    """The tokens of the step before, if known."""
    scale: float = 1.0
    """Multiplies what the curve says that draft tokens cost."""
    lockstep: int = 1
    """How many replies verify equally many tokens. Each is priced at its share of the step."""

    def best(self, acceptances: Iterable[float], drafting: float = 0.0, made: int = 0) -> tuple[int, float]:
        """The draft length that gives the most tokens for the time, and that rate.

        `acceptances` has each token's probability of acceptance, given that those before it are accepted.
        `drafting` is the time to draft one token, and has already been spent on the first `made`.
        """
        traits, undrafted = self.traits, self.batch / self.lockstep
        tokens, all_accepted = undrafted, 1.0
        best, best_rate = 0, tokens / (self._time(0) + drafting * made)
        for length, acceptance in enumerate(acceptances, 1):
            all_accepted *= acceptance
            if all_accepted < _UNLIKELY:
                break
            tokens += all_accepted
            time = self._time(length) + drafting * max(length, made)
            if traits.needs_checkpoint(length):
                # One rejection rolls back the whole step, and the accepted tokens are decoded again.
                again = tokens - undrafted + 1 - all_accepted * (length + 1)
                time += _CHECKPOINT_COST + traits.token_cost * again
            if tokens / time > best_rate:
                best, best_rate = length, tokens / time
        return best, best_rate

    def saving(self, accepted: float, length: int) -> float:
        """The time saved over plain decoding, if `accepted` of `length` draft tokens are accepted."""
        tokens = self.batch / self.lockstep + accepted
        return tokens * self.traits.cost(self.batch) / self.batch - self._time(length)

    def _time(self, draft_tokens: int) -> float:
        size = self.batch + draft_tokens * self.lockstep
        plain = self.traits.cost(self.batch)
        extra = self.traits.cost(size) - plain + self.traits.reshape_cost * (size != self.previous)
        return (plain + self.scale * extra) / self.lockstep


@dataclass(slots=True)
class StepTimeFit:
    """Corrects the cost of draft tokens from the live timings of steps that have about the same context.

    The curve in `Traits` was measured once, in an empty context. This regresses the change in time from one
    step to the next on the change that the curve predicts. It uses changes because a machine's speed drifts.
    """

    plain_seconds: float = 0.0
    """The time of a step with no draft tokens."""
    last: tuple[float, float] = (0.0, 0.0)
    covariance: float = 0.0
    variance: float = 0.0

    @property
    def scale(self) -> float:
        """What draft tokens really cost, as a multiple of what the curve says."""
        return max((self.covariance + _CURVE_WEIGHT) / (self.variance + _CURVE_WEIGHT), _LEAST_SCALE)

    def observe(self, extra: float, seconds: float) -> None:
        """`extra` is what the curve says that the step cost beyond a plain one, as a share of that."""
        plain = seconds / (1 + self.scale * extra)
        if self.plain_seconds:
            predicted, measured = extra - self.last[0], (seconds - self.last[1]) / self.plain_seconds
            most = _OUTLIER * abs(predicted)
            self.covariance = self.covariance * _DECAY + predicted * min(max(measured, -most), most)
            self.variance = self.variance * _DECAY + predicted**2
            plain = self.plain_seconds + _SMOOTHING * (
                min(plain, 2 * self.plain_seconds) - self.plain_seconds
            )
        self.plain_seconds, self.last = plain, (extra, seconds)
