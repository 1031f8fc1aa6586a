"""One attempt at a load, and the other models and loads that may stand in its way."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple, Protocol

from moorage.core.placement.plans import Sizes
from moorage.core.serving.instances import ModelInstance
from moorage.core.types.hardware import CPU, Device

Evictable = Mapping[str, Sizes]
"""What the loaded models hold, the most expendable first."""


class Room(NamedTuple):
    """How things stand with the other models."""

    evictable: Evictable
    surplus: Sequence[str]
    """Those that must go however much memory is free."""
    claims: Mapping[str, Mapping[str, float]]
    """By each load that is waiting, the bytes that must stay free for it."""

    def conflicting_load(self, devices: Sequence[Device], cost: Sizes) -> str | None:
        """The load that would be left short, if `cost` were taken from these devices."""
        left = {device.id: device.free_bytes - cost.get(device.id, 0) for device in devices}
        short = (
            name for name, claim in self.claims.items() if any(left.get(d, n) < n for d, n in claim.items())
        )
        return next(short, None)


class Retry(NamedTuple):
    """What must happen before the next attempt. It may be nothing."""

    evict: Sequence[str] = ()
    behind: str | None = None
    """The model whose load has claimed the memory that this one needs."""


class Attempt(Protocol):
    """How one kind of model is placed and started."""

    async def place(self, room: Room) -> Retry | None:
        """Choose its devices. Return None if there is room now; raise if there never will be."""
        ...

    async def start(self, undo: AsyncExitStack) -> ModelInstance | Retry:
        """Start it as it was placed. Push on `undo` what would free it again."""
        ...


def claim(devices: Iterable[str], ram: int) -> dict[str, float]:
    return dict.fromkeys(devices, math.inf) | {CPU: ram}
