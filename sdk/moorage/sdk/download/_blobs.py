"""Brings blobs into the store: each at most once, whoever asks, and never unverified."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from moorage.sdk import MIB, Progress, Report
from moorage.sdk.download._client import Client, SourceError
from moorage.sdk.download._partial import Partial
from moorage.sdk.download._transfer import transfer
from moorage.sdk.store import Workspace, blob_name, hash_file


class Remote(Struct, frozen=True, kw_only=True):
    """A blob at its source."""

    url: str
    digest: str
    size: int
    label: str
    """What progress and errors call it."""
    copies: tuple[Path, ...] = ()
    """Where other programs on this machine would have put the same file."""

    def progress(self, completed: int) -> Progress:
        return Progress(
            status=f"pulling {self.label}", digest=self.digest, completed=completed, total=self.size
        )

    def local_copy(self) -> Path | None:
        for path in self.copies:
            with contextlib.suppress(OSError):
                if path.stat().st_size == self.size:
                    return path
        return None


async def fetch_blobs(
    client: Client, work: Workspace, remotes: Sequence[Remote], report: Report, *, spare: int = 0
) -> None:
    """Bring in each blob that the store lacks, if there is room for them and for `spare` bytes more."""
    needed = await asyncio.to_thread(_reserve, work, remotes)
    work.store.require_room(needed + spare)
    for remote in remotes:
        async with work.making(remote.digest, functools.partial(_show_wait, work, remote, report)):
            is_owned = await asyncio.to_thread(work.owns, remote.digest, remote.size)
            if not is_owned and not await _adopt(work, remote, report):
                await _download(client, work, remote, report)
        report(remote.progress(remote.size))


def _reserve(work: Workspace, remotes: Sequence[Remote]) -> int:
    """Keep the blobs, and count the bytes that have yet to arrive."""
    for remote in remotes:
        work.keep(remote.digest)
    absent = {r.digest: r for r in remotes if not work.store.holds(r.digest, r.size) and not r.local_copy()}
    return sum(remote.size - _partial(work, remote).completed for remote in absent.values())


def _partial(work: Workspace, remote: Remote) -> Partial:
    return Partial(work.store.partial / blob_name(remote.digest), remote.size)


def _show_wait(work: Workspace, remote: Remote, report: Report) -> None:
    """The other pull's progress is ours too."""
    report(remote.progress(_partial(work, remote).completed))


async def _adopt(work: Workspace, remote: Remote, report: Report) -> bool:
    if (copy := remote.local_copy()) is None:
        return False
    report(Progress(status=f"checking the copy in {copy.parent}"))
    try:
        if await hash_file(copy) != remote.digest:
            return False
        await asyncio.to_thread(work.link_in, copy, remote.digest)
    except OSError:  # not ours to read
        return False
    return True


async def _download(client: Client, work: Workspace, remote: Remote, report: Report) -> None:
    partial = _partial(work, remote)
    report(remote.progress(partial.completed))
    await transfer(client, remote.url, partial, lambda: report(remote.progress(partial.completed)))
    if remote.size > 256 * MIB:
        report(Progress(status=f"verifying {remote.label}"))
    if (found := await hash_file(partial.path)) != remote.digest:
        partial.discard()
        raise SourceError(
            f"{remote.label} arrived damaged, and was discarded: its hash is {found}, not {remote.digest}.",
            "Pull again; if it happens again, suspect a proxy, the disk or the source.",
        )
    await asyncio.to_thread(work.move_in, partial.path, remote.digest)
    partial.discard()
