"""Tells which device is which. Libraries list cards in different orders, so position never counts."""

from collections.abc import Collection, Iterable, Sequence

from moorage.core.types.engine import EngineDevice
from moorage.core.types.hardware import POSITION, Device


def identity(device: Device) -> str:
    """What stays the same of a device when its id may not."""
    return (device.uuid or device.pci or f"{device.id} {device.name}").lower()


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


def environment_for(used: Iterable[Device], everything: Iterable[Device]) -> dict[str, str]:
    """The variables that show a child the `used` devices, and hide from it the rest of `everything`."""
    values: dict[str, list[str]] = {name: [] for device in everything for name in device.visibility}
    for device in used:
        for name, value in device.visibility.items():
            listed = values.setdefault(name, [])
            listed.append(str(len(listed)) if value == POSITION else value)
    return {name: ",".join(listed) for name, listed in values.items()}


def unused_id(family: str, taken: Collection[str]) -> str:
    return next(name for number in range(len(taken) + 1) if (name := f"{family}:{number}") not in taken)


def _equal(first: str | None, second: str | None) -> bool:
    return bool(first and second and first.lower() == second.lower())
