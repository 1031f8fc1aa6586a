"""From a manifest and its blobs to a `Model`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from moorage.sdk import Message, Model, MoorageError, NotFoundError, Problem
from moorage.sdk.gguf import DamagedError, summarize
from moorage.sdk.gguf._models import without_projector
from moorage.sdk.store._manifest import MAX_TEXT_BYTES, Layer, Manifest, blob_name
from moorage.sdk.store._modelfile import read_options

_T = TypeVar("_T")


class StoredMessage(Struct):
    """A message, as the `messages` layer and /api/create spell it."""

    role: Literal["system", "user", "assistant"]
    content: str = ""

    def message(self) -> Message:
        return Message(role=self.role, content=(self.content,))


class _Config(Struct):
    renderer: str = ""


def layer_path(blobs: Path, layer: Layer) -> Path:
    return Path(layer.path) if layer.path else blobs / blob_name(layer.digest)


def read_model(
    name: str, manifest: Manifest, blobs: Path, home: str | None, describe: Callable[..., Model]
) -> Model:
    """Raise `MoorageError` if a layer is missing, damaged or changed."""
    manifest.check_servable(name)
    layers = _Layers(name, manifest, blobs, home)
    weights = layers.files("model")
    # A renderer is code inside Ollama, and leaves a placeholder in the template layer.
    renderer = layers.decode(manifest.config, _Config).renderer
    template = None if renderer else layers.text("template") or layers.text("prompt") or None
    draft, notices = layers.files("draft"), []
    try:
        projector = next(iter(layers.files("projector")), None)
    except MoorageError as error:
        projector, notices = None, [without_projector(error)]
    model = describe(name, weights, projector=projector, template=template, renderer=renderer)

    parameters = [layers.decode(layer, dict[str, Any]) for layer in manifest.of_kind("params")]
    options, unused = read_options({key: value for table in parameters for key, value in table.items()})
    notices[:0] = [_unused(name, key, why) for key, why in unused.items() if key != "num_keep"]
    turns = [
        turn for layer in manifest.of_kind("messages") for turn in layers.decode(layer, list[StoredMessage])
    ]
    return structs.replace(
        model,
        size_bytes=sum(layer.size for layer in manifest.everything()),
        adapters=tuple(map(str, layers.files("adapter"))),
        draft=str(draft[0]) if draft else None,
        system=layers.text("system"),
        messages=tuple(turn.message() for turn in turns),
        options=options,
        license=layers.text("license"),
        problems=(*model.problems, *notices),
    )


class _Layers:
    def __init__(self, name: str, manifest: Manifest, blobs: Path, home: str | None) -> None:
        self._name, self._manifest, self._blobs, self._home = name, manifest, blobs, home

    def files(self, kind: str) -> list[Path]:
        return [self._file(layer) for layer in self._manifest.of_kind(kind)]

    def text(self, kind: str) -> str:
        return "\n".join(self._read(layer) for layer in self._manifest.of_kind(kind))

    def decode(self, layer: Layer, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(self._read(layer), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._damaged(layer, str(error)) from error

    def _read(self, layer: Layer) -> str:
        if layer.size > MAX_TEXT_BYTES:
            raise self._damaged(layer, f"it holds {layer.size:,} bytes")
        return self._file(layer).read_bytes().decode(errors="replace")

    def _file(self, layer: Layer) -> Path:
        path = layer_path(self._blobs, layer)
        if not path.is_file():
            remedy = "Put it back, or create the model again." if layer.path else "Pull or create it again."
            raise NotFoundError(
                f"{self._name} needs the file {path}, which has been moved or deleted.", remedy
            )
        if layer.path and f"sha256:{summarize(path, self._home).fingerprint}" != layer.digest:
            raise DamagedError(f"{path} has changed since {self._name} was made from it.", "Create it again.")
        if (size := path.stat().st_size) != layer.size:
            raise self._damaged(layer, f"it holds {size:,} bytes, not {layer.size:,}")
        return path

    def _damaged(self, layer: Layer, how: str) -> DamagedError:
        path = layer_path(self._blobs, layer)
        return DamagedError(f"{path}, a part of {self._name}, is damaged: {how}.", "Pull or create it again.")


def _unused(name: str, parameter: str, why: str) -> Problem:
    return Problem(
        code="parameter_unused",
        message=f'The parameter "{parameter}" of {name} is not used: {why}.',
        remedy=f"To be rid of this notice, make a model FROM {name} with `moorage create`.",
        severity="notice",
    )
