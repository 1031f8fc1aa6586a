"""Tells which device is which. Libraries list cards in different orders, so position is never trusted."""

from collections.abc import Collection, Iterable, Sequence

from moorage.core.types.engine import EngineDevice
from moorage.core.types.hardware import POSITION, Device

_SHORTEST_UUID_PREFIX = 5  # fewer characters may be no more than a vendor's prefix


def identity(device: Device) -> str:
    """What stays the same of a device when its id may not."""
    return (device.uuid or device.pci or f"{device.id} {device.name}").lower()


def is_named(device: Device, name: str) -> bool:
    """Whether an entry of `devices` in the config means this one."""
    name = name.lower()
    by_uuid = len(name) >= _SHORTEST_UUID_PREFIX and (device.uuid or "").lower().startswith(name)
    return by_uuid or name in (device.id, device.pci)


def same(shown: EngineDevice, device: Device) -> bool:
    """Whether an engine's device is this one."""
    if "cpu" in (shown.kind, device.kind):
        return shown.kind == device.kind
    if _equal(shown.uuid, device.uuid) or _equal(shown.pci, device.pci):
        return True
    has_only_a_name = not (device.uuid or device.pci)  # as a software device has
    return has_only_a_name and shown.name == device.name and device.handle in ("", shown.handle)


def bind(engine_devices: Sequence[EngineDevice], devices: Iterable[Device]) -> dict[str, EngineDevice]:
    """The engine's devices, by the ids of `devices`. One that cannot be told among them is left out."""
    binding = {}
    for device in devices:
        matches = [shown for shown in engine_devices if same(shown, device)]
        # Slices of one card share its PCI address, so a UUID is the better witness.
        exact = [shown for shown in matches if _equal(shown.uuid, device.uuid)]
        namesakes = len(matches) > 1 and not (device.uuid or device.pci or device.kind == "cpu")
        if matches and not namesakes:
            binding[device.id] = (exact or matches)[0]
    return binding


def bind_some(
    engine_devices: Sequence[EngineDevice], visible: Sequence[Device], ids: Collection[str]
) -> dict[str, EngineDevice]:
    """Like `bind`, for those of the `visible` devices that `ids` names, reading as few others as it can.

    An engine mostly lists devices in the order in which it is shown them, so each is sought there first.
    """
    binding: dict[str, EngineDevice] = {}
    for place, device in enumerate(visible):
        if device.id in ids:
            telling = device.uuid or device.pci or device.kind == "cpu"
            likeliest = [engine_devices[place]] if telling and place < len(engine_devices) else []
            binding |= bind(likeliest, [device]) or bind(engine_devices, [device])
    return binding


def environment_for(used: Iterable[Device], everything: Iterable[Device]) -> dict[str, str]:
    """The variables that show a child the `used` devices, and hide from it the rest of `everything`."""
    values: dict[str, list[str]] = {name: [] for device in everything for name in device.visibility}
    for device in used:
        for name, value in device.visibility.items():
            listed = values.setdefault(name, [])
            listed.append(str(len(listed)) if value == POSITION else value)
    return {name: ",".join(listed) for name, listed in values.items()}


def claim_id(device: Device, ids: dict[str, str]) -> str:
    """The id that the device had before, else its own if that is free, else the next of its family."""
    if device.kind == "cpu":
        return device.id
    family, taken = device.id.partition(":")[0], set(ids.values())
    offers = (device.id, *(f"{family}:{number}" for number in range(len(taken) + 1)))
    return ids.setdefault(identity(device), next(offer for offer in offers if offer not in taken))


def _equal(first: str | None, second: str | None) -> bool:
    return bool(first and second and first.lower() == second.lower())
