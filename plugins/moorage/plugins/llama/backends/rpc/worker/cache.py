"""Keeps weights on the worker, so that a second load need not send them again.

ggml's own cache writes each file in place, trusts whatever it finds and never evicts: a file cut short by
a crash or a full disk would become wrong weights. So each child has a `StagingFolder` of its own. A file
is linked into it when its client asks for one, and moved out only once it is known to be whole.
"""

import os
import secrets
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from moorage.sdk import MoorageError, log
from moorage.sdk.files import move_durably

_FORMAT = "v1"
_STAGING_PREFIX = ".tray-"
_SCANS_PER_FILL = 16


class WeightCache:
    """Files named by ggml's hash of their content. Beyond `limit` bytes, the least recently used go."""

    def __init__(self, root: Path, limit: int) -> None:
        self.folder = root / _FORMAT
        self.limit = limit
        self._allowance = 0
        """How many bytes may be added before the folder is measured again."""
        self._counting = threading.Lock()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned_folders()
            self._evict()
        except OSError as error:
            cause = f"The worker cannot keep its cache in {root}: {error.strerror}."
            raise MoorageError(cause, "Set MOORAGE_HOME to a folder that this user can write.") from error

    def link(self, name: str, target: Path) -> bool:
        try:
            os.utime(self.folder / name)
            target.hardlink_to(self.folder / name)
        except OSError:
            return False
        return True

    def keep(self, file: Path) -> None:
        size = file.stat().st_size
        move_durably(file, self.folder / file.name)
        with self._counting:
            self._allowance -= size
            if self._allowance < 0:
                self._evict()

    def _evict(self) -> None:
        """Frees a margin too, or a full cache would be measured again for every file."""
        files = []
        for file in self.folder.glob("[0-9a-f]*"):
            with suppress(FileNotFoundError):  # another worker may share the folder
                files.append((file.stat(), file))
        margin = self.limit // _SCANS_PER_FILL
        room = self.limit - sum(stat.st_size for stat, _ in files)
        if room < 0:
            for stat, file in sorted(files, key=lambda entry: entry[0].st_mtime_ns):
                file.unlink(missing_ok=True)
                room += stat.st_size
                if room >= margin:
                    break
        self._allowance = min(room, margin)

    def _remove_abandoned_folders(self) -> None:
        for folder in self.folder.glob(f"{_STAGING_PREFIX}*/"):
            lock = _lock_of(folder)
            with suppress(OSError):  # which includes finding the lock held
                lock.acquire(blocking=False)
                _remove_staging(folder, lock)


class StagingFolder:
    """One child's cache folder, which follows that child's conversation with its client."""

    def __init__(self, cache: WeightCache) -> None:
        self.folder = cache.folder / f"{_STAGING_PREFIX}{secrets.token_hex(8)}"
        self._lock = _lock_of(self.folder)
        self.enabled = cache.limit > 0 and self._make()
        self._cache = cache
        self._missed: Path | None = None
        self._linked: list[Path] = []
        self._arriving: dict[Path, int] = {}

    @property
    def unsettled(self) -> bool:
        return bool(self._linked or self._arriving)

    def asked_for(self, content_hash: int) -> None:
        """The client is about to ask whether the child has a tensor."""
        if not self.enabled:
            return
        file = self.folder / f"{content_hash:016x}"
        if file in self._arriving:
            return  # it was sent a moment ago, and the child will find it where it wrote it
        if self._cache.link(file.name, file):
            self._linked.append(file)
        else:
            file.unlink(missing_ok=True)
            self._missed = file

    def sending(self, size: int) -> None:
        """The client is about to send a tensor. After a miss, it is the one that was missed."""
        if self._missed:
            self._arriving[self._missed] = size
            self._missed = None

    def settle(self) -> None:
        """The child has answered, so it has finished with all that came before. Blocks on the disk."""
        while self._linked:
            self._linked.pop().unlink(missing_ok=True)
        while self._arriving:
            file, size = self._arriving.popitem()
            try:
                if (written := file.stat().st_size) != size:
                    raise OSError(f"only {written:,} of {size:,} bytes were written")
                self._cache.keep(file)
            except OSError as error:
                log.warning("weights_not_cached", file=file.name, cause=str(error))
                file.unlink(missing_ok=True)

    def remove(self) -> None:
        _remove_staging(self.folder, self._lock)

    def _make(self) -> bool:
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)  # deleting it is how a cache is cleared
            self._lock.acquire()  # first, so that the folder is never seen unlocked
            self.folder.mkdir(mode=0o700)
        except OSError as error:
            log.warning("weights_not_cached", cause=str(error))
            return False
        return True


def _lock_of(staging: Path) -> BaseFileLock:
    """Held while the staging folder is in use. It ends with its process."""
    return FileLock(f"{staging}.lock", thread_local=False)


def _remove_staging(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()
