"""One round of validation: every backend on every device that it claims or shows, side by side."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct, structs

from moorage.core.errors import Problem
from moorage.core.inventory.matching import environment_for, same
from moorage.core.inventory.proof import Attempt
from moorage.core.inventory.search import Survey, claim_id
from moorage.core.inventory.verdicts import Key, Verdict, Verdicts, key_of
from moorage.core.types.engine import EngineDevice
from moorage.core.types.hardware import Backend, Device, has_fault


class Outcome(Struct, frozen=True, kw_only=True):
    """How one backend fared on one device, or (with no device) at being opened."""

    backend: str
    device: str | None
    problem: Problem | None = None
    features: tuple[str, ...] | None = None
    """The instruction sets that the build uses there, where the engine says."""


class Examination:
    """After `run`, `devices` also holds those that only an engine shows."""

    def __init__(
        self, survey: Survey, lost: Sequence[Device], ids: dict[str, str], verdicts: Verdicts, seconds: float
    ) -> None:
        self.devices = [*survey.devices, *lost]
        self.outcomes: list[Outcome] = []
        self._survey = survey
        self._ids = ids
        self._verdicts = verdicts
        self._seconds = seconds
        self._consulted: set[Key] = set()

    async def run(self) -> None:
        results = await asyncio.gather(*map(self._examine, self._survey.backends))
        self.outcomes = [outcome for outcomes in results for outcome in outcomes]
        self._verdicts.keep_only(self._consulted)

    async def _examine(self, backend: Backend) -> list[Outcome]:
        devices = [device for device in self.devices if device.id in backend.devices]
        if has_fault(backend.problems):
            fault = next(problem for problem in backend.problems if problem.severity == "fault")
            return [Outcome(backend=backend.name, device=d.id, problem=fault) for d in devices if is_fit(d)]
        if not backend.devices:
            if self._survey.finders_problems(backend):
                return []  # its own provider has said why it has no devices, and must not be gone around
            listing = await self._list(backend)
            if listing.problem:
                return [Outcome(backend=backend.name, device=None, problem=listing.problem)]
            devices = self._adopt(listing.shown)
        return list(await asyncio.gather(*(self._try(backend, d) for d in devices if is_fit(d))))

    async def _list(self, backend: Backend) -> Verdict:
        """What a backend that claims nothing shows."""
        attempt = Attempt(backend, None)
        self._consulted.add(key_of(attempt))
        verdict = self._verdicts.standing(attempt)
        if verdict and self._all_provided(verdict.shown):
            return verdict
        return await self._verdicts.reach(attempt, self._seconds, {}, ())

    def _all_provided(self, shown_devices: Sequence[EngineDevice]) -> bool:
        """If not, the engine is asked afresh: only it can say what is free on a device with no provider."""
        return all(any(same(shown, device) for device in self._survey.devices) for shown in shown_devices)

    def _adopt(self, shown_devices: Sequence[EngineDevice]) -> list[Device]:
        """The discovered devices among those shown, and a new one for each that nobody has seen."""
        adopted: dict[str, Device] = {}
        for shown in shown_devices:
            if (shown.pci or "").lower() in self._survey.hidden:
                continue
            device = next((known for known in self.devices if same(shown, known)), None)
            if device is None:
                device = _as_device(shown)
                device = structs.replace(device, id=claim_id(device, self._ids))
                self.devices.append(device)
            adopted[device.id] = device
        return list(adopted.values())

    async def _try(self, backend: Backend, device: Device) -> Outcome:
        if refusal := backend.refusals.get(device.id):
            return Outcome(backend=backend.name, device=device.id, problem=refusal)
        attempt = Attempt(backend, device)
        self._consulted.add(key_of(attempt))
        verdict = self._verdicts.standing(attempt)
        if verdict is None:
            discovery = self._survey.discoveries.get(device.provider)
            environment = environment_for([device], self.devices)
            symptoms = discovery.symptoms if discovery else ()
            verdict = await self._verdicts.reach(attempt, self._seconds, environment, symptoms)
        features = verdict.shown[0].features if verdict.shown else None
        return Outcome(backend=backend.name, device=device.id, problem=verdict.problem, features=features)


def is_fit(device: Device) -> bool:
    """Whether its provider knows of nothing against trying it."""
    return device.wanted and not has_fault(device.problems)


def _as_device(shown: EngineDevice) -> Device:
    return Device(
        id=f"{shown.family or 'gpu'}:0",
        name=shown.name,
        kind=shown.kind,
        total_bytes=shown.total_bytes,
        free_bytes=shown.free_bytes,
        uuid=shown.uuid,
        pci=shown.pci and shown.pci.lower(),
        handle=shown.handle,
    )
