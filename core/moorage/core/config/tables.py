"""The layout of the config file, as plain tables: checking them, layering them, and making a `Config`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert, field, to_builtins

from moorage.core.config.checking import Checker
from moorage.core.config.document import Fault, Key, name_key
from moorage.core.config.quantities import show_value
from moorage.core.config.suggestions import nearest
from moorage.core.plugins import PluginManager
from moorage.core.types.requests import canonical_name
from moorage.core.types.settings import (
    BackendSettings,
    Config,
    Limits,
    ModelSettings,
    ServerSettings,
    Settings,
)
from moorage.core.types.units import FilePath

Tables = dict[str, Any]


_PLUGIN_LISTS = ("disable", "require")
_NOT_INHERITED = ("aliases", "preload", "keep_alive")


class File(Settings, frozen=True, kw_only=True):
    """The top of the file."""

    include: tuple[FilePath, ...] = ()
    """Other config files. Each overrides those before it, and this file overrides them all."""
    server: ServerSettings = ServerSettings()
    """How the server listens, whom it admits, and how long it waits."""
    limits: Limits = Limits()
    """Bounds on what one request may hold."""
    backends: BackendSettings = BackendSettings()
    """Where backends are found, and how they are tried."""
    defaults: ModelSettings = ModelSettings()
    """Any model key, for every model."""
    models: dict[str, ModelSettings] = field(default_factory=dict)
    """A table for each model, by the name that clients use."""
    plugins: dict[str, Any] = field(default_factory=dict)
    """`disable`, `require`, and a table for each plugin that has settings."""


def check_tables(
    tables: Mapping[str, Any], manager: PluginManager, folder_of: Callable[[Key], Path]
) -> tuple[Tables, list[Fault]]:
    """The tables with their units resolved, and every fault in them."""
    checker = Checker(folder_of, [manifest.model_settings for manifest in manager.manifests.values()])
    checked: Tables = checker.check(dict(tables), File)
    if plugins := checked.get("plugins"):
        checked["plugins"] = {name: _check_plugin(name, plugins[name], manager, checker) for name in plugins}
    return checked, checker.faults


def check_model_keys(config: Config, manager: PluginManager) -> Iterator[Fault]:
    """Convert the keys that plugins add, for their rarer types and their `__post_init__`."""
    tables: dict[Key, ModelSettings] = {("models", name): table for name, table in config.models.items()}
    for key, table in {("defaults",): config.defaults, **tables}.items():
        for manifest in manager.manifests.values():
            try:
                table.plugin_settings(manifest.model_settings)
            except ValidationError as error:
                yield Fault(key, f"[{name_key(key)}]: {str(error).removesuffix('.')}.")


def disabled_plugins(tables: Mapping[str, Any]) -> tuple[str, ...]:
    """The one setting that is needed before the plugins load. Whatever is wrong with it is reported later."""
    match tables:
        case {"plugins": {"disable": str(name)}}:
            return (name,)
        case {"plugins": {"disable": list(names)}}:
            return tuple(name for name in names if isinstance(name, str))
    return ()


def merge(below: Mapping[str, Any], above: Mapping[str, Any]) -> Tables:
    """Lay one table over another. Tables within them are merged too; a list replaces a list."""
    merged = dict(below)
    for name, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(name), dict)
        merged[name] = merge(below[name], value) if both_tables else value
    return merged


def build_config(tables: Tables, *, home: str, path: str | None, disabled: tuple[str, ...]) -> Config:
    """Make the settings from tables that have no fault."""
    defaults, plugins, models = (tables.get(name, {}) for name in ("defaults", "plugins", "models"))
    rest = {
        "defaults": _with_extra(defaults),
        "models": {name: _with_extra(merge(defaults, _inheriting(name, models))) for name in models},
        "plugins": to_builtins({name: each for name, each in plugins.items() if name not in _PLUGIN_LISTS}),
        "disabled_plugins": disabled,
        "required_plugins": plugins.get("require", ()),
    }
    return convert({**tables, **rest, "home": home, "path": path}, Config)


def bases_of(name: str, models: Mapping[str, Tables]) -> list[str]:
    """The tables that a table's `source` leads through. Sources that form a circle name stored models."""
    owners = {
        canonical_name(each): owner for owner, t in models.items() for each in (*t.get("aliases", ()), owner)
    }
    chain = [name]
    while (base := owners.get(canonical_name(models[chain[-1]].get("source", "")))) and base != chain[-1]:
        if base in chain:
            return []
        chain.append(base)
    return chain[1:]


def _inheriting(name: str, models: Mapping[str, Tables]) -> Tables:
    table = models[name]
    for base in bases_of(name, models):
        inherited = {key: value for key, value in models[base].items() if key not in _NOT_INHERITED}
        table = merge(inherited, table) | {"source": models[base].get("source", base)}
    return table


def _with_extra(table: Tables) -> Tables:
    own = {key: value for key, value in table.items() if key in ModelSettings.__struct_fields__}
    return own | {"extra": to_builtins({key: value for key, value in table.items() if key not in own})}


def _check_plugin(name: str, value: object, manager: PluginManager, checker: Checker) -> object:
    key = ("plugins", name)
    installed = [plugin.name for plugin in manager.installed]
    if name in _PLUGIN_LISTS:
        names = checker.check(value, tuple[str, ...], key)
        unknown = [(i, item) for i, item in enumerate(names) if item is not None and item not in installed]
        checker.faults += [_unknown_plugin((*key, i), item, installed) for i, item in unknown]
        return names
    if name not in installed:
        checker.faults.append(_unknown_plugin(key, name, [*installed, *_PLUGIN_LISTS]))
        return {}
    if not (manifest := manager.manifest_of(name)):  # its table waits, unread, until it runs again
        return {}
    kind = manifest.settings or Settings
    faults_before = len(checker.faults)
    table = checker.check(value, kind, key)
    if len(checker.faults) == faults_before:
        try:
            convert(table, kind)  # for its rarer types, and its __post_init__
        except ValidationError as error:
            checker.faults.append(Fault(key, f"[plugins.{name}]: {str(error).removesuffix('.')}."))
    return table


def _unknown_plugin(key: Key, name: str, known: list[str]) -> Fault:
    guess = f'Did you mean "{nearest(name, known)}"?' if known else ""
    return Fault(key, f"no plugin named {show_value(name)} is installed.", guess)
