"""Reads the settings, at the start and again on a reload.

From weakest to strongest: built-in defaults, what plugins find in the environment, the file, `MOORAGE_*`.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct, structs

from moorage.core.config.conflicts import find_conflicts
from moorage.core.config.document import Document, Key, read_document
from moorage.core.config.environment import read_defaults, read_overrides
from moorage.core.config.includes import ConfigFiles
from moorage.core.config.tables import (
    bases_of,
    build_config,
    check_model_keys,
    check_tables,
    disabled_plugins,
    merge,
)
from moorage.core.config.variables import Unset, expand_variables, remove_settings
from moorage.core.errors import ConfigError, Problem, notice
from moorage.core.plugins import PluginManager
from moorage.core.types.settings import Config

_FIXED_KEYS = ("listen", "spare_child")


class Startup(Struct, frozen=True):
    """The settings, the plugins that they let load, and the problems that do not stop a start."""

    config: Config
    plugins: PluginManager
    problems: tuple[Problem, ...] = ()
    environment: Mapping[str, str] = {}
    """Kept for a reload."""
    unset: Mapping[Key, str] = {}
    """The settings that were left out for want of a variable, each with its error's text."""

    def require(self, is_used: Callable[[Key], bool] = lambda _: True) -> None:
        """Raise `ConfigError` if a setting that is about to be used was left out."""
        if errors := dict.fromkeys(error for key, error in self.unset.items() if is_used(key)):
            raise ConfigError("\n".join(errors))


def start(path: str | None, environment: Mapping[str, str] = os.environ) -> Startup:
    """Read the file at `path`, or `MOORAGE_CONFIG`, or the user's own if there is one, and load the plugins.

    Raises `ConfigError`, which lists every fault with its line. A variable that is not set is a fault only
    once `Startup.require` is asked for its setting.
    """
    files, unset = _read(path or environment.get("MOORAGE_CONFIG"), environment)
    disabled = disabled_plugins(files.tables)
    startup = _assemble(files, PluginManager(disabled), disabled, dict(environment))
    models = files.tables.get("models", {})
    for name in models if unset else ():
        bases = [("models", base) for base in bases_of(name, models)]
        unset |= {("models", name, *key[2:]): error for key, error in unset.items() if key[:2] in bases}
    return structs.replace(startup, unset=unset)


def reload(first: Startup) -> Startup:
    """Read the file again, keeping the plugins. Raises as `start` does, having changed nothing."""
    (files, unset), was = _read(first.config.path, first.environment), first.config
    structs.replace(first, unset=unset).require()
    fresh = _assemble(files, first.plugins, was.disabled_plugins, first.environment)
    changed = [key for key in _FIXED_KEYS if getattr(was.server, key) != getattr(fresh.config.server, key)]
    changed += ["tls_certificate"] if bool(was.server.tls_key) != bool(fresh.config.server.tls_key) else []
    changed += ["disable"] if set(disabled_plugins(files.tables)) != set(was.disabled_plugins) else []
    remedy = "Restart the server to apply it. The rest of the file is in force."
    notices = [
        notice("restart_needed", f"`{key}` has changed, and is applied only at the start.", remedy)
        for key in changed
    ]
    return structs.replace(fresh, problems=(*fresh.problems, *notices))


def default_path() -> Path:
    """The file that is read when none is named."""
    from platformdirs import user_config_path

    return user_config_path("moorage", appauthor=False) / "moorage.toml"


def _read(path: str | None, environment: Mapping[str, str]) -> tuple[ConfigFiles, dict[Key, str]]:
    files = ConfigFiles(_find_document(path), environment)
    files.tables, faults = expand_variables(files.tables, environment)
    if not all(isinstance(fault, Unset) for fault in faults):
        raise files.error(faults)
    unset = {fault.key: files.error([fault]).cause for fault in faults}
    remove_settings(files.tables, unset)
    return files, unset


def _find_document(path: str | None) -> Document:
    found = _absolute(path) if path else default_path()
    try:
        return read_document(found) if path or os.path.lexists(found) else Document()
    except OSError as error:
        cause = f"The config file {found} cannot be read: {error.strerror}."
        raise ConfigError(cause, "Check --config and MOORAGE_CONFIG.") from error


def _assemble(
    files: ConfigFiles, plugins: PluginManager, disabled: tuple[str, ...], environment: Mapping[str, str]
) -> Startup:
    tables, faults = check_tables(files.tables, plugins, files.folder_of)
    if faults:  # a key that is unknown may be that of a plugin that is not running
        unknown = any(fault.cause.startswith("unknown key") for fault in faults)
        raise ConfigError(files.error(faults).cause, plugins.inactive() if unknown else "")
    defaults = read_defaults(plugins, environment)
    tables = merge(defaults.tables, tables)
    tables = merge(tables, read_overrides(environment, tables.get("server", {})))
    path = str(files.path) if files.path else None
    config = build_config(tables, home=str(_home(environment)), path=path, disabled=disabled)
    if faults := [*find_conflicts(config), *check_model_keys(config, plugins)]:
        raise files.error(faults)
    return Startup(config, plugins, defaults.problems, environment)


def _home(environment: Mapping[str, str]) -> Path:
    if home := environment.get("MOORAGE_HOME"):
        return _absolute(home)
    from platformdirs import user_data_path

    return user_data_path("moorage", appauthor=False)


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
