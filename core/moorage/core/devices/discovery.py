"""Asks the plugins what devices and backends there are. Nothing that they say is trusted yet."""

from typing import TypeVar

from msgspec import Struct, ValidationError, convert, structs, to_builtins

from moorage.core.devices.matching import claim_id
from moorage.core.errors import MoorageError, OverloadedError, Problem, locate, notice
from moorage.core.plugins import PluginManager, plugin_problem
from moorage.core.process.context import ChildContext
from moorage.core.types.hardware import Backend, Device, Discovery
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

_T = TypeVar("_T")

DISCOVER, FIND = "moorage_discover_devices", "moorage_find_backends"


class Discovered(Struct, kw_only=True):
    by_plugin: dict[str, Discovery] = {}
    """A plugin that failed has no devices, and the failure among its problems."""
    unprovided: list[Device] = []
    """Devices that no plugin lists: those that are lost, and those that only an engine shows."""
    backends: list[Backend] = []
    finders: dict[str, str] = {}
    """The plugin that found each backend, by the backend's name."""
    problems: list[Problem] = []

    @property
    def provided(self) -> list[Device]:
        return [device for discovery in self.by_plugin.values() for device in discovery.devices]

    @property
    def devices(self) -> list[Device]:
        return [*self.provided, *self.unprovided]

    @property
    def hidden(self) -> set[str]:
        return {address for discovery in self.by_plugin.values() for address in discovery.hidden}

    def finder_problems(self, backend: Backend) -> tuple[Problem, ...]:
        """What the plugin that found the backend said when it looked for devices."""
        return self.by_plugin.get(self.finders.get(backend.name, ""), Discovery()).problems


def discover_all(child: ChildContext, argument: tuple[list[str], dict[str, str]]) -> Discovered:
    """Runs in a probe. The argument is the steps to skip, and the device ids given out so far."""
    found, (skip, ids) = Discovered(), argument
    for plugin in sorted(child.plugins.implementers(DISCOVER)):
        if (step := f"{DISCOVER} {plugin}") not in skip:
            child.report(Progress(status=step))
            seen = {name for device in found.devices for name in (device.id, device.pci) if name}
            found.by_plugin[plugin] = _without(discover(child.plugins, child.config, plugin, ids), seen)
    found.by_plugin = {name: _without(each, found.hidden) for name, each in found.by_plugin.items()}
    for plugin in child.plugins.implementers(FIND):
        if (step := f"{FIND} {plugin}") not in skip:
            child.report(Progress(status=step))
            _find_backends(child, plugin, found)
    return found


def discover(plugins: PluginManager, config: Config, plugin: str, ids: dict[str, str]) -> Discovery:
    """One provider's devices, stripped of any claim to be usable. Their ids are added to `ids`."""
    try:
        answer = plugins.call(plugin, DISCOVER, config=config) or Discovery()
        discovery = _checked(answer, Discovery, "a Discovery")
    except OverloadedError:  # no fault of the plugin, and no sign that its devices are lost
        raise
    except Exception as error:
        return Discovery(problems=(plugin_problem(plugin, f"failed in {DISCOVER}: {locate(error)}"),))
    devices = tuple(
        structs.replace(d, id=claim_id(d, ids), provider=plugin, handle="", backends=(), usable=False)
        for d in discovery.devices
    )
    return structs.replace(discovery, devices=devices)


def _find_backends(child: ChildContext, plugin: str, found: Discovered) -> None:
    try:
        answer = child.plugins.call(plugin, FIND, config=child.config, devices=found.devices) or ()
        backends = _checked(answer, list[Backend], "a list of Backend")
    except Exception as error:
        found.problems.append(plugin_problem(plugin, f"failed in {FIND}: {locate(error)}"))
        return
    for backend in backends:
        first = next((other for other in found.backends if other.name == backend.name), None)
        if first is None:
            found.backends.append(backend)
            found.finders[backend.name] = plugin
        elif (first.engine, first.path) != (backend.engine, backend.path):
            name, winner = backend.name, found.finders[backend.name]
            message = f'Plugin "{plugin}" offers a backend "{name}", but that of plugin "{winner}" is used.'
            remedy = "If that is not meant, rename the backend's folder, or disable one of the plugins."
            found.problems.append(notice("backend_shadowed", message, remedy))


def _checked(answer: object, kind: type[_T], wording: str) -> _T:
    """Constructors check no types."""
    try:
        return convert(to_builtins(answer), kind)
    except (TypeError, ValidationError) as error:
        raise MoorageError(f"its answer is not {wording}. {error}.") from error


def _without(discovery: Discovery, names: set[str]) -> Discovery:
    """`names` are ids or PCI addresses: a card that is hidden, or that another provider has listed."""
    kept = tuple(device for device in discovery.devices if not {device.id, device.pci} & names)
    return structs.replace(discovery, devices=kept)
