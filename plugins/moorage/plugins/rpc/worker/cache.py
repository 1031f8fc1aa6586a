"""Keeps weights on the worker, so that a second load need not send them again.

ggml's own cache writes each file in place, trusts whatever it finds and never evicts: a file cut short by
a crash or a full disk would become wrong weights. So each child has a folder of its own, a `Tray`. A file
is lent to it when its client asks for one, and taken from it only once it is known to be whole.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from moorage.sdk import MoorageError, log
from moorage.sdk.files import move_durably

_FORMAT = "v1"
_TRAY = ".tray-"
_ABANDONED_SECONDS = 86_400


class WeightCache:
    """Files named by ggml's hash of their content. Beyond `limit` bytes, the least recently used go."""

    def __init__(self, root: Path, limit: int) -> None:
        self.folder = root / _FORMAT
        self.limit = limit
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned_trays()
            self._evict()
        except OSError as error:
            cause = f"The worker cannot keep its cache in {root}: {error.strerror}."
            raise MoorageError(cause, "Set MOORAGE_HOME to a folder that this user can write.") from error

    def lend(self, name: str, target: Path) -> bool:
        try:
            os.utime(self.folder / name)
            target.hardlink_to(self.folder / name)
        except OSError:
            return False
        return True

    def keep(self, file: Path) -> None:
        move_durably(file, self.folder / file.name)
        self._evict()

    def _evict(self) -> None:
        files = []
        for file in self.folder.glob("[0-9a-f]*"):
            with suppress(FileNotFoundError):  # another worker may share the folder
                files.append((file.stat(), file))
        excess = sum(stat.st_size for stat, _ in files) - self.limit
        for stat, file in sorted(files, key=lambda entry: entry[0].st_mtime_ns):
            if excess <= 0:
                break
            file.unlink(missing_ok=True)
            excess -= stat.st_size

    def _remove_abandoned_trays(self) -> None:
        for tray in self.folder.glob(f"{_TRAY}*"):
            with suppress(FileNotFoundError):
                if time.time() - tray.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(tray, ignore_errors=True)


class Tray:
    """One child's cache folder, which follows that child's conversation with its client."""

    def __init__(self, cache: WeightCache) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_TRAY, dir=cache.folder))
        self.enabled = cache.limit > 0
        self._cache = cache
        self._missed: Path | None = None
        self._lent: list[Path] = []
        self._arriving: dict[Path, int] = {}

    @property
    def unsettled(self) -> bool:
        return bool(self._lent or self._arriving)

    def asked_for(self, content_hash: int) -> None:
        """The client is about to ask whether the child has a tensor."""
        file = self.folder / f"{content_hash:016x}"
        if file in self._arriving:
            return  # it was sent a moment ago, and the child will find it where it wrote it
        if self._cache.lend(file.name, file):
            self._lent.append(file)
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
        while self._lent:
            self._lent.pop().unlink(missing_ok=True)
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
        shutil.rmtree(self.folder, ignore_errors=True)
