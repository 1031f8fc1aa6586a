"""What the server asks of a runner, and what comes back."""

from typing import Literal

from msgspec import Raw, Struct

from moorage.core.errors import Failed
from moorage.core.logits import PluginTables
from moorage.core.types.events import Embeddings, Event, Finished, Scores, Tokens, Warned
from moorage.core.types.models import Model
from moorage.core.types.placement import Placement
from moorage.core.types.requests import (
    CountTokensRequest,
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    RerankRequest,
    TokenizeRequest,
)

LOAD = 0
"""The number under which a runner answers for its load, and later speaks of its own needs."""
FIRST_NAME = 0
"""The number of the name that a runner was loaded for. Each task comes with that of its own name."""


class Generate(Struct, frozen=True, tag=True):
    request: GenerateRequest
    scope: str
    max_context: int
    may_refuse: bool = True
    """Whether the runner may answer `Outgrown`, rather than cut or refuse a prompt that is too long."""
    processors: PluginTables = {}
    priority: int = 0


class Encode(Struct, frozen=True, tag=True):
    request: EmbedRequest | RerankRequest
    priority: int


class PluginTask(Struct, frozen=True, tag=True):
    """A request of a plugin's own kind, whose type only that plugin knows."""

    kind: str
    request: Raw


class AddName(Struct, frozen=True, tag=True):
    """Serve `model` too, with its own chat format and adapters, under the number `name`."""

    name: int
    model: Model


class RemoveName(Struct, frozen=True, tag=True):
    name: int


class DryRun(Struct, frozen=True, tag=True):
    context: int


class Resize(Struct, frozen=True, tag=True):
    context: int


class Answered(Struct, frozen=True, tag=True):
    """The server has done what it could about the runner's own `Outgrown`."""


class MovePrefixes(Struct, frozen=True, tag=True):
    direction: Literal["save", "restore"]
    memory: str | None
    folder: str


class LimitCache(Struct, frozen=True, tag=True):
    size: int


class Cancel(Struct, frozen=True, tag=True):
    pass


TokenizerTask = CountTokensRequest | TokenizeRequest | DetokenizeRequest
Chore = AddName | RemoveName | DryRun | Resize | Answered | MovePrefixes | LimitCache
NamedTask = Generate | Encode | PluginTask | TokenizerTask
Task = NamedTask | Chore


class Measured(Struct, frozen=True, tag=True):
    placement: Placement
    warnings: tuple[Warned, ...] = ()
    resizes_live: bool = False
    saves_prefixes: bool = False
    swaps_adapters: bool = False
    tokens_per_second: float = 0
    generates: bool = False
    background_slots: int = 0


class PluginResult(Struct, frozen=True, tag=True):
    result: Raw


class Cached(Struct, frozen=True, tag=True):
    """The host RAM that the cached prefixes now take."""

    size: int


class Occupancy(Struct, frozen=True, tag=True):
    """As `LoadedModel.occupancy` gives it."""

    kv_cache_tokens: int = 0
    paused: int = 0


class Outgrown(Struct, frozen=True, tag=True):
    """A prompt with room for its reply, or else the running replies, need this much context."""

    context: int


Outcome = Finished | Failed | Embeddings | Scores | Measured | Outgrown | Tokens | PluginResult
"""Exactly one ends each task that is not cancelled."""

Report = Event | Outcome | Cached | Occupancy
Batch = list[tuple[int, Report]]
"""Reports by task number. An empty batch is a heartbeat: the runner is idle, or making progress."""
