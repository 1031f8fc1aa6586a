"""Models, as their sources describe them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from moorage.core.errors import Problem
from moorage.core.types.options import Options
from moorage.core.types.requests import Message
from moorage.core.types.settings import Adapter, ModelSettings

Capability = Literal["completion", "tools", "thinking", "insert", "vision", "embedding", "rerank"]
"""The things that a model may be able to do."""


class ModelDetails(Struct, frozen=True, kw_only=True):
    """What can be told of a model without loading it."""

    format: str
    family: str = ""
    parameters: int = 0
    quantization: str = ""
    context_length: int = 0
    embedding_length: int = 0
    capabilities: tuple[Capability, ...] = ()
    vocabulary: str = ""
    """A hash that is equal for models which can draft for each other, or empty. Added in 0.3."""
    prompts: dict[str, str] = {}
    """What its makers put before a text to embed, by input type. The empty name is the default's."""


class Model(Struct, frozen=True, kw_only=True):
    """A model on this machine. One with a fault among its `problems` is listed, and refuses to load."""

    name: str
    files: tuple[str, ...]
    """The weights: one path, or each shard in order."""
    digest: str
    """64 hex digits that stay the same until the model changes, and differ between models."""
    size_bytes: int
    modified: datetime
    details: ModelDetails
    projector: str | None = None
    adapters: tuple[str, ...] = ()
    draft: str | None = None
    """The file of a smaller model that proposes tokens for this one."""
    metadata_overrides: dict[str, dict[str, bool | int | float | str]] = {}
    """By the path of a file, metadata that the engine must use in place of the file's own."""
    template: str | None = None
    """A template kept beside the weights. `settings.template` wins over it."""
    system: str = ""
    messages: tuple[Message, ...] = ()
    """Turns that open every conversation."""
    options: Options = Options()
    license: str = ""
    problems: tuple[Problem, ...] = ()
    settings: ModelSettings = ModelSettings()
    """Core fills this in from the config."""
    stamps: tuple[str, ...] = ()
    """Core fills this in too. It differs once any file that the model is loaded from has changed."""
    adapter_stamps: tuple[str, ...] = ()
    """The same for each of `all_adapters`, which `stamps` leaves out. Added in 0.3."""

    @property
    def all_adapters(self) -> tuple[Adapter, ...]:
        """Its own, then the config's. A request's `lora` numbers them in this order. Added in 0.3."""
        return *(Adapter(path=path) for path in self.adapters), *self.settings.adapters


class Progress(Struct, frozen=True, kw_only=True):
    """A step of a long task. Steps with the same `digest`, or else the same `status`, share one bar."""

    status: str
    digest: str = ""
    completed: int = 0
    total: int = 0
    """In bytes; 0 where the step has no size."""
