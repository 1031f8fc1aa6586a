"""The files of a checkpoint, and the tensors in them. Every size is checked before it is believed."""

import math
import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from moorage.sdk import MIB
from moorage.sdk.gguf import DamagedError

_T = TypeVar("_T")
_Size = Annotated[int, Meta(ge=0)]

MAX_JSON_BYTES = 64 * MIB
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_WEIGHTS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")
_NOTES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|modules)\.json|chat_template\.jinja"
    r"|config_sentence_transformers\.json|[0-9]+_Pooling/config\.json"
)


def is_needed(name: str) -> bool:
    """Whether an import reads the file with this path, from the checkpoint's folder."""
    return bool(_WEIGHTS.fullmatch(name) or _NOTES.fullmatch(name))


class Stored(Struct, frozen=True):
    """Where a tensor's values lie."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class Checkpoint(Struct, frozen=True):
    name: str
    files: dict[str, str]
    """The path of each file, by its name in the checkpoint."""

    def damaged(self, file: str, how: str) -> DamagedError:
        return DamagedError(
            f"{file} of {self.name} cannot be imported: {how}.", "Get a GGUF of the model instead."
        )

    def read(self, file: str) -> bytes:
        if file not in self.files:
            raise self.damaged(file, "there is no such file")
        if Path(self.files[file]).stat().st_size > MAX_JSON_BYTES:
            raise self.damaged(file, "it is too large")
        return Path(self.files[file]).read_bytes().removeprefix(b"\xef\xbb\xbf")

    def decode(self, file: str, kind: type[_T], default: _T | None = None) -> _T:
        """A JSON file, or `default` if it is absent."""
        if file not in self.files and default is not None:
            return default
        return self._decode(file, self.read(file), kind)

    def tensors(self) -> dict[str, Stored]:
        weights = sorted(filter(_WEIGHTS.fullmatch, self.files))
        if not weights:
            raise self.damaged("model.safetensors", "there is no such file")
        # A whole file beside shards is the same model twice.
        weights = ["model.safetensors"] if "model.safetensors" in weights else weights
        return {name: stored for file in weights for name, stored in self.tensors_in(file).items()}

    def tensors_in(self, file: str) -> dict[str, Stored]:
        path = Path(self.files[file])
        size = path.stat().st_size
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > min(size - 8, MAX_JSON_BYTES):
                raise self.damaged(file, "it is cut short, or is no safetensors file (a Git LFS pointer?)")
            entries = self._decode(file, stream.read(length), dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        found = {}
        for name, raw in entries.items():
            entry = self._decode(file, bytes(raw), _Entry)
            start, end = (8 + length + offset for offset in entry.data_offsets)
            expected = math.prod(entry.shape) * _VALUE_BYTES.get(entry.dtype, 0)
            if not start <= end <= size or (entry.dtype in _VALUE_BYTES and end - start != expected):
                raise self.damaged(file, f"its tensor {name!r:.100} does not lie where it says")
            found[name] = Stored(path, start, entry.dtype, entry.shape)
        return found

    def _decode(self, file: str, data: bytes, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.damaged(file, str(error)) from error
