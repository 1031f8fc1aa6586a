"""A model is its files: when one of them is replaced or written, the model is another."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from stat import S_ISREG
from typing import Any

from msgspec import inspect as types
from msgspec import structs

from moorage.core.files import check_not_exhausted
from moorage.core.types.models import Model
from moorage.core.types.units import MIB

_HASHED_BYTES = 16 * MIB
"""A file this small is judged by its content, so that a deployment which writes it again costs no load."""


def stamped(model: Model, plugin_tables: Iterable[type]) -> Model:
    """With the stamps of its own files, and of each `FilePath` among the keys that plugins add to it."""
    extra = model.settings.extra
    named = (path for table in plugin_tables for path in _paths(extra, _type_info(table))) if extra else ()
    stamps = [*map(_stamp, model.files), _stamp(model.projector), _stamp(model.draft), *map(_stamp, named)]
    if not (model.files and os.path.isfile(model.files[0])):  # noqa: PTH113 - only its source can tell then
        stamps += model.name, model.digest
    adapters = tuple(_with_contents(adapter.path) for adapter in model.all_adapters)
    return structs.replace(model, stamps=tuple(stamps), adapter_stamps=adapters)


def _with_contents(path: str) -> str:
    """A folder's own stamp stays when a file in it is written again."""
    with suppress(OSError):
        return " ".join(_stamp(str(file)) for file in sorted(Path(path).iterdir()) if file.is_file())
    return _stamp(path)


def _stamp(path: str | None) -> str:
    """The time of the inode's last change is left out, since a new hard link moves that too."""
    if not path:
        return ""
    try:
        stat = os.stat(path)  # noqa: PTH116 - every request does this, and a Path costs more than the call
        stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"
        return _hash(path, stamp) if S_ISREG(stat.st_mode) and stat.st_size <= _HASHED_BYTES else stamp
    except OSError as error:
        check_not_exhausted(error)
        return ascii(path)  # the load says what is wrong with it


@lru_cache(maxsize=1024)
def _hash(path: str, _stamp: str) -> str:
    """Of its place too, so that two files are two models whatever their size."""
    return hashlib.sha256(bytes(Path(path).resolve()) + Path(path).read_bytes()).hexdigest()


_type_info: Any = cache(types.type_info)


def _paths(value: object, kind: types.Type) -> Iterator[str]:
    match kind, value:
        case types.Metadata(extra={"unit": "path"}), str(path):
            yield path
        case types.Metadata(), _:
            yield from _paths(value, kind.type)
        case types.UnionType(), _:
            yield from (path for member in kind.types for path in _paths(value, member))
        case types.StructType(), dict(table):
            yield from (path for f in kind.fields for path in _paths(table.get(f.encode_name), f.type))
        case types.DictType(), dict(table):
            yield from (path for item in table.values() for path in _paths(item, kind.value_type))
        case types.CollectionType(), [*items]:
            yield from (path for item in items for path in _paths(item, kind.item_type))
