"""The machine as it is now: looked at before each load, and validated wherever something has changed."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from moorage.core.children.pool import Children
from moorage.core.errors import Problem
from moorage.core.inventory.examination import Examination
from moorage.core.inventory.findings import as_lost, compile_inventory
from moorage.core.inventory.history import History
from moorage.core.inventory.probing import Patience
from moorage.core.inventory.search import Survey, discover
from moorage.core.inventory.survey import take_survey
from moorage.core.inventory.verdicts import Verdicts
from moorage.core.logs import log
from moorage.core.registry import Registry
from moorage.core.types.hardware import Backend, Device, Inventory, has_fault
from moorage.core.types.settings import Config

_PLAIN_SURVEY_SECONDS = 600
_FAULT_SECONDS = 30


class _Look(Struct, frozen=True, kw_only=True):
    """A survey, and the circumstances in which it was taken."""

    survey: Survey
    config: Config
    folders: list[Path]
    taken_at: float


class Machine:
    def __init__(self, config: Config, children: Children, registry: Registry) -> None:
        self.config = config
        self.current = Inventory()
        """What the last refresh found."""
        self._current_config = config
        self._children = children
        self._registry = registry
        self._verdicts = Verdicts(children)
        self._history = History(config.home)
        self._patience = Patience()
        self._ids: dict[str, str] = {}
        self._distrusted: set[str] = set()
        self._last: _Look | None = None
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0
        self._asked_at = 0.0

    async def refresh(self) -> Inventory:
        """Read free memory, and validate what is new, changed, distrusted or due another try.

        The figures are never older than the call. Callers who wait together share one refresh.
        """
        asked_after, self._asked_at = self._begun, time.monotonic()
        async with self._lock:
            if self._finished <= asked_after:
                self._begun += 1
                await self._refresh()
                self._finished = self._begun
        return self.current

    @property
    def due_another_look(self) -> bool:
        """Whether a fault has stood for long enough that it may have been mended."""
        waited = time.monotonic() - self._asked_at
        return waited > _FAULT_SECONDS and has_fault(self.current.all_problems())

    def distrust(self, backend_name: str) -> None:
        """Have the next refresh validate this backend again, as after a load that failed."""
        self._distrusted.add(backend_name)

    async def trial(self, backend: Backend) -> Inventory:
        """Try a backend that is not installed. The result holds it and the devices tried; nothing is kept."""
        ids = dict(self._ids)
        survey = await take_survey(self._children, self.config, ids, Patience())
        survey.backends, survey.finders = [backend], {}
        seconds = self.config.backends.probe_timeout
        examination = Examination(survey, (), ids, Verdicts(self._children), seconds)
        await examination.run()
        tried = {*backend.devices, *(outcome.device for outcome in examination.outcomes)}
        devices = [device for device in examination.devices if device.id in tried]
        return compile_inventory(survey, devices, examination.outcomes, recall=lambda _: "")

    async def _refresh(self) -> None:
        config = self.config
        before = self._devices_to_expect(config)
        survey = await self._survey(config)
        self._verdicts.forget(self._distrusted)
        self._distrusted.clear()
        present = {device.id for device in survey.devices}
        lost = [as_lost(d, _causes(survey, d)) for d in before if d.provider and d.id not in present]
        examination = Examination(survey, lost, self._ids, self._verdicts, config.backends.probe_timeout)
        await examination.run()
        devices = [*examination.devices, *_no_longer_shown(before, survey, examination)]
        inventory = compile_inventory(survey, devices, examination.outcomes, self._history.recall)
        self._history.record(inventory.devices)
        _log_changes(self.current, inventory)
        self.current, self._current_config = inventory, config

    def _devices_to_expect(self, config: Config) -> list[Device]:
        """Those seen so far; but one that goes when the plugins' settings change was removed, not lost."""
        if self._current_config.plugins == config.plugins:
            return [device for device in self.current.devices if device.wanted]
        return []

    async def _survey(self, config: Config) -> Survey:
        folders = await asyncio.to_thread(_backend_folders, config)
        last = self._last
        if last and not self._distrusted and _is_plain(last.survey):
            recent = time.monotonic() - last.taken_at < _PLAIN_SURVEY_SECONDS
            if recent and (last.config, last.folders) == (config, folders):
                return await asyncio.to_thread(self._repeat, last.survey, config)
        survey = await take_survey(self._children, config, self._ids, self._patience)
        self._last = _Look(survey=survey, config=config, folders=folders, taken_at=time.monotonic())
        return survey

    def _repeat(self, survey: Survey, config: Config) -> Survey:
        """With only a CPU and no backend for anything else, a probe could tell a load nothing more."""
        fresh = {
            plugin: discover(self._registry, config, plugin, self._ids)
            for plugin, discovery in survey.discoveries.items()
            if discovery.devices
        }
        return structs.replace(survey, discoveries=survey.discoveries | fresh)


def _is_plain(survey: Survey) -> bool:
    return (
        not has_fault(survey.problems)
        and all(each.kind == "cpu" for each in survey.devices)
        and all(each.kind == "cpu" and not each.problems for each in survey.backends)
        and all(not d.problems and (d.harmless or not d.devices) for d in survey.discoveries.values())
    )


def _no_longer_shown(before: list[Device], survey: Survey, examination: Examination) -> list[Device]:
    """The lost among the devices that only an engine showed. They go quietly if their backend is removed."""
    present = {name for device in examination.devices for name in (device.id, device.pci) if name}
    unclaiming = {backend.name for backend in survey.backends if not backend.devices}
    causes = [o.problem for o in examination.outcomes if o.problem and o.backend in unclaiming]
    causes += [p for backend in survey.backends if backend.name in unclaiming for p in backend.problems]
    return [
        as_lost(device, causes) for device in before if unclaiming and not {device.id, device.pci} & present
    ]


def _causes(survey: Survey, device: Device) -> list[Problem]:
    discovery = survey.discoveries.get(device.provider)
    return [*discovery.problems] if discovery else survey.problems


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
