"""The store's note of which blobs are the translation of a file that is not its own."""

from pathlib import Path
from typing import Literal

import msgspec

from moorage.sdk.store._manifest import Layer


class TranslationRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Keeps the blobs that were made from a file, for as long as that file stays as it is."""

    version: Literal[1] = 1
    translator: int
    """The version of the code that made them."""
    source: str
    stamp: tuple[int, int]
    layers: tuple[Layer, ...]
    """The file's translation, and then the projector that was split off it, if any."""

    @staticmethod
    def read(path: Path) -> "TranslationRecord | None":
        """None for one that is missing, damaged or of another version: the translation is made again."""
        try:
            return msgspec.json.decode(path.read_bytes(), type=TranslationRecord)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None

    @staticmethod
    def stamp_of(path: Path) -> tuple[int, int]:
        """Changes when the file is written, and not when it is linked or moved."""
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns

    def is_orphan(self) -> bool:
        try:
            return self.stamp_of(Path(self.source)) != self.stamp
        except OSError as error:
            return isinstance(error, FileNotFoundError)
