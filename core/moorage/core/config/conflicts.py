"""Settings that are each sound, and cannot all hold together."""

import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_network

from moorage.core.config.document import Fault, Key, name_key
from moorage.core.config.quantities import show_value
from moorage.core.config.sharing import load_settings
from moorage.core.types.hardware import CPU
from moorage.core.types.requests import canonical_name
from moorage.core.types.settings import ApiKey, Config, ModelSettings, ServerSettings

_PLACEHOLDER = re.compile(
    r"""\$\{.*\} | \{\{.*\}\} | \{(\w+[:.])?[A-Za-z_]\w*\} | \$\([\w ./]+\) | %[A-Za-z_]\w+%
    | (^|[-_.:=/]) (\$|\$?env:|os\.environ/) [A-Za-z_]\w* ($|[-.:=/])
    | \$[A-Z_][A-Z\d_]{2,}$""",
    re.ASCII | re.VERBOSE,
)
"""A variable's name as shells and other servers spell it. As a key, anyone who saw the file would have it."""


def find_conflicts(config: Config) -> Iterator[Fault]:
    yield from _in_server(config.server)
    yield from key_conflicts(config.server.api_keys)
    yield from _in_model(("defaults",), config.defaults)
    for name, settings in config.models.items():
        yield from _in_model(("models", name), settings)
    for name in ("source", "aliases"):
        if getattr(config.defaults, name):
            yield Fault(
                ("defaults", name), f'every model cannot have the same "{name}".', "Move it to one model."
            )
    if not config.defaults.aliases:
        yield from _among_names(config)
    preloaded, limit = _preloads(config), config.server.max_loaded_models
    if limit is not None and preloaded > limit:
        yield Fault(
            ("server", "max_loaded_models"),
            f"{preloaded} models have preload = true, but server.max_loaded_models is {limit}.",
            "Raise it, or preload fewer. Tables that share a `source` and its load count once.",
        )


def _preloads(config: Config) -> int:
    """Tables with the same source and the same settings for its load count once."""
    loads = [
        (canonical_name(table.source or name), load_settings(table))
        for name, table in config.models.items()
        if table.preload
    ]
    return sum(load not in loads[:at] for at, load in enumerate(loads))


def _in_server(server: ServerSettings) -> Iterator[Fault]:
    if bool(server.tls_certificate) != bool(server.tls_key):
        given = "tls_key" if server.tls_key else "tls_certificate"
        yield Fault(("server", given), "TLS needs both tls_certificate and tls_key.", "Add the other.")
    for position, proxy in enumerate(server.trusted_proxies):
        try:
            ip_network(proxy, strict=False)
        except ValueError:
            cause = f"{show_value(proxy)} is not an IP address or a network."
            yield Fault(("server", "trusted_proxies", position), cause, 'Write "127.0.0.1" or "10.0.0.0/8".')
    for position, entry in enumerate(server.api_keys):
        if not is_sendable(entry if isinstance(entry, str) else entry.key):
            yield Fault(
                key := ("server", "api_keys", position),
                f"{name_key(key)} could never be sent in a header.",
                "A key is one or more ASCII letters, digits or punctuation marks, with no space.",
            )


def key_conflicts(keys: Sequence[str | ApiKey]) -> Iterator[Fault]:
    for position, entry in enumerate(keys):
        if _PLACEHOLDER.search(entry if isinstance(entry, str) else entry.key):
            cause = "a key holds the name of a variable, and not its value."
            remedy = 'Give the secret itself; or, in the config file, write "${NAME}".'
            yield Fault(("server", "api_keys", position), cause, remedy)
    quotas: dict[str, object] = {}
    for position, key in ((position, key) for position, key in enumerate(keys) if isinstance(key, ApiKey)):
        place, quota = ("server", "api_keys", position), (key.tokens_per_day, key.requests_per_minute)
        if key.name and quotas.setdefault(key.name, quota) != quota:
            cause = f"two keys are named {show_value(key.name)}, so they share a quota, but theirs differ."
            yield Fault(place, cause, "Give both the same, or rename one.")
        if key.admin and (key.scope or key.models is not None):
            cause = f"the key {show_value(key.name)} is an admin's, who could get round `scope` or `models`."
            yield Fault(place, cause, "Remove one or the other.")


def is_sendable(api_key: str) -> bool:
    return bool(api_key) and all("!" <= character <= "~" for character in api_key)


def _in_model(table: Key, model: ModelSettings) -> Iterator[Fault]:
    names_gpus = any(device.lower() != CPU for device in model.devices)
    clashes = {
        "cpu": {"devices": names_gpus, "gpu_layers": bool(model.gpu_layers)},
        "gpu": {"devices": bool(model.devices) and not names_gpus, "gpu_layers": model.gpu_layers == 0},
    }
    for name, clash in clashes.get(model.placement, {}).items():
        if clash:
            yield Fault(
                (*table, name),
                f'in [{name_key(table)}], "{name}" contradicts placement = "{model.placement}".',
                "Change one of them; either may come from [defaults].",
            )


def _among_names(config: Config) -> Iterator[Fault]:
    owners: dict[str, str] = {}
    claims: list[tuple[Key, str, str]] = [(("models", name), name, name) for name in config.models]
    for name, model in config.models.items():
        claims += [(("models", name, "aliases", i), alias, name) for i, alias in enumerate(model.aliases)]
    for key, claimed, claimant in claims:
        owner = owners.setdefault(canonical_name(claimed), claimant)
        if not claimed.strip():
            yield Fault(key, f"{name_key(key)}: a name cannot be empty.", "Give one.")
        elif owner != claimant:
            yield Fault(
                key,
                f"the name {show_value(claimed)} already stands for the model {show_value(owner)}.",
                'Choose another: names ignore case and ":latest".',
            )
