"""Makes room for a model that another program serves, and starts it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack

from moorage.core.devices.matching import environment_for
from moorage.core.placement.candidates import allowed_gpus
from moorage.core.scheduler import choose_victims
from moorage.core.serving.attempts import Evictable, Retry, Room, claim
from moorage.core.serving.instances import (
    ExternalInstance,
    LoadRequest,
    load_refusal,
)
from moorage.core.serving.runtime import Runtime
from moorage.core.types.hardware import CPU, Device
from moorage.core.types.units import format_bytes


class ExternalAttempt:
    def __init__(self, load: LoadRequest, runtime: Runtime, unlock: Callable[[], Awaitable[None]]) -> None:
        assert load.external
        self._load, self._external, self._runtime, self._unlock = load, load.external, runtime, unlock
        self._devices: Sequence[Device] = ()
        self._environment: Mapping[str, str] = {}

    async def place(self, room: Room) -> Retry | None:
        load, need = self._load, self._external.memory
        if need == 0:
            return None
        inventory = await self._runtime.devices.refresh()
        # It brings its own backend, so a card that none of ours can drive may still serve it.
        gpus = [
            d for d in allowed_gpus(load.model, inventory, proved=False) if d.wanted and d.kind != "remote"
        ]
        devices, ram = [*(d for d in inventory.devices if d.id == CPU), *gpus], 0 if gpus else need or 0
        if behind := room.conflicting_load(devices, {CPU: ram}):
            return Retry(behind=behind)
        load.claim = claim((gpu.id for gpu in gpus), ram)
        reclaimable = 0 if gpus else self._runtime.ram.cached_bytes
        if victims := _make_room(load, need, gpus or devices, room.evictable, reclaimable) or room.surplus:
            return Retry(evict=victims)
        self._runtime.ram.measure(inventory.devices)
        await self._runtime.ram.share_out(ram)
        self._devices, self._environment = devices, environment_for(gpus, inventory.devices)
        return None

    async def start(self, undo: AsyncExitStack) -> ExternalInstance:
        await self._unlock()  # it may take minutes, and its claim guards its memory meanwhile
        undo.push_async_callback(self._external.close)
        placement = await self._external.start(self._devices, self._environment)
        self._load.check_policy(placement)
        return ExternalInstance(self._load, self._external, placement, self._runtime)


def _make_room(
    load: LoadRequest, need: int | None, devices: list[Device], evictable: Evictable, reclaimable: int
) -> list[str]:
    """The models to evict for an external one. If its size is unknown, it gets its cards to itself."""
    ids = {device.id for device in devices}
    holders = {
        name: {"all": sum(sizes.get(device, 0) for device in ids)}
        for name, sizes in evictable.items()
        if ids & sizes.keys()
    }
    if need is None:
        return [] if CPU in ids else list(holders)
    free = reclaimable + sum(device.free_bytes for device in devices)
    if need > (most := free + sum(held["all"] for held in holders.values())):
        sizes = f"It needs {format_bytes(need)}, and at most {format_bytes(most)} can be freed"
        raise load_refusal(load.model, f"{sizes} on {', '.join(sorted(ids))}.")
    return choose_victims({"all": need}, {"all": free}, holders)
