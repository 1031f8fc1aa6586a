"""The pool's state in Valkey. Names are hashed and values encrypted; only members' addresses are readable."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import msgpack
from valkey import ValkeyError
from valkey.asyncio import Valkey

from moorage.plugins.pool.secret import Secret
from moorage.sdk import ConfigError, UnavailableError

REPORT_SECONDS = 5
"""A member that has not written its report for this long is no longer in the pool."""
_TIMEOUT_SECONDS = 1
_MEMBERS = "moorage:members"

_PUBLISH = """
redis.call('SET', KEYS[1] .. ':' .. ARGV[1], ARGV[2], 'EX', ARGV[3])
redis.call('SADD', KEYS[1], ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[3])
"""
_CHANGED_REPORTS = """
local known, found = {}, {}
for _, start in ipairs(ARGV) do known[start] = true end
for _, member in ipairs(redis.call('SMEMBERS', KEYS[1])) do
    local key = KEYS[1] .. ':' .. member
    local start = redis.call('GETRANGE', key, 0, 11)
    if start == '' then
        redis.call('SREM', KEYS[1], member)
    else
        table.insert(found, {member, known[start] and start or redis.call('GET', key)})
    end
end
return found
"""
_VERSION_BYTES = 12
"""A report begins with a random nonce, by which `_CHANGED_REPORTS` tells that the reader has it already."""
_WRITE = """
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_ADMIT = """
local time, limit, span = redis.call('TIME'), tonumber(ARGV[2]), tonumber(ARGV[3])
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - span)
if redis.call('ZSCORE', KEYS[1], ARGV[1]) then return 0 end
if redis.call('ZCARD', KEYS[1]) >= limit then
    return redis.call('ZRANGE', KEYS[1], -limit, -limit, 'WITHSCORES')[2] + span - now
end
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('PEXPIRE', KEYS[1], span)
return 0
"""


class ValkeyStore:
    """Implements `SharedState`. After a failure, every call fails at once until `publish` succeeds."""

    def __init__(self, url: str, secret: Secret) -> None:
        try:
            self._valkey: Any = Valkey.from_url(url, socket_timeout=_TIMEOUT_SECONDS)
        except ValueError as error:
            remedy = 'Write it as in "redis://:PASSWORD@HOST:6379".'
            raise ConfigError("`valkey` under [plugins.pool] is not a URL of Valkey's.", remedy) from error
        self._secret = secret
        self._versions: dict[str, bytes] = {}
        self.failure: str | None = None
        """Why Valkey cannot be used now."""

    async def publish(self, member: str, report: bytes) -> None:
        data = self._secret.encrypt(report, member.encode())
        with suppress(UnavailableError):
            await self._attempt(self._valkey.eval, _PUBLISH, 1, _MEMBERS, member, data, REPORT_SECONDS)
            self.failure = None

    async def reports(self) -> tuple[set[str], dict[str, bytes | None]]:
        """The members, and those reports that are new since the last call: None for another secret's."""
        found = await self._call(self._valkey.eval, _CHANGED_REPORTS, 1, _MEMBERS, *self._versions.values())
        reports = {member.decode(errors="replace"): data for member, data in found}
        changed = {m: self._decrypt(data, m) for m, data in reports.items() if data != self._versions.get(m)}
        self._versions = {member: data[:_VERSION_BYTES] for member, data in reports.items()}
        return set(reports), changed

    async def leave(self, member: str) -> None:
        with suppress(UnavailableError):
            await self._call(self._valkey.delete, f"{_MEMBERS}:{member}")
        await self._valkey.aclose()

    async def read(self, table: str) -> dict[str, bytes]:
        values = await self._call(self._valkey.hvals, key := self._key(table))
        return dict(msgpack.decode(entry) for data in values if (entry := self._decrypt(data, key)))

    async def write(self, table: str, entries: Mapping[str, bytes], seconds: float) -> None:
        key, fields = self._key(table), []
        for entry in entries.items():
            fields += [self._hash(entry[0]), self._secret.encrypt(msgpack.encode(entry), key.encode())]
        if fields:
            await self._call(self._valkey.eval, _WRITE, 1, key, int(seconds * 1000), *fields)

    async def admit(self, window: str, name: str, limit: int, seconds: float) -> float:
        arguments = self._key(window), self._hash(name), limit, int(seconds * 1000)
        return float(await self._call(self._valkey.eval, _ADMIT, 1, *arguments)) / 1000

    def _key(self, name: str) -> str:
        return f"moorage:{self._hash(name).hex()}"

    def _hash(self, name: str) -> bytes:
        return self._secret.hasher(name.encode(errors="replace")).digest()

    def _decrypt(self, data: bytes, context: str) -> bytes | None:
        try:
            return self._secret.decrypt(data, context.encode())
        except ValueError:
            return None

    async def _call(self, command: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        if self.failure:
            raise _unavailable()
        return await self._attempt(command, *arguments)

    async def _attempt(self, command: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        try:
            return await command(*arguments)
        except (ValkeyError, OSError) as error:
            self.failure = str(error).rstrip(".") or type(error).__name__
            raise _unavailable() from error


def _unavailable() -> UnavailableError:
    return UnavailableError("This member cannot reach the pool's Valkey.", "Try again when it is back.")
