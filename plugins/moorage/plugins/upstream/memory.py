"""Measures a program from outside: RAM by its processes' RSS, and each card by the free memory that it lost.

A card's list of processes would miss a program in a container, and only one vendor's driver has one.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moorage.sdk import CPU, MIB, Device, DeviceUse, Host, Placement, format_bytes

_NOISE = 16 * MIB
_DRIVER_CONTEXT = 512 * MIB
"""What a program may hold on a card merely for having opened it."""
_LEAST_WEIGHTS_SHARE = 0.7
"""A model that is wholly on GPUs may still keep its input embeddings in RAM."""


class Footprint(NamedTuple):
    """What is known of a program, apart from its cards."""

    resident: int
    expected: int | None
    """Its `memory` in the config."""
    weights: int
    """The bytes of its weights, or 0."""
    offloaded: tuple[int, int] | None


class Meter:
    """Make it just before the program starts. No other model loads on its cards until it is ready."""

    def __init__(self, host: Host, devices: Sequence[Device]) -> None:
        self._host = host
        self._gpus = [device for device in devices if device.id != CPU]
        self._others = self._held_by_others()

    async def placement(self, seen: Footprint, context: int) -> Placement:
        """The model counts as one layer. That is on GPUs if they took more than a driver's context would, and
        nothing shows that a part stayed on the CPU.
        """
        resident, expected = seen.resident, seen.expected
        taken = await self._taken() if self._gpus else {}
        on_gpus = sum(taken.values())
        enough = (
            expected // 2 if expected else min(resident, _DRIVER_CONTEXT * sum(map(bool, taken.values())))
        )
        uses_gpus = on_gpus > enough
        shared = [gpu.id for gpu in self._gpus if gpu.kind == "integrated"]
        unmeasured = bool(shared) and not uses_gpus
        if unmeasured:
            reason = f"{shared[0]} shares the host's RAM, so whether the program uses it cannot be measured."
        elif self._gpus:
            sizes = f"{format_bytes(on_gpus)} on {', '.join(taken)} and {format_bytes(resident)} of RAM"
            reason = f"Measured from outside once it was ready, the program took {sizes}."
        else:
            reason = "The program was given no GPU."
        reasons = [reason]
        if uses_gpus:
            uses_gpus, verdict = _is_whole(seen, on_gpus)
            reasons.append(verdict)
        sizes_by_card = {gpu.id: taken.get(gpu.id, 0) for gpu in self._gpus}
        cards = [
            DeviceUse(id=card, layers=int(uses_gpus and size > 0), other_bytes=size)
            for card, size in sizes_by_card.items()
        ]
        return Placement(
            layers=1,
            gpu_layers=int(uses_gpus),
            context=context,
            devices=(DeviceUse(id=CPU, layers=int(not uses_gpus), other_bytes=resident), *cards),
            reasons=tuple(reasons),
            unmeasured=unmeasured,
        )

    async def _taken(self) -> dict[str, int]:
        free = {d.id: d.free_bytes for d in (await self._host.inventory()).devices}
        released = self._others.copy()  # by models that were unloaded meanwhile, less what others grew by
        released.subtract(self._held_by_others())
        drops = {
            gpu.id: gpu.free_bytes + released[gpu.id] - free.get(gpu.id, gpu.free_bytes)
            for gpu in self._gpus
            if gpu.kind != "integrated"
        }
        return {device: drop if drop > _NOISE else 0 for device, drop in drops.items()}

    def _held_by_others(self) -> Counter[str]:
        models = (model for model in self._host.status().models if not model.shared_with)
        return sum((Counter(model.placement.bytes_by_device) for model in models), Counter())


def _is_whole(seen: Footprint, on_gpus: int) -> tuple[bool, str]:
    if seen.offloaded:
        done, layers = seen.offloaded
        return done >= layers, f"It says that {done} of its {layers} layers are on GPUs."
    if on_gpus < _LEAST_WEIGHTS_SHARE * seen.weights:
        return False, f"Its weights alone are {format_bytes(seen.weights)}, so a part is on the CPU."
    return True, "Whether some of its layers stayed on the CPU is unknown."
