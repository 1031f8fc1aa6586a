"""Writes what an `Editor` describes, a few megabytes at a time."""

import contextlib
import hashlib
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moorage.plugins.sources.translation.editor import Editor
from moorage.plugins.sources.translation.tensors import Extent
from moorage.sdk import MIB
from moorage.sdk.files import extend_sparsely
from moorage.sdk.gguf import DamagedError, ValueType

_ALIGNMENT = 32
_BLOCK = 4096
_CHUNK = 8 * MIB
TRANSLATED_KEY = "moorage.translated"
"""Keeps a file from being translated twice. Its value is only padding."""


def write_outline(editor: Editor, target: Path) -> None:
    """The header, and a hole where the weights would be."""
    with target.open("wb") as file:
        file.write(_header(editor))
        extend_sparsely(file, file.tell() + data_size(editor))


def write_whole(editor: Editor, target: Path, on_written: Callable[[int], None]) -> str:
    """Give the new file's digest."""
    header = _header(editor)
    digest = hashlib.sha256(header)
    with editor.path.open("rb") as source, target.open("wb") as file:
        file.write(header)
        for weight in editor.weights.values():
            for extent in weight.extents:
                for offset, data in _chunks(source, extent):
                    shared = 0 if extent.steps else _share(source, offset, file, len(data))
                    file.write(memoryview(data)[shared:])
                    digest.update(data)
                    on_written(len(data))
            file.write(padding := bytes(-weight.size % _ALIGNMENT))
            digest.update(padding)
    return f"sha256:{digest.hexdigest()}"


def data_size(editor: Editor) -> int:
    return sum(_aligned(weight.size) for weight in editor.weights.values())


def _chunks(source: BinaryIO, extent: Extent) -> Iterator[tuple[int, bytes]]:
    """Each with its offset in the source. Those that need no steps start at a block, after the first."""
    end, step = extent.offset + extent.size, max(_CHUNK // extent.unit, 1) * extent.unit
    second = extent.offset + (step if extent.steps else -extent.offset % _BLOCK or step)
    edges = [extent.offset, *range(second, end, step)]
    for start, stop in zip(edges, [*edges[1:], end], strict=True):
        source.seek(start)
        if len(data := source.read(stop - start)) < stop - start:
            raise DamagedError(f"{source.name} is damaged: it is cut short.", "Download or copy it again.")
        for convert in extent.steps:
            data = convert(data)
        yield start, data


def _share(source: BinaryIO, offset: int, file: BinaryIO, size: int) -> int:
    """Have the kernel copy whole blocks, which Btrfs, XFS and ZFS then share. Give how many bytes it did."""
    position, done = file.tell(), 0
    if offset % _BLOCK == position % _BLOCK == 0 and hasattr(os, "copy_file_range"):
        with contextlib.suppress(OSError):  # as between two disks; a real fault recurs in the plain write
            done = os.copy_file_range(source.fileno(), file.fileno(), size - size % _BLOCK, offset, position)
        file.seek(position + done)
    return done


def _header(editor: Editor) -> bytes:
    """It is padded so that most weights lie in a block as they do in the source, and can be shared."""
    entries = [
        _text(key) + (editor.read(*editor.spans[key]) if key in editor.spans else _value(value))
        for key, value in editor.values.items()
        if key != "general.alignment"
    ]
    tensors, offset, shifts = [], 0, Counter({0: 0})
    for name, weight in editor.weights.items():
        rank = len(weight.shape)
        tensors.append(_text(name) + struct.pack(f"<I{rank}QIQ", rank, *weight.shape, weight.type_id, offset))
        shifts[(weight.extents[0].offset - offset) % _BLOCK] += weight.size
        offset += _aligned(weight.size)

    def padded(count: int) -> bytes:
        start = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(entries) + 1)
        return b"".join([start, *entries, _text(TRANSLATED_KEY), _value(" " * count), *tensors])

    return padded((_aligned(shifts.most_common(1)[0][0]) - len(padded(0))) % _BLOCK)


def _value(value: Any) -> bytes:
    """With the types that the engine expects: unsigned alone, and signed in an array."""
    if isinstance(value, bytes):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.UINT8, len(value)) + value
    if isinstance(value, tuple):
        kind = _kind(value[0], ValueType.INT32)
        return struct.pack("<IIQ", ValueType.ARRAY, kind, len(value)) + b"".join(
            _item(kind, item) for item in value
        )
    kind = _kind(value, ValueType.UINT32)
    return struct.pack("<I", kind) + _item(kind, value)


def _kind(item: object, whole: int) -> int:
    return {bool: ValueType.BOOL, int: whole, float: ValueType.FLOAT32}.get(type(item), ValueType.STRING)


def _item(kind: int, item: Any) -> bytes:
    return _text(item) if kind == ValueType.STRING else ValueType(kind).layout.pack(item)


def _text(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
