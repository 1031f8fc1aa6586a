"""API keys. Only their hashes are kept, so a comparison's timing says nothing of a key."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from moorage.core.config.text import decode_text
from moorage.core.errors import ConfigError
from moorage.core.types.settings import ApiKey, ServerSettings


class Holder(Struct, frozen=True):
    name: str
    admin: bool


class Keyring:
    def __init__(self, settings: ServerSettings) -> None:
        self._holders: dict[str, Holder] = {}
        for key in configured_keys(settings):
            digest = _digest(key.key)
            self._holders[digest] = Holder(key.name or f"key-{digest[:8]}", key.admin)

    def __bool__(self) -> bool:
        return bool(self._holders)

    def holder(self, headers: Mapping[str, str]) -> Holder | None:
        """Whose key a request carries, as a bearer token or `x-api-key`. With no keys, anyone is an admin."""
        if not self._holders:
            return Holder("", admin=True)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return next(filter(None, (self._holders.get(_digest(key)) for key in offered if key)), None)


def configured_keys(settings: ServerSettings) -> Iterator[ApiKey]:
    """A key that is given alone, with no name, may do everything."""
    for key in settings.api_keys:
        yield ApiKey(key=key, admin=True) if isinstance(key, str) else key
    if settings.api_keys_file:
        yield from _read_keys(Path(settings.api_keys_file))


def _read_keys(path: Path) -> list[ApiKey]:
    """One key a line: `KEY`, `KEY NAME` or `KEY NAME admin`."""
    try:
        lines = decode_text(path.read_bytes()).splitlines()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.", "Correct `api_keys_file`.") from error
    keys = []
    for number, line in enumerate(lines, 1):
        match line.split():
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case [key]:
                keys.append(ApiKey(key=key, admin=True))
            case [key, name] | [key, name, "admin"] as words:
                keys.append(ApiKey(key=key, name=name, admin=len(words) == 3))
            case _:
                raise ConfigError(
                    f"{path}, line {number}, is not a key.", "Write KEY, KEY NAME or KEY NAME admin."
                )
    if not keys:  # an emptied file must not throw the server open
        raise ConfigError(f"{path} holds no key.", "Add one, or remove `api_keys_file` from the config.")
    return keys


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()
