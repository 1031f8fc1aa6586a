"""Settings from environment variables, and variables that look like settings and are none."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from moorage.core.config.address import parse_listen
from moorage.core.config.conflicts import is_sendable
from moorage.core.config.suggestions import near_miss
from moorage.core.config.tables import Tables, check_tables, merge
from moorage.core.errors import ConfigError, Problem, notice
from moorage.core.plugins import PluginManager
from moorage.core.types.extensions import DefaultSettings

VARIABLES = ("MOORAGE_API_KEY", "MOORAGE_API_KEYS", "MOORAGE_CONFIG", "MOORAGE_HOME", "MOORAGE_HOST")

_PREFIX = "MOORAGE_"
_ASKS_FOR_A_GPU = re.compile(r"(?:USE|FORCE|ENABLE|REQUIRE)_GPU|GPU_(?:ONLY|ENABLED)|(?:N_|NUM_)?GPU_LAYERS")


class Defaults(Struct, frozen=True):
    """What lies below the config file."""

    tables: Tables
    problems: tuple[Problem, ...]


def read_defaults(manager: PluginManager, environment: Mapping[str, str]) -> Defaults:
    """Ask the plugins. A bad value is reported and left out: it may be meant for another program."""
    answers = _ask_plugins(manager, environment)
    tables: Tables = {}
    problems = [problem for answer in answers for problem in answer.problems]
    for answer in reversed(answers):  # so that the plugin that is called first wins
        for variable, values in answer.values.items():
            checked, faults = check_tables(values, manager, lambda _: Path.cwd())
            problems += [
                Problem(code="bad_setting", message=f"{variable} is ignored: {f.cause}", remedy=f.remedy)
                for f in faults
            ]
            tables = tables if faults else merge(tables, checked)
    honoured = {*VARIABLES, *(name for answer in answers for name in (*answer.values, *answer.variables))}
    prefixes = (_PREFIX, *(prefix for answer in answers for prefix in answer.prefixes))
    problems += [
        _unknown_variable(name, honoured)
        for name in sorted(environment.keys() - honoured)
        if name.startswith(prefixes) or _ASKS_FOR_A_GPU.fullmatch(name)
    ]
    return Defaults(tables, tuple(problems))


def read_overrides(environment: Mapping[str, str], server: Mapping[str, Any]) -> Tables:
    """What lies above the file: an address replaces the file's, and keys add to the file's."""
    overrides: dict[str, Any] = {}
    if address := environment.get("MOORAGE_HOST", "").strip():
        try:
            parse_listen(address)
        except ConfigError as error:
            raise ConfigError(f"MOORAGE_HOST: {error.cause}", error.remedy) from error
        overrides["listen"] = address
    if keys := environment.get("MOORAGE_API_KEYS", "").replace(",", " ").split():
        if not all(map(is_sendable, keys)):
            raise ConfigError(
                "MOORAGE_API_KEYS has a key that could never be sent in a header.", "Use ASCII."
            )
        overrides["api_keys"] = [*server.get("api_keys", ()), *keys]
    return {"server": overrides}


def _ask_plugins(manager: PluginManager, environment: Mapping[str, str]) -> list[DefaultSettings]:
    answers = []
    for plugin, answer in manager.call_each("moorage_default_settings", environment=environment):
        if isinstance(answer, DefaultSettings):
            answers.append(answer)
        else:
            manager.report(plugin, f"gave a {type(answer).__name__} in place of DefaultSettings.")
    return answers


def _unknown_variable(name: str, honoured: Collection[str]) -> Problem:
    if "GPU" in name:
        remedy = (
            'GPUs are used with no setting. To insist on them, set placement = "gpu" '
            "under [defaults] in the config file."
        )
    else:
        prefix, _, rest = name.partition("_")  # a prefix in common would make any two names look alike
        near = near_miss(rest, [each.partition("_")[2] for each in honoured if each.startswith(f"{prefix}_")])
        remedy = f"Did you mean {prefix}_{near}?" if near else "Unset it, or use the config file."
    # A notice, as it may be there for another program. Its value may be a secret.
    message = f"The environment variable {name} is set, and has no effect on Moorage."
    return notice("unknown_setting", message, remedy)
