"""Responses and their items, kept in memory so that a later request can name them by id.

Where servers share state, each entry is also written there, so that any of them can continue a response.
It is erased there when it leaves this store, so the shared state holds no more than the servers' stores do.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from moorage.plugins.apis.openai.settings import OpenAISettings
from moorage.sdk import Host, UnavailableError

_ENTRY_BYTES = 256
"""About what an entry costs beside its value."""
_SHARED_SECONDS = 86400
_DELETED = {"value": b"null"}


class Store:
    """Each API key sees only its own. When it is full, the key that holds most loses its stalest."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._entries: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        self._sizes = Counter[str]()
        self._shared: set[tuple[str, str]] = set()
        """The key and name of each entry that this server has written to the shared state."""
        self._dropped: set[tuple[str, str]] = set()
        """Those of them that have left this store, and are yet to be erased there."""

    @property
    def capacity(self) -> int:
        return int(OpenAISettings.of(self._host.config).store)

    async def find(self, key: str, name: str) -> Any:
        """As `get`, but what is shared wins, since another server may have deleted the entry."""
        with suppress(UnavailableError):
            if (shared := self._host.shared_state) and (found := await shared.read(_table(key, name))):
                if found == _DELETED:
                    self._remove(key, name)
                return msgspec.json.decode(found["value"])
        return self.get(key, name)

    async def share(self, key: str, names: Iterable[str]) -> None:
        """Those of the entries that `put` had room for. Raises `UnavailableError`."""
        if not (shared := self._host.shared_state):
            return
        while entry := next(iter(self._dropped), None):
            await shared.write(_table(*entry), _DELETED, 0)
            self._dropped.discard(entry)
        for name in names:
            if data := name in self._entries.get(key, ()) and self._entries[key][name]:
                self._shared.add((key, name))
                await shared.write(_table(key, name), {"value": data}, _SHARED_SECONDS)

    async def delete(self, key: str, names: Iterable[str]) -> None:
        """On every server. Raises `UnavailableError`."""
        for name in names:
            if shared := self._host.shared_state:
                # The mark stays only where it has to hide another server's copy.
                seconds = 0 if name in self._entries.get(key, ()) else _SHARED_SECONDS
                await shared.write(_table(key, name), _DELETED, seconds)
            self._remove(key, name)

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
            self._remove(key, name)
            if (size := len(data := msgspec.json.encode(value)) + _ENTRY_BYTES) <= capacity:
                self._entries[key][name] = data
                self._sizes[key] += size
        while self._sizes.total() > capacity:
            ((largest, _),) = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._entries[largest])))

    def _remove(self, key: str, name: str) -> None:
        if (key, name) in self._shared:
            self._shared.remove((key, name))
            self._dropped.add((key, name))
        if name in self._entries.get(key, ()):
            self._sizes[key] -= len(self._entries[key].pop(name)) + _ENTRY_BYTES
            if not self._entries[key]:
                del self._entries[key], self._sizes[key]


def _table(key: str, name: str) -> str:
    return f"openai responses {key!r} {name!r}"
