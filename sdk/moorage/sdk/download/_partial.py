"""A file that is still arriving, in pieces, and the note that lets a later process go on with it."""

import contextlib
from pathlib import Path

import msgspec

from moorage.sdk import MIB
from moorage.sdk.files import write_atomically

_VERSION = 1
_SMALLEST_PIECE, _LARGEST_PIECE = 4 * MIB, 256 * MIB


class Piece(msgspec.Struct):
    start: int
    reached: int
    """Everything from `start` up to here has been written."""
    end: int


class _Note(msgspec.Struct):
    version: int
    pieces: list[Piece]


class Partial:
    """Only the holder of the blob's lock may change it. The note may lag behind the file, but never leads."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self._note = path.with_suffix(".json")
        self.pieces = self._recall()

    @property
    def completed(self) -> int:
        return sum(piece.reached - piece.start for piece in self.pieces)

    def begin(self, connections: int | None) -> None:
        """Start from nothing; with None, in one piece."""
        self.discard()
        step = self.size
        if connections is not None:
            step = min(max(-(-self.size // connections), _SMALLEST_PIECE), _LARGEST_PIECE)
        starts = range(0, self.size, max(step, 1))
        self.pieces = [Piece(start, start, min(start + step, self.size)) for start in starts]
        self.path.touch()

    def write(self, piece: Piece, data: bytes | bytearray) -> None:
        with self.path.open("r+b") as file:
            file.seek(piece.reached)
            file.write(data)
        piece.reached += len(data)

    def remember(self) -> None:
        # Not synced: after a power cut the note may lead the file, and the hash then catches it.
        with contextlib.suppress(OSError):
            write_atomically(self._note, msgspec.json.encode(_Note(_VERSION, self.pieces)), durable=False)

    def discard(self) -> None:
        self._note.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _recall(self) -> list[Piece]:
        try:
            note = msgspec.json.decode(self._note.read_bytes(), type=_Note)
            written = self.path.stat().st_size
        except (OSError, ValueError, msgspec.DecodeError):
            return []
        edges = [0, *(piece.end for piece in note.pieces)]
        is_sound = edges[-1] == self.size and all(
            edge == piece.start <= piece.reached <= min(piece.end, max(written, edge))
            for edge, piece in zip(edges, note.pieces, strict=False)
        )
        return note.pieces if note.version == _VERSION and is_sound else []
