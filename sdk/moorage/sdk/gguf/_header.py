"""The header reader. Every count and length is checked against the file's size before it is believed."""

import math
import os
import stat
import struct
from pathlib import Path
from typing import BinaryIO, TypeAlias

from msgspec import Struct

from moorage.sdk import MIB, BadRequestError, NotFoundError, format_bytes
from moorage.sdk.files import check_not_exhausted
from moorage.sdk.gguf._kinds import LAYOUTS, TENSOR_TYPES, ValueType

MAX_HEADER_BYTES = 256 * MIB
_MAX_KEPT_BYTES = 8 * MIB  # text and short arrays, which stay in memory; long arrays are only stepped over
_MAX_KEYS = 16_384
_MAX_TENSORS = 65_536
_SHORT_ARRAY = 256
_CHUNK = 256 * 1024

_U32, _U64 = ValueType.UINT32.layout, ValueType.UINT64.layout


class DamagedError(BadRequestError):
    """The file is not GGUF, or is not whole."""

    code = "model_damaged"


class IncompleteError(DamagedError):
    """The stream ended inside the header, short of the size that was given for it."""

    code = "header_incomplete"


class LongArray(Struct, frozen=True):
    """Stands for an array that is too long to keep, such as the vocabulary."""

    length: int
    of_text: bool


Scalar: TypeAlias = bool | int | float | str
"""A value of the metadata that is no array."""
Value: TypeAlias = Scalar | tuple[Scalar, ...] | LongArray


class Tensor(Struct, frozen=True):
    """A tensor as the header lists it."""

    name: str
    shape: tuple[int, ...]
    """The innermost dimension first."""
    type_id: int
    offset: int
    """From the start of the data."""

    @property
    def type(self) -> str:
        known = TENSOR_TYPES.get(self.type_id)
        return known.name if known else f"type {self.type_id}"

    @property
    def size_bytes(self) -> int:
        """0 for a type that is newer than this reader: the engine judges those."""
        known = TENSOR_TYPES.get(self.type_id)
        return math.prod(self.shape) // known.block_values * known.block_bytes if known else 0


