"""A GGUF file to be, described as changes to one that exists."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moorage.plugins.sources.translation.tensors import MXFP4, Extent, Weight
from moorage.sdk.gguf import TENSOR_TYPES, Header, LongArray, Scalar, ValueType

_ABSOLUTE = ("general.", "tokenizer.", "clip.", "split.")
_FIRST_MXFP4 = 4  # Ollama's own number for the type, before ggml had one
_LONGEST_OVERRIDE = 127


class Editor:
    """Keys are named without the architecture's prefix. What is missing raises `KeyError`."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self._header = path, header
        self.values: dict[str, Any] = dict(header.metadata)
        self.spans = dict(header.spans)
        """Where the source has each value that is unchanged, to be copied with its exact type."""
        self.weights = _weights(header)

    @property
    def architecture(self) -> str:
        return str(self.values["general.architecture"])

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self.values

    def __getitem__(self, key: str) -> Any:
        """A long array is read from the file now. Its texts stay bytes, as they need not be UTF-8."""
        if isinstance(value := self.values[self._full(key)], LongArray):
            self.values[self._full(key)] = value = _items(self.read(*self.spans[self._full(key)]))
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self or self[key] != value:
            self.values[self._full(key)] = value
            self.spans.pop(self._full(key), None)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is that method

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """Set those of these keys that are missing, unless to None."""
        for key, value in defaults.items():
            if key not in self and value is not None:
                self[key] = value

    def copy(self, names: Mapping[str, str]) -> None:
        """Give keys a second name, if they have the first and lack the second."""
        self.fill({new: self.get(old) for old, new in names.items()})

    def drop(self, *keys: str) -> None:
        for key in map(self._full, keys):
            self.values.pop(key, None)
            self.spans.pop(key, None)

    def set_architecture(self, name: str) -> None:
        old = re.compile(rf"^{re.escape(self.architecture)}(?=\.)")
        self.values = {old.sub(name, key): value for key, value in self.values.items()}
        self.spans = {old.sub(name, key): span for key, span in self.spans.items()}
        self["general.architecture"] = name

    def rename(self, patterns: Mapping[str, str]) -> None:
        """Rename tensors, by each regular expression in turn."""
        for pattern, replacement in patterns.items():
            self.weights = {re.sub(pattern, replacement, name): w for name, w in self.weights.items()}

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.weights if re.search(pattern, name)]

    def take(self, pattern: str) -> dict[str, Weight]:
        """Remove the tensors whose names match."""
        return {name: self.weights.pop(name) for name in self.named(pattern)}

    def dimension(self, pattern: str, axis: int) -> int | None:
        """Of the first tensor whose name matches."""
        return next((self.weights[name].shape[axis] for name in self.named(pattern)), None)

    def read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def overrides(self) -> dict[str, Scalar] | None:
        """The changes, if the engine can be told them as it loads the source. None if it takes a new file."""
        before = self._header.metadata
        changed = {key: value for key, value in self.values.items() if key not in self.spans}
        is_enough = (
            self.architecture == self._header.architecture
            and before.keys() <= self.values.keys()
            and self.weights == _weights(self._header)
            and all(
                isinstance(v, Scalar) and isinstance(before.get(k, v), Scalar) for k, v in changed.items()
            )
            and all(len(str(value).encode()) <= _LONGEST_OVERRIDE for value in changed.values())
        )
        return changed if is_enough else None

    def _full(self, key: str) -> str:
        return key if key.startswith(_ABSOLUTE) else f"{self.architecture}.{key}"


def _weights(header: Header) -> dict[str, Weight]:
    weights = {}
    for tensor in header.tensors:
        is_early = tensor.type_id == _FIRST_MXFP4
        weight = Weight(tensor.shape, MXFP4 if is_early else tensor.type_id, ())
        size = weight.size if weight.type_id in TENSOR_TYPES else 0
        weight = weight._replace(extents=(Extent(header.data_offset + tensor.offset, size),))
        weights[tensor.name] = weight.with_ggml_nibbles() if is_early else weight
    return weights


def _items(data: bytes) -> tuple[Any, ...]:
    tag, kind, count = struct.unpack_from("<IIQ", data)
    assert tag == ValueType.ARRAY
    if kind != ValueType.STRING:
        return struct.unpack_from(f"<{count}{ValueType(kind).layout.format[1]}", data, 16)
    texts, offset = [], 16
    for _ in range(count):
        end = offset + 8 + int.from_bytes(data[offset : offset + 8], "little")
        texts.append(data[offset + 8 : end])
        offset = end
    return tuple(texts)
