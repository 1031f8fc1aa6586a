"""From a `Model` to a manifest in the store."""

import contextlib
from pathlib import Path

import msgspec

from moorage.sdk import BadRequestError, Model, MoorageError, format_bytes
from moorage.sdk.gguf import summarize
from moorage.sdk.store._manifest import CONFIG_TYPE, DIGEST, LAYER_PREFIX, MAX_TEXT_BYTES, Layer, Manifest
from moorage.sdk.store._names import Name
from moorage.sdk.store._reader import read_manifest
from moorage.sdk.store._store import Workspace

ORIGIN = "moorage.origin"
"""The annotation that says what a model was made from, so that the same work is never done twice."""


def save(work: Workspace, name: Name, model: Model, origin: str = "", *, local: bool = False) -> None:
    """Store `model` as `name`. Blobs are shared or taken in, and the user's own files used in place."""
    layers = weight_layers(work, model)
    layers += [_text_layer(work, LAYER_PREFIX + kind, data) for kind, data in _texts(model).items() if data]
    manifest = Manifest(
        config=_text_layer(work, CONFIG_TYPE, _config(model)),
        layers=tuple(layers),
        annotations={ORIGIN: origin} if origin else {},
    )
    work.store.commit(name, msgspec.json.encode(manifest), local=local)


def weight_layers(work: Workspace, model: Model) -> list[Layer]:
    files = {
        "model": model.files,
        "projector": [model.projector],
        "adapter": model.adapters,
        "draft": [model.draft],
    }
    return [_file_layer(work, kind, Path(path)) for kind, paths in files.items() for path in paths if path]


def made_from(work: Workspace, origin: str) -> Model | None:
    """A sound model of the store that has this origin, under whatever name."""
    for name, path in work.store.entries():
        with contextlib.suppress(OSError, MoorageError):
            if Manifest.parse(read_manifest(path), name).annotations.get(ORIGIN) == origin:
                model = work.store.find(name)
                if model and not any(
                    p.severity == "fault" or p.code == "vision_unavailable" for p in model.problems
                ):
                    return model
    return None


def _file_layer(work: Workspace, kind: str, path: Path) -> Layer:
    media_type, size = LAYER_PREFIX + kind, path.stat().st_size
    # A link to a blob counts as that blob, which could otherwise be freed from under it.
    if (digest := _blob_digest(path) or _blob_digest(path.resolve())) is None:
        fingerprint = summarize(path, work.store.home).fingerprint
        return Layer(media_type=media_type, digest=f"sha256:{fingerprint}", size=size, path=str(path))
    work.keep(digest)
    if not work.owns(digest, size):
        work.link_in(path, digest)
    return Layer(media_type=media_type, digest=digest, size=size)


def _blob_digest(path: Path) -> str | None:
    """Ollama's store and Hugging Face's cache both name a file by its hash, in a folder `blobs`."""
    digest = f"sha256:{path.name.removeprefix('sha256-')}"
    return digest if path.parent.name == "blobs" and DIGEST.fullmatch(digest) else None


def _text_layer(work: Workspace, media_type: str, data: bytes) -> Layer:
    if len(data) > MAX_TEXT_BYTES:
        kind = media_type.removeprefix(LAYER_PREFIX)
        raise BadRequestError(f"The model's {kind} is over {format_bytes(MAX_TEXT_BYTES)}.", "Shorten it.")
    return Layer(media_type=media_type, digest=work.add(data), size=len(data))


def _texts(model: Model) -> dict[str, bytes]:
    turns = [{"role": message.role, "content": message.text} for message in model.messages]
    parameters = msgspec.to_builtins(model.options)
    return {
        "template": (model.template or "").encode(),
        "system": model.system.encode(),
        "license": model.license.encode(),
        "params": msgspec.json.encode(parameters) if parameters else b"",
        "messages": msgspec.json.encode(turns) if turns else b"",
    }


def _config(model: Model) -> bytes:
    """Moorage reads these facts from the weights; other readers of the layout look for them here."""
    details = model.details
    return msgspec.json.encode(
        {
            "model_format": details.format,
            "model_family": details.family,
            "model_families": [details.family],
            "file_type": details.quantization,
        }
    )
