"""A manifest lists a model's layers. Whoever wrote it, it is checked whole before any of it is used."""

import hashlib
import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from moorage.sdk import MIB, BadRequestError
from moorage.sdk.gguf import DamagedError

CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
LAYER_PREFIX = "application/vnd.ollama.image."
MAX_TEXT_BYTES = 4 * MIB
"""The most that a manifest, or a layer that is not weights, may hold."""

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
"""Matches a blob's digest."""

_GET_GGUF = "Get a GGUF of it from Hugging Face: `moorage pull hf.co/OWNER/REPO`."


class Layer(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """One part of a stored model, such as its weights or its template."""

    media_type: str
    digest: str
    size: Annotated[int, Meta(ge=0, le=2**62)]
    path: str | None = None
    """A file of the user's, used where it is and never deleted. The digest is then its fingerprint."""

    @staticmethod
    def of(kind: str, digest: str, size: int) -> "Layer":
        return Layer(media_type=LAYER_PREFIX + kind, digest=digest, size=size)

    @property
    def is_weights(self) -> bool:
        return self.kind in ("model", "projector", "adapter", "draft")

    @property
    def kind(self) -> str:
        return self.media_type.removeprefix(LAYER_PREFIX)


_RUNNERS = ("llamacpp", "", "ggml")
"""The best first. What is for `ggml`, Ollama's own engine, may need translating."""


class _List(Struct):
    manifests: list[msgspec.Raw]


class _Child(Struct):
    digest: str = ""
    runner: str = ""
    format: str = "gguf"
    config: object = None


class Manifest(Struct, frozen=True, kw_only=True, rename="camel"):
    """The layers of a stored model."""

    MEDIA_TYPE: ClassVar[str] = "application/vnd.docker.distribution.manifest.v2+json"
    ORIGIN: ClassVar[str] = "moorage.origin"
    """The annotation that says what a model was made from, so that the same work is never done twice."""

    schema_version: Literal[2] = 2
    media_type: str = MEDIA_TYPE
    config: Layer
    layers: tuple[Layer, ...] | None = None
    """Ollama writes null for a model that runs in its cloud."""
    annotations: dict[str, Any] = {}

    @classmethod
    def parse(cls, data: bytes, name: object) -> "Manifest":
        remedy = "Pull or create the model again; if that is where this came from, tell its publisher."
        try:
            manifest = msgspec.json.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedError(f"The manifest of {name} is damaged: {error}.", remedy) from error
        for layer in manifest.everything():
            if not DIGEST.fullmatch(layer.digest):
                cause = f"The manifest of {name} has {layer.digest!r:.100} for a digest"
                raise DamagedError(f"{cause}, which must be `sha256:` and 64 hex digits.", remedy)
        return manifest

    @staticmethod
    def choices(data: bytes, name: object) -> list[str | bytes]:
        """The manifests for llama.cpp in a manifest list, best first: each as its digest, or as its bytes.

        Anything but a list is its own only choice.
        """
        try:
            listed = msgspec.json.decode(data, type=_List).manifests
            children = [(msgspec.json.decode(raw, type=_Child), bytes(raw)) for raw in listed]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return [data]
        choices: list[str | bytes] = [
            inline if child.config or not DIGEST.fullmatch(child.digest) else child.digest
            for runner in _RUNNERS
            for child, inline in children
            if (child.runner, child.format) == (runner, "gguf")
        ]
        if not choices:
            raise BadRequestError(f"{name} is published only for other engines than llama.cpp.", _GET_GGUF)
        return choices

    def check_servable(self, name: object) -> None:
        if not self.of_kind("model"):
            why = "is in Ollama's own tensor format" if self.of_kind("tensor") else "runs in Ollama's cloud"
            raise BadRequestError(f"{name} has no GGUF weights: it probably {why}.", _GET_GGUF)

    def everything(self) -> list[Layer]:
        return [*(self.layers or ()), self.config]

    def of_kind(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.layers or () if layer.kind in kinds]


def digest_of(data: bytes) -> str:
    """The digest that a blob with these bytes has."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob_name(digest: str) -> str:
    """The name of the blob's file. Every path to a blob is made here, so that none can leave the store."""
    if not DIGEST.fullmatch(digest):
        raise BadRequestError(
            f"{digest!r:.100} is not a digest.", "Give `sha256:` and 64 lower-case hex digits."
        )
    return digest.replace(":", "-")