class Header(Struct, frozen=True, kw_only=True):
    """All that a GGUF file holds before its tensors' data."""

    metadata: dict[str, Value]
    tensors: tuple[Tensor, ...]
    data_offset: int
    spans: dict[str, tuple[int, int]] = {}
    """The offset and size of each key's value, with its type, in the file."""

    @staticmethod
    def parse(stream: BinaryIO, size: int, name: str) -> "Header":
        """Read the header of a file of `size` bytes, of which `stream` may hold only the start."""
        reader = _Reader(stream, size, name)
        reader.signature()
        tensor_count = reader.count("tensors", each=24, most=_MAX_TENSORS)
        key_count = reader.count("keys", each=13, most=_MAX_KEYS)
        metadata, spans = {}, {}
        for _ in range(key_count):
            key, start = reader.text(), reader.position
            metadata[key] = reader.value()
            spans[key] = start, reader.position - start
        tensors = tuple(reader.tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise reader.damaged("its alignment is not a power of two")
        data_offset = -(-reader.position // alignment) * alignment
        needed = max((data_offset + tensor.offset + tensor.size_bytes for tensor in tensors), default=0)
        if needed > size:
            raise reader.damaged(f"it is cut short, at {size:,} of {needed:,} bytes")
        return Header(metadata=metadata, tensors=tensors, data_offset=data_offset, spans=spans)

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def text(self, key: str) -> str:
        """The text under `key`, or "" if there is none."""
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def number(self, key: str) -> int:
        """The whole number under `key`, or 0 if there is none."""
        value = self.metadata.get(key)
        return int(value) if isinstance(value, int) else 0


def read_header(path: str | Path) -> Header:
    """Raise `DamagedError` unless the file is GGUF and long enough for all its tensors."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):  # opening a pipe would wait for ever
            raise DamagedError(f"{path} is not a file.", "Name a GGUF file.")
        with Path(path).open("rb") as stream:
            return Header.parse(stream, os.fstat(stream.fileno()).st_size, str(path))
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: str | Path, error: OSError) -> NotFoundError:
    """The error for an unreadable file. Its detail `is_file` tells it from a model yet to be pulled."""
    check_not_exhausted(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        cause, remedy = f"There is no file {path}.", "Check the path, or put it back if it was moved."
    else:
        cause, remedy = f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
    return NotFoundError(cause, remedy, is_file=1)


class _Reader:
    """A cursor over a window of the stream. It maps nothing: a file cut while mapped kills the process."""

    def __init__(self, stream: BinaryIO, size: int, name: str) -> None:
        self._stream, self._size, self._name = stream, size, name
        self._window, self._window_start = b"", 0
        self._kept = 0
        self.position = 0

    def damaged(self, how: str) -> DamagedError:
        return DamagedError(f"{self._name} is damaged: {how}.", "Download or copy it again.")

    def signature(self) -> None:
        if self._size < 8 or self._take(4) != b"GGUF":
            raise DamagedError(
                f"{self._name} is not a GGUF file.",
                "Name a .gguf file; a web page or a Git LFS pointer may have been saved in its place.",
            )
        if (version := self._unpack(_U32)) not in (2, 3):
            raise DamagedError(
                f"{self._name} is GGUF version {version}; versions 2 and 3, little-endian, can be read.",
                "Get a file from a current converter.",
            )

    def count(self, what: str, *, each: int, most: int = MAX_HEADER_BYTES) -> int:
        """A count of things that take at least `each` bytes."""
        count = self._unpack(_U64)
        if count > most or count * each > self._size - self.position:
            raise self.damaged(f"it claims {count:,} {what}, in a file of {self._size:,} bytes")
        return count

    def text(self) -> str:
        length = self.count("bytes of text", each=1)
        self._keep(length)
        return self._take(length).decode(errors="replace")

    def value(self) -> Value:
        kind = self._unpack(_U32)
        return self._array() if kind == ValueType.ARRAY else self._scalar(kind)

    def tensor(self) -> Tensor:
        name = self.text()
        if (rank := self._unpack(_U32)) > 4:
            raise self.damaged(f"a tensor claims {rank:,} dimensions")
        shape = tuple(self._unpack(_U64) for _ in range(rank))
        if math.prod(shape) > 8 * self._size:  # no type packs a value into less than a bit
            raise self.damaged(f"it is cut short, at {self._size:,} bytes, too few for one of its tensors")
        return Tensor(name, shape, self._unpack(_U32), self._unpack(_U64))

    def _scalar(self, kind: int) -> Scalar:
        return self.text() if kind == ValueType.STRING else self._unpack(self._layout(kind))

    def _array(self) -> Value:
        kind = self._unpack(_U32)
        each = _U64.size if kind == ValueType.STRING else self._layout(kind).size
        length = self.count("array items", each=each)
        if length <= _SHORT_ARRAY:
            self._keep(length * 48)  # about what an item costs as an object
            return tuple(self._scalar(kind) for _ in range(length))
        if kind == ValueType.STRING:
            self._skip_texts(length)
        else:
            self._advance(length * each)
        return LongArray(length, kind == ValueType.STRING)

    def _skip_texts(self, count: int) -> None:
        """The hot loop: a vocabulary and its merges are nearly all of a header."""
        unpack = _U64.unpack_from
        while count:
            start = offset = self._reach(8)
            window, last = self._window, len(self._window) - 8
            while count and offset <= last:
                offset += 8 + unpack(window, offset)[0]
                count -= 1
            self._advance(offset - start)

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in LAYOUTS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return LAYOUTS[kind]

    def _unpack(self, layout: struct.Struct) -> int:
        value: int = layout.unpack(self._take(layout.size))[0]
        return value

    def _keep(self, count: int) -> None:
        self._kept += count
        if self._kept > _MAX_KEPT_BYTES:
            raise self.damaged(f"its metadata is over {format_bytes(_MAX_KEPT_BYTES)}")

    def _take(self, count: int) -> bytes:
        offset = self._reach(count)
        self._advance(count)
        return self._window[offset : offset + count]

    def _advance(self, count: int) -> None:
        self._require(count)
        self.position += count

    def _require(self, count: int) -> None:
        if self.position + count > self._size:
            raise self.damaged("its header runs past the end of the file")
        if self.position + count > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over {format_bytes(MAX_HEADER_BYTES)}")

    def _reach(self, count: int) -> int:
        """Bring the next `count` bytes into the window, and give their offset in it."""
        self._require(count)
        if self.position + count > self._window_start + len(self._window):
            self._stream.seek(self.position)
            self._window, self._window_start = self._stream.read(max(count, _CHUNK)), self.position
            if len(self._window) < count:
                raise IncompleteError(f"{self._name} ends inside its header.", "Download or copy it again.")
        return self.position - self._window_start
