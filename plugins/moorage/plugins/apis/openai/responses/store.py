"""Responses and their items, kept in memory so that a later request can name them by id.

Where servers share state, each entry is also written there, so that any of them can continue a response.
"""

from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from typing import Any

import msgspec

from moorage.plugins.apis.openai.settings import OpenAISettings
from moorage.sdk import Host, UnavailableError

_ENTRY_BYTES = 256
"""About what an entry costs beside its value."""
_SHARED_SECONDS = 86400


class Store:
    """Each API key sees only its own. When it is full, the key that holds most loses its stalest."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._entries: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        self._sizes = Counter[str]()

    @property
    def capacity(self) -> int:
        return int(OpenAISettings.of(self._host.config).store)

    async def find(self, key: str, name: str) -> Any:
        """As `get`, but what is shared wins, since another server may have deleted the entry."""
        with suppress(UnavailableError):
            if (shared := self._host.shared_state) and (found := await shared.read(_table(key, name))):
                return msgspec.json.decode(found["value"])
        return self.get(key, name)

    async def share(self, key: str, values: dict[str, Any]) -> None:
        """A value of None marks an entry as deleted. Raises `UnavailableError`."""
        if shared := self._host.shared_state:
            for name, value in values.items():
                if len(data := msgspec.json.encode(value)) <= self.capacity or value is None:
                    await shared.write(_table(key, name), {"value": data}, _SHARED_SECONDS)

    def get(self, key: str, name: str) -> Any:
        """None if there is no such entry."""
        entries = self._entries.get(key)
        if not entries or name not in entries:
            return None
        entries.move_to_end(name)
        return msgspec.json.decode(entries[name])

    def put(self, key: str, values: dict[str, Any]) -> None:
        capacity = self.capacity
        for name, value in values.items():
            self.remove(key, name)
            if (size := len(data := msgspec.json.encode(value)) + _ENTRY_BYTES) <= capacity:
                self._entries[key][name] = data
                self._sizes[key] += size
        while self._sizes.total() > capacity:
            ((largest, _),) = self._sizes.most_common(1)
            self.remove(largest, next(iter(self._entries[largest])))

    def remove(self, key: str, name: str) -> None:
        if name in self._entries.get(key, ()):
            self._sizes[key] -= len(self._entries[key].pop(name)) + _ENTRY_BYTES
            if not self._entries[key]:
                del self._entries[key], self._sizes[key]


def _table(key: str, name: str) -> str:
    return f"openai responses {key!r} {name!r}"
