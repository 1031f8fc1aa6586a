"""One budget for host RAM. Models draw on it first, and cached prefixes share what they leave."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

from moorage.core.placement.plans import memory_cost
from moorage.core.serving.parking import ParkedPrefixes
from moorage.core.types.hardware import CPU, Device
from moorage.core.types.placement import Placement
from moorage.core.types.units import MIB

PROCESS_BYTES = 128 * MIB
"""What a runner takes beside its model: the interpreter, the engine's code and the tokenizer."""
_COPIES = 2
"""A prefix is held twice while it is moved, and one prefix may fill its model's whole share."""


class RamHolder(Protocol):
    placement: Placement
    cached_bytes: int
    wanted_cache_bytes: int

    async def limit_cache(self, size: int) -> None:
        """Return once its cached prefixes take no more than `size`."""
        ...


class RamBudget:
    """Call `share_out` under the memory lock."""

    def __init__(self) -> None:
        self.holders: Mapping[str, RamHolder] = {}
        """The loaded models."""
        self.parked = ParkedPrefixes()
        self._devices: Sequence[Device] = ()
        self._room = 0
        """For the models and the cached prefixes together, when RAM was last measured."""

    @property
    def cached_bytes(self) -> int:
        """These give way to a load or a resize, so a plan may count them as free."""
        return self.parked.size + sum(holder.cached_bytes for holder in self.holders.values())

    def measure(self, devices: Sequence[Device]) -> None:
        """Take a new reading. Compute buffers are not added back: they take RAM only once used."""
        self._devices, cpu = devices, next(device for device in devices if device.id == CPU)
        uses = (use for holder in self.holders.values() for use in holder.placement.devices if use.id == CPU)
        resident = self._models_bytes() - sum(use.compute_bytes for use in uses)
        self._room = min(cpu.free_bytes + self.cached_bytes + resident, cpu.total_bytes - PROCESS_BYTES)

    async def share_out(self, taking: int = 0, wanted: int = 0) -> int:
        """Set each cache's limit so that `taking` more bytes are free. Return the share of a new cache."""
        holders = [holder for holder in self.holders.values() if holder.wanted_cache_bytes]
        spare = max(self._room - self._models_bytes() - taking, 0)
        wants = [wanted, self.parked.wanted, *(holder.wanted_cache_bytes for holder in holders)]
        own, parked, *shares = fair_shares(spare // _COPIES, wants)
        self.parked.trim(parked)
        await asyncio.gather(
            *(holder.limit_cache(share) for holder, share in zip(holders, shares, strict=True))
        )
        return own

    def _models_bytes(self) -> int:
        sizes = (
            memory_cost(each.placement.bytes_by_device, self._devices)[CPU] for each in self.holders.values()
        )
        return sum(size + PROCESS_BYTES for size in sizes if size)


def fair_shares(total: int, wants: Sequence[int]) -> list[int]:
    """Equal shares, except that none gets more than it wants."""
    shares = [0] * len(wants)
    for served, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = min(wants[index], total // (len(wants) - served))
        total -= shares[index]
    return shares
