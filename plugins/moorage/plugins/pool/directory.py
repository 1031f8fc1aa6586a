"""Keeps this member's report in Valkey, and the other members' reports at hand."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec import DecodeError, msgpack

from moorage.plugins.pool.choice import Job, Listing, Report
from moorage.plugins.pool.local import LocalMember
from moorage.plugins.pool.settings import PoolSettings
from moorage.plugins.pool.store import ValkeyStore
from moorage.sdk import Host, MoorageError, Problem, UnavailableError, log

_TICK_SECONDS = 1
_LISTING_TICKS = 3
PAUSE_SECONDS = 0.002
"""For each member, between two writes or two reads. A larger pool thus has older news, not more of it."""
_AVOID_SECONDS = 5
_REMEMBER_SECONDS = 600
"""While a member restarts, its models stay listed, and requests for them get 503 and not 404."""
_TWIN_SECONDS = 60
"""Two servers with one URL overwrite each other's report, so each sees the other's only now and then."""
_LEAST_SECRET = 16


class Directory:
    def __init__(self, host: Host, local: LocalMember, store: ValkeyStore) -> None:
        self.others: dict[str, Report] = {}
        """By URL. It is replaced and never changed, since worker threads read it."""
        self.gone: dict[str, float] = {}
        """Those of the others whose reports have expired, and when."""
        self._host, self._local, self._store = host, local, store
        self._settings = PoolSettings.of(host.config)
        self._unreadable: set[str] = set()
        self._unreachable: dict[str, tuple[float, str]] = {}
        self._reading: asyncio.Task[None] | None = None
        self._read_at = self._has_twin_until = 0.0
        self._problems: list[Problem] = []

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        await self._local.list_models()
        await self._publish()
        await self.refresh()
        self._report_problems()
        tasks = [asyncio.create_task(self._keep_published()), asyncio.create_task(self._keep_informed())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait([*tasks, *filter(None, [self._reading])])
            await self._store.leave(self._local.url)

    @property
    def is_degraded(self) -> bool:
        return self._store.failure is not None

    def listings(self) -> list[Listing]:
        return [listing for report in self.others.values() for listing in report.listings.values()]

    def avoided(self) -> set[str]:
        """Without Valkey, this member serves what it has, and hands on only what it lacks."""
        return set(self.others if self.is_degraded else (*self._unreachable, *self.gone))

    def note_job(self, url: str, job: Job) -> None:
        """Count a job that is on its way, until that member's next report."""
        self.others = self.others | {url: self.others[url].with_job(job)}

    def note_unreachable(self, url: str, cause: str) -> None:
        self._unreachable[url] = time.monotonic() + _AVOID_SECONDS, cause

    async def refresh(self) -> None:
        """Requests that arrive together share one read."""
        if not self._reading and not self.is_degraded and time.monotonic() - self._read_at > self._pause():
            self._reading = asyncio.create_task(self._read())
        if self._reading:
            await asyncio.shield(self._reading)

    def _pause(self) -> float:
        return PAUSE_SECONDS * (len(self.others) + 1)

    async def _read(self) -> None:
        try:
            members, changed = await self._store.reports()
        except UnavailableError:
            return
        finally:
            self._reading, self._read_at = None, time.monotonic()
        now, others = time.monotonic(), dict(self.others)
        self._unreadable = (self._unreadable & members) - changed.keys()
        for url, data in changed.items():
            try:
                others[url] = msgpack.decode(data or b"", type=Report)
            except DecodeError:
                self._unreadable.add(url)
        if (own := others.pop(self._local.url, None)) and own.process != self._local.process:
            self._has_twin_until = now + _TWIN_SECONDS
        self.gone = {url: self.gone.get(url, now) for url in others.keys() - (members - self._unreadable)}
        self.others = {
            url: each for url, each in others.items() if now - self.gone.get(url, now) < _REMEMBER_SECONDS
        }

    async def _publish(self) -> None:
        await self._store.publish(self._local.url, msgpack.encode(self._local.report()))

    async def _keep_published(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._local.changed.wait()
            self._local.changed.clear()
            await self._publish()
            await asyncio.sleep(_TICK_SECONDS / 4 if self.is_degraded else min(self._pause(), _TICK_SECONDS))

    async def _keep_informed(self) -> None:
        while True:
            for _ in range(_LISTING_TICKS):
                await asyncio.sleep(_TICK_SECONDS)
                await self.refresh()
                now = time.monotonic()
                self._unreachable = {url: entry for url, entry in self._unreachable.items() if entry[0] > now}
                self._report_problems()
            with suppress(MoorageError):
                await self._local.list_models()

    def _report_problems(self) -> None:
        problems = list(self._find_problems())
        for problem in problems:
            if problem.code not in (each.code for each in self._problems):
                log.warning("problem", code=problem.code, message=problem.message, remedy=problem.remedy)
        self._problems = problems
        self._host.set_problems("pool", problems)

    def _find_problems(self) -> Iterator[Problem]:
        if failure := self._store.failure:
            yield Problem(
                code="pool_degraded",
                message=f"Valkey cannot be reached, so this member serves and counts by itself: {failure}.",
                remedy="Start it, or correct `valkey` under [plugins.pool]. Usage is then settled.",
            )
        for url in sorted(self._unreadable):
            yield Problem(
                code="pool_member_unreadable",
                message=f"The report of {url} cannot be read, so it is left out of the pool.",
                remedy="Give all members one `secret` and version, or each pool its own Valkey database.",
            )
        if time.monotonic() < self._has_twin_until:
            message = f"Another member also advertises {self._local.url}."
            yield Problem(
                code="pool_address_shared", message=message, remedy="Give each its own `advertise`."
            )
        notice = partial(Problem, severity="notice")
        for url, report in self.others.items():
            for name, theirs in report.listings.items():
                if (ours := self._local.listings.get(name)) and ours.size_bytes != theirs.size_bytes:
                    yield notice(
                        code="pool_models_differ",
                        message=f'Model "{ours.name}" has other weights on {url}, and either may answer.',
                        remedy="Pull it again on both, or give the two different names.",
                        model=ours.name,
                    )
        for url, (_, cause) in self._unreachable.items():
            yield notice(
                code="pool_member_unreachable",
                message=f"The member at {url} did not answer a request: {cause}.",
                remedy="If it is running, check its `advertise`, and the firewall between the two.",
            )
        if len(self._settings.secret or "") < _LEAST_SECRET:
            remedy = "Use the output of `openssl rand -hex 32`."
            yield notice(code="pool_secret_weak", message="The pool's `secret` is short.", remedy=remedy)
        if PoolSettings.of(self._host.config) != self._settings:
            message = "[plugins.pool] has changed, and is applied only at the start."
            yield notice(code="restart_needed", message=message, remedy="Restart the server to apply it.")
