"""What the server is doing: a snapshot to show, and events to observe."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, structs

from moorage.core.errors import Problem
from moorage.core.types.events import Usage
from moorage.core.types.hardware import Device
from moorage.core.types.models import ModelDetails
from moorage.core.types.placement import Placement
from moorage.core.types.requests import Caller


class LoadedStatus(Struct, frozen=True, kw_only=True):
    """A loaded model, in a `Status`. Names that share their weights have one each, and the same placement."""

    name: str
    digest: str
    details: ModelDetails
    pid: int
    placement: Placement
    """As read back from the engine."""
    expires_at: datetime | None
    """None for a model that stays for ever."""
    running: int
    waiting: int
    kv_cache_tokens: int = 0
    """How much of its context the running replies hold. Cached prefixes and background work do not count."""
    paused: int = 0
    """How many of `running` wait inside the engine, for room or their turn. Background work is left out."""
    shared_with: tuple[str, ...] = ()
    """The names listed before it that have the same weights. The placement, `kv_cache_tokens` and `paused`
    are those of them all, so add them up only where this is empty."""


class LoadingStatus(Struct, frozen=True, kw_only=True):
    """A model that is being loaded, in a `Status`."""

    name: str
    stage: Literal["loading", "evicting", "starting"]
    """`evicting`: it waits for other models to leave. `starting`: for another program to become ready."""
    seconds: float
    waiting: int


class RequestStatus(Struct, frozen=True, kw_only=True):
    """A request that is waiting or running, in a `Status`."""

    id: str
    model: str
    key: str
    client: str
    running: bool
    """False while it waits for its model or a slot."""
    seconds: float
    priority: int = 0


class RecentWarning(Struct, frozen=True, kw_only=True):
    """Kept because many clients drop the warnings in a reply."""

    model: str
    key: str
    client: str
    code: str
    message: str
    count: int
    last_seen: datetime


class KeyUsage(Struct, frozen=True, kw_only=True):
    """What one API key has used."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Status(Struct, frozen=True, kw_only=True):
    """A snapshot of what the server is doing."""

    devices: tuple[Device, ...] = ()
    """As they were last looked at, which was before the latest load."""
    models: tuple[LoadedStatus, ...] = ()
    loading: tuple[LoadingStatus, ...] = ()
    requests: tuple[RequestStatus, ...] = ()
    warnings: tuple[RecentWarning, ...] = ()
    usage: dict[str, KeyUsage] = {}
    """By the name of the API key, since the server started."""
    problems: tuple[Problem, ...] = ()
    """Of the machine, the plugins, the settings and the loaded models. Any fault means degraded."""
    tokens_per_second: float = 0
    """Generated over the last few seconds, by all models together."""
    log_lines_dropped: int = 0
    """Since the server started, because its log was closed, full or not being read."""

    def visible_to(self, caller: Caller) -> "Status":
        """Less the models, requests, warnings and usage that are not the caller's to see."""
        return structs.replace(
            self,
            models=tuple(
                structs.replace(model, shared_with=tuple(filter(caller.may_use, model.shared_with)))
                for model in self.models
                if caller.may_use(model.name)
            ),
            loading=tuple(model for model in self.loading if caller.may_use(model.name)),
            requests=tuple(request for request in self.requests if caller.may_see_key(request.key)),
            warnings=tuple(warning for warning in self.warnings if caller.may_see_key(warning.key)),
            usage={key: usage for key, usage in self.usage.items() if caller.may_see_key(key)},
        )


class _Traced(Struct, frozen=True, kw_only=True):
    """Work that has just ended, with the request that it was done for."""

    request_id: str = ""
    traceparent: str = ""
    started_at: datetime | None = None


class RequestEnded(_Traced, frozen=True, kw_only=True, tag="request_ended"):
    """Observed when a request has ended, however it ended."""

    model: str
    """Empty where no such model exists, so that clients cannot invent labels."""
    kind: str
    key: str
    outcome: str
    """`ok`, `cancelled`, or the error's code."""
    usage: Usage
    first_token_seconds: float | None = None


class ModelLoaded(_Traced, frozen=True, kw_only=True, tag="model_loaded"):
    """Observed when a model has been loaded. The cause is `shared` if its weights were loaded already."""

    model: str
    cause: str
    placement: Placement
    seconds: float


class ContextResized(_Traced, frozen=True, kw_only=True, tag="context_resized"):
    """Observed when a loaded model's context has been rebuilt at another size."""

    model: str
    cause: str
    placement: Placement


class ModelUnloaded(Struct, frozen=True, kw_only=True, tag="model_unloaded"):
    """Observed when a model has been unloaded, or has crashed."""

    model: str
    cause: str


Observation = RequestEnded | ModelLoaded | ContextResized | ModelUnloaded
"""What `moorage_observe` is told. Later versions may add kinds, so ignore those that you do not know.

Causes are single words, fit for a metric's label.
"""
