"""Finds a request's key. Keys are looked up by their hashes, so a comparison's timing says nothing of one."""

import hashlib
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec import structs

from moorage.plugins.auth.ledger import Ledger
from moorage.plugins.auth.quotas import RateLimiter, TokenQuotas
from moorage.plugins.auth.sharing import SharedUsage
from moorage.plugins.auth.usage import UsageCounter
from moorage.sdk import ApiKey, Caller, Config, Host


class Guard:
    def __init__(self, host: Host) -> None:
        ledger, shared = Ledger(Path(host.config.home)), host.shared_state
        self.usage = UsageCounter(
            ledger, time.time, partial(host.set_problems, "usage"), eager=shared is not None
        )
        self.others = SharedUsage(shared, ledger) if shared else None
        self.rates, self.quotas = RateLimiter(), TokenQuotas(self.usage, time.time, self.others)
        self._host = host
        self._indexed: Config | None = None
        self._by_digest: dict[str, ApiKey] = {}
        self._by_name: dict[str, ApiKey] = {}

    def identify(self, headers: Mapping[str, str]) -> Caller | None:
        """Whose key a request carries, as a bearer token or `x-api-key`."""
        self._index()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in filter(None, (token if scheme.lower() == "bearer" else "", headers.get("x-api-key"))):
            if key := self._by_digest.get(_digest(offered)):
                return _caller(key)
        return None

    def find(self, name: str) -> Caller | None:
        return _caller(key) if (key := self.key_of(name)) else None

    def key_of(self, name: str) -> ApiKey | None:
        self._index()
        return self._by_name.get(name)

    def _index(self) -> None:
        """A key that is given alone may do everything. One with no name is named after its hash."""
        if self._indexed is self._host.config:
            return
        self._indexed, self._by_digest = self._host.config, {}
        for entry in self._indexed.server.api_keys:
            key = ApiKey(key=entry, admin=True) if isinstance(entry, str) else entry
            digest = _digest(key.key)
            self._by_digest[digest] = structs.replace(key, name=key.name or f"key-{digest[:8]}")
        self._by_name = {key.name: key for key in self._by_digest.values()}


def _caller(key: ApiKey) -> Caller:
    return Caller(
        key=key.name, admin=key.admin, models=key.models, scope=key.scope or "", priority=key.priority
    )


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()
