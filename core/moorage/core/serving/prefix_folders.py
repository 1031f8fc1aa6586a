"""Where a load keeps its cached prefixes on disk.

A folder is named after the first name of the load that filled it. The file `FOLDER.key` beside it has that
load's key, and then the hash of each name that it served.
"""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path


class PrefixFolder:
    def __init__(self, home: str, model: str, key: str) -> None:
        """The model's own, unless another name of the load that has this `key` has filled one."""
        self._root, self._key = Path(home, "cache", "prefixes"), key
        filled = ((folder, mark) for folder, mark in self._marks().items() if mark[:1] == [key])
        self.path, mark = next(filled, (self._root / _hashed(model), []))
        self._names = set(mark[1:])

    def adopt(self, model: str) -> None:
        """Delete the other folders that have this name's prompts, which no later load of it would see."""
        self._names.add(name := _hashed(model))
        used = {folder for folder, mark in self._marks().items() if name in mark}
        for folder in {self._root / name, *used} - {self.path}:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.with_suffix(".key").unlink()

    def mark(self) -> None:
        """Call it once the folder may have been filled."""
        with suppress(OSError):
            if self.path.is_dir():
                self.path.with_suffix(".key").write_text(" ".join([self._key, *self._names]))

    def _marks(self) -> dict[Path, list[str]]:
        marks = {}
        for file in sorted(self._root.glob("*.key")):
            with suppress(OSError, ValueError):
                if file.with_suffix("").is_dir():
                    marks[file.with_suffix("")] = file.read_text().split()
        return marks


def _hashed(model: str) -> str:
    return hashlib.sha256(model.encode()).hexdigest()[:32]
