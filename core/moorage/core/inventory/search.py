"""Asks the plugins what devices and backends there are. Nothing that they say is trusted yet."""

from typing import TypeVar

from msgspec import Struct, ValidationError, convert, structs, to_builtins

from moorage.core.children.context import ProbeContext
from moorage.core.errors import MoorageError, Problem
from moorage.core.inventory.matching import identity, unused_id
from moorage.core.inventory.steps import begin_step, locate
from moorage.core.registry import Registry, plugin_problem
from moorage.core.types.hardware import Backend, Device, Discovery
from moorage.core.types.settings import Config

_T = TypeVar("_T")

DISCOVER, FIND = "moorage_discover_devices", "moorage_find_backends"


class Survey(Struct, kw_only=True):
    discoveries: dict[str, Discovery] = {}
    """By plugin. One that failed has no devices, and the failure among its problems."""
    backends: list[Backend] = []
    finders: dict[str, str] = {}
    """The plugin that found each backend, by the backend's name."""
    problems: list[Problem] = []

    @property
    def devices(self) -> list[Device]:
        return [device for discovery in self.discoveries.values() for device in discovery.devices]

    @property
    def hidden(self) -> set[str]:
        return {address for discovery in self.discoveries.values() for address in discovery.hidden}

    def finders_problems(self, backend: Backend) -> tuple[Problem, ...]:
        """What the plugin that found the backend said when it looked for devices."""
        return self.discoveries.get(self.finders.get(backend.name, ""), Discovery()).problems


class Orders(Struct, frozen=True, kw_only=True):
    skip: tuple[str, ...]
    """Steps that have just crashed or hung."""
    ids: dict[str, str]
    """The ids given out so far, by identity. A card keeps its id when the one before it is lost."""


def survey_here(probe: ProbeContext, orders: Orders) -> Survey:
    """Runs in a probe."""
    survey, ids = Survey(), dict(orders.ids)
    for plugin in sorted(probe.registry.implementers(DISCOVER)):
        if _begin(probe, orders, f"{DISCOVER} {plugin}"):
            found = discover(probe.registry, probe.config, plugin, ids)
            # A card that two providers see counts once.
            seen = {name for device in survey.devices for name in (device.id, device.pci) if name}
            survey.discoveries[plugin] = _without(found, seen)
    survey.discoveries = {name: _without(found, survey.hidden) for name, found in survey.discoveries.items()}
    for plugin in probe.registry.implementers(FIND):
        if _begin(probe, orders, f"{FIND} {plugin}"):
            _find_backends(probe, plugin, survey)
    return survey


def discover(registry: Registry, config: Config, plugin: str, ids: dict[str, str]) -> Discovery:
    """One provider's devices, stripped of any claim to be usable. Their ids are added to `ids`."""
    try:
        answer = registry.one(plugin, DISCOVER, config=config) or Discovery()
        discovery = _checked(answer, Discovery, "a Discovery")
    except Exception as error:
        return Discovery(problems=(plugin_problem(plugin, f"failed in {DISCOVER}: {locate(error)}"),))
    devices = tuple(
        structs.replace(
            device, id=claim_id(device, ids), provider=plugin, handle="", backends=(), usable=False
        )
        for device in discovery.devices
    )
    return structs.replace(discovery, devices=devices)


def claim_id(device: Device, ids: dict[str, str]) -> str:
    """The id that the device had before, else its own if that is free, else the next of its family."""
    if device.kind == "cpu":
        return device.id
    taken = set(ids.values())
    offered = unused_id(device.id.partition(":")[0], taken) if device.id in taken else device.id
    return ids.setdefault(identity(device), offered)


def _checked(answer: object, kind: type[_T], wording: str) -> _T:
    """Constructors check no types."""
    try:
        return convert(to_builtins(answer), kind)
    except (TypeError, ValidationError) as error:
        raise MoorageError(f"its answer is not {wording}. {error}.") from error


def _begin(probe: ProbeContext, orders: Orders, step: str) -> bool:
    if step in orders.skip:
        return False
    begin_step(probe, step)
    return True


def _without(discovery: Discovery, names: set[str]) -> Discovery:
    """`names` are ids or PCI addresses."""
    kept = tuple(device for device in discovery.devices if not {device.id, device.pci} & names)
    return structs.replace(discovery, devices=kept)


def _find_backends(probe: ProbeContext, plugin: str, survey: Survey) -> None:
    try:
        answer = probe.registry.one(plugin, FIND, config=probe.config, devices=survey.devices) or ()
        backends = _checked(answer, list[Backend], "a list of Backend")
    except Exception as error:
        survey.problems.append(plugin_problem(plugin, f"failed in {FIND}: {locate(error)}"))
        return
    for backend in backends:
        first = next((other for other in survey.backends if other.name == backend.name), None)
        if first is None:
            survey.backends.append(backend)
            survey.finders[backend.name] = plugin
        elif (first.engine, first.path) != (backend.engine, backend.path):
            survey.problems.append(_shadowed(backend.name, plugin, survey.finders[first.name]))


def _shadowed(name: str, loser: str, winner: str) -> Problem:
    return Problem(
        code="backend_shadowed",
        message=f'Plugin "{loser}" offers a backend "{name}", but that of plugin "{winner}" is used.',
        remedy="If that is not meant, rename the backend's folder, or disable one of the plugins.",
        severity="notice",
    )
