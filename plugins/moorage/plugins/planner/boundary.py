"""Finds where a setting stops fitting, in few trials."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.sdk import Layout


class Trial(NamedTuple):
    layout: Layout | None
    """None if it does not fit."""
    slack: int
    """About how many bytes were left over or, below zero, were lacking."""


def find_boundary(
    attempt: Callable[[int], Trial], *, safe: int, failed: int, step: int = 1, tolerance: float = 0
) -> Layout | None:
    """The layout for the value nearest to `failed` that fits, or None if not even `safe` does.

    It tries whole steps from `safe`, and may stop short of the boundary by `tolerance`, a fraction.
    """
    good = attempt(safe)
    if good.layout is None:
        return None
    bad = attempt(failed)
    direction = step if failed > safe else -step
    low, high = 0, -(-abs(failed - safe) // step)  # in steps from `safe`
    creeps = 0
    while (gap := high - low) > (close := max(int(tolerance * (safe + low * direction) / step), 1)):
        # Memory is nearly linear in such settings, so interpolate. Where that creeps, it turns to halving.
        left, lacking = max(good.slack, 1), max(-bad.slack, 1)
        stride = min(close * 2 ** max(creeps - 1, 0), gap // 2)
        guess = low + min(max(gap * left // (left + lacking), stride), gap - stride)
        trial = attempt(safe + guess * direction)
        if trial.layout is None:
            high, bad = guess, trial
        else:
            low, good = guess, trial
        creeps += high - low > gap // 2
    return good.layout
