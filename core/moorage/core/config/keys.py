"""The file of API keys, which is read only by the server and by commands that call it."""

from pathlib import Path

from msgspec import convert, structs

from moorage.core.config.checking import Checker
from moorage.core.config.conflicts import key_conflicts
from moorage.core.config.text import decode_text
from moorage.core.errors import ConfigError
from moorage.core.types.settings import ApiKey, Config

_LIMITS = ("tokens_per_day", "requests_per_minute", "models", "priority", "scope")


def with_key_file(config: Config) -> Config:
    """The config, with the keys of its `api_keys_file` among its `api_keys`. Errors quote no key."""
    if not config.server.api_keys_file:
        return config
    path = Path(config.server.api_keys_file)
    try:
        lines = [line.split() for line in decode_text(path.read_bytes()).splitlines()]
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.", "Correct `api_keys_file`.") from error
    numbered = {number: words for number, words in enumerate(lines, 1) if words and words[0][0] != "#"}
    if not numbered:  # an emptied file must not throw the server open
        raise ConfigError(f"{path} holds no key.", "Add one, or remove `api_keys_file` from the config.")
    keys = (*config.server.api_keys, *(_key(f"{path}, line {n}", *words) for n, words in numbered.items()))
    if fault := next(key_conflicts(keys), None):
        raise ConfigError(f"{path}: {fault.cause}", fault.remedy)
    return structs.replace(config, server=structs.replace(config.server, api_keys=keys))


def _key(place: str, key: str, name: str = "", *words: str) -> ApiKey:
    table: dict[str, object] = {"key": key, "name": name, "admin": not name or "admin" in words}
    limits = [word.partition("=") for word in words if word != "admin"]
    if name.partition("=")[0] in _LIMITS or not all(field in _LIMITS and value for field, _, value in limits):
        forms = f"KEY, KEY NAME or KEY NAME admin; and after a name, any of {'=…, '.join(_LIMITS)}=…."
        raise ConfigError(f"{place}, is not a key.", f"Write {forms}")
    table |= {field: value.split(",") if field == "models" else value for field, _, value in limits}
    checker = Checker(lambda _: Path())
    table = checker.check(table, ApiKey)
    if checker.faults:
        raise ConfigError(f"{place}: {checker.faults[0].cause}", checker.faults[0].remedy)
    return convert(table, ApiKey)
