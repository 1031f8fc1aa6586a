"""The store's note of which blobs are the translation of a file that is not its own."""

from pathlib import Path

import msgspec

from moorage.sdk.gguf.translation import families
from moorage.sdk.store.manifest import Layer

_VERSION = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    translator: int = families.VERSION
    source: str
    stamp: tuple[int, int]
    layers: tuple[Layer, ...]
    """The file's translation, and then the projector that was split off it, if any."""

    @staticmethod
    def read(path: Path) -> "Record | None":
        """None for one that is missing, damaged or of another version: the translation is made again."""
        try:
            record = msgspec.json.decode(path.read_bytes(), type=Record)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None
        return record if (record.version, record.translator) == (_VERSION, families.VERSION) else None

    def is_orphan(self) -> bool:
        try:
            return content_stamp(Path(self.source)) != self.stamp
        except OSError as error:
            return isinstance(error, FileNotFoundError)


def content_stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is written, and not when it is linked or moved."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns
