"""The inventory as it is now: refreshed before each load, and validated wherever something has changed."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from moorage.core.devices.discovery import Discovered, discover
from moorage.core.devices.history import History
from moorage.core.devices.inventory import as_lost, build_inventory
from moorage.core.devices.matching import environment_for
from moorage.core.devices.probes import Timeouts, run_discovery
from moorage.core.devices.validation import ValidationResult, Validator
from moorage.core.logs import log
from moorage.core.plugins import PluginManager
from moorage.core.types.hardware import Backend, Device, Inventory, has_fault
from moorage.core.types.settings import Config

_CPU_ONLY_SECONDS = 600
_FAULT_SECONDS = 30


class DeviceManager:
    def __init__(self, config: Config, plugins: PluginManager) -> None:
        self.config = config
        self.inventory = Inventory()
        """What the last refresh found."""
        self.held: Callable[[], Mapping[str, int]] = dict
        """What the loaded models hold, by device. A working set is reported without regard to that."""
        self._inventory_config = config
        self._plugins = plugins
        self._ids: dict[str, str] = {}
        """By identity, so that a card keeps its id when the one before it is lost."""
        self._validator = Validator(self._ids)
        self._history = History(config.home)
        self._timeouts = Timeouts()
        self._invalidated: set[str] = set()
        self._cpu_only: tuple[object, float, Discovered] | None = None
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0
        self._asked_at = 0.0

    async def refresh(self) -> Inventory:
        """Read free memory, and validate what is new, changed, invalidated or due another try.

        The figures are never older than the call. Callers who wait together share one refresh.
        """
        asked_after, self._asked_at = self._begun, time.monotonic()
        async with self._lock:
            if self._finished <= asked_after:
                self._begun += 1
                await self._refresh(self.config)
                self._finished = self._begun
        return self.inventory

    async def read(self, used: Sequence[Device]) -> Sequence[Device]:
        """Devices with their free memory as it is now, `used` among them. Other cards are left in peace."""
        gpus, known = [device for device in used if device.kind != "cpu"], self.inventory.devices
        if not gpus or not all(gpu.kind == "discrete" and gpu.visibility for gpu in gpus):
            return (await self.refresh()).devices
        found = await run_discovery(self.config, dict(self._ids), Timeouts(), environment_for(gpus, known))
        return found.devices

    @property
    def refresh_due(self) -> bool:
        """Whether a fault has stood for long enough that it may have been mended."""
        return time.monotonic() - self._asked_at > _FAULT_SECONDS and has_fault(self.inventory.all_problems())

    def invalidate(self, backend: str) -> None:
        """Have the next refresh validate this backend again, as after a load that failed."""
        self._invalidated.add(backend)

    async def try_backend(self, backend: Backend) -> Inventory:
        """Try a backend that is not installed. The result holds it and the devices tried; nothing is kept."""
        ids = dict(self._ids)
        found = await run_discovery(self.config, ids, Timeouts())
        found.backends, found.finders = [backend], {}
        results = await Validator(ids).validate_all(self.config, found)
        tried = {*backend.devices, *(result.device for result in results)}
        devices = [device for device in found.devices if device.id in tried]
        return build_inventory(self.config, found, devices, results, lambda _: "")

    async def _refresh(self, config: Config) -> None:
        # A device that goes when the plugins' settings change was removed, not lost.
        comparable = self._inventory_config.plugins == config.plugins
        expected = [device for device in self.inventory.devices if device.wanted and comparable]
        found = await self._discover(config)
        self._validator.forget(self._invalidated)
        self._invalidated.clear()

        present = {device.id for device in found.provided}
        found.unprovided = [
            as_lost(d, found.by_plugin.get(d.provider, found).problems)
            for d in expected
            if d.provider and d.id not in present
        ]
        results = await self._validator.validate_all(config, found)
        devices = [*found.devices, *_no_longer_shown(expected, found, results)]
        held = self.held()
        devices = [
            structs.replace(d, free_bytes=max(d.free_bytes - held.get(d.id, 0), 0)) if d.working_set else d
            for d in devices
        ]
        inventory = build_inventory(config, found, devices, results, self._history.last_pass)
        self._history.record(inventory.devices)
        _log_changes(self.inventory, inventory)
        self.inventory, self._inventory_config = inventory, config

    async def _discover(self, config: Config) -> Discovered:
        """With only a CPU and no backend for anything else, a probe could tell a load nothing new."""
        inputs = config, await asyncio.to_thread(_backend_folders, config)
        if self._cpu_only and not self._invalidated:
            last_inputs, expires, last = self._cpu_only
            if last_inputs == inputs and time.monotonic() < expires:
                fresh = {
                    plugin: await asyncio.to_thread(discover, self._plugins, config, plugin, self._ids)
                    for plugin, discovery in last.by_plugin.items()
                    if discovery.devices
                }
                return structs.replace(last, by_plugin=last.by_plugin | fresh)
        found = await run_discovery(config, self._ids, self._timeouts)
        expires = time.monotonic() + _CPU_ONLY_SECONDS
        self._cpu_only = (inputs, expires, found) if _is_cpu_only(found) else None
        return found


def _is_cpu_only(found: Discovered) -> bool:
    return (
        not has_fault(found.problems)
        and all(each.kind == "cpu" for each in found.devices)
        and all(each.kind == "cpu" and not each.problems for each in found.backends)
        and all(not d.problems and (d.harmless or not d.devices) for d in found.by_plugin.values())
    )


def _no_longer_shown(
    before: list[Device], found: Discovered, results: list[ValidationResult]
) -> list[Device]:
    """The lost among the devices that only an engine showed. They go quietly if their backend is removed."""
    present = {name for device in found.devices for name in (device.id, device.pci) if name}
    unclaiming = {backend.name: backend for backend in found.backends if not backend.devices}
    causes = [result.problem for result in results if result.problem and result.backend in unclaiming]
    causes += [problem for backend in unclaiming.values() for problem in backend.problems]
    return [as_lost(d, causes) for d in before if unclaiming and not {d.id, d.pci} & present]


def _backend_folders(config: Config) -> list[Path]:
    found: list[Path] = []
    for root in (Path(config.home, "backends"), *map(Path, config.backends.paths)):
        with suppress(OSError):  # the plugins report a folder that cannot be read
            found += sorted(root.glob("*/*"))
    return found


def _log_changes(before: Inventory, after: Inventory) -> None:
    was_usable = {device.id for device in before.devices if device.usable}
    for device in after.devices:
        if device.usable and device.id not in was_usable:
            log.info("device_validated", device=device.id, name=device.name, backends=device.backends)
        elif not device.usable and device.id in was_usable:
            log.warning("device_unusable", device=device.id, problems=[p.code for p in device.problems])
