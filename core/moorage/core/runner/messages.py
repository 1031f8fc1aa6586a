"""What the server asks of a runner, and what comes back."""

from msgspec import Struct

from moorage.core.errors import Failed
from moorage.core.types.events import Embeddings, Event, Finished, Scores
from moorage.core.types.hardware import Backend, Device
from moorage.core.types.models import Model
from moorage.core.types.placement import Layout, Placement
from moorage.core.types.requests import EmbedRequest, GenerateRequest, RerankRequest

LOAD = 0
"""The number under which a runner answers for its load."""


class Order(Struct, frozen=True, kw_only=True):
    model: Model
    backend: Backend
    devices: tuple[Device, ...]
    layout: Layout


class Generate(Struct, frozen=True, tag=True):
    request: GenerateRequest
    scope: str
    max_context: int
    """Above the present context, it lets the runner answer `Outgrown` instead of cutting or refusing."""


class CountTokens(Struct, frozen=True, tag=True):
    request: GenerateRequest


class Tokenize(Struct, frozen=True, tag=True):
    text: str


class Detokenize(Struct, frozen=True, tag=True):
    tokens: tuple[int, ...]


class DryRun(Struct, frozen=True, tag=True):
    context: int


class Resize(Struct, frozen=True, tag=True):
    context: int


class Cancel(Struct, frozen=True, tag=True):
    pass


Task = Generate | EmbedRequest | RerankRequest | CountTokens | Tokenize | Detokenize | DryRun | Resize


class Measured(Struct, frozen=True, tag=True):
    placement: Placement


class Outgrown(Struct, frozen=True, tag=True):
    """The prompt, with room for a reply, needs this much context."""

    context: int


class Counted(Struct, frozen=True, tag=True):
    tokens: int


class Tokenized(Struct, frozen=True, tag=True):
    tokens: list[int]


class Detokenized(Struct, frozen=True, tag=True):
    text: str


Outcome = Finished | Failed | Embeddings | Scores | Measured | Outgrown | Counted | Tokenized | Detokenized
"""Exactly one ends each task that is not cancelled."""

Report = Event | Outcome
Batch = list[tuple[int, Report]]
"""Reports by task number. An empty batch is a pulse: the runner is idle, or getting on with its work."""
