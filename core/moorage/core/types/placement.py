"""Where a model goes: what is asked for, what the engine is told, and what was measured."""

from collections.abc import Callable

from msgspec import Struct

from moorage.core.types.hardware import CPU, Kernel
from moorage.core.types.settings import CacheType, ModelSettings


class Shape(Struct, frozen=True, kw_only=True):
    """What a planner must know of a model, as its engine sees it."""

    layers: int
    """The parts that can be placed apart, the output layer included. 1 for a model that moves whole."""
    trained_context: int = 0
    """0 for a model that reads no tokens, such as one for speech."""
    has_experts: bool = False
    has_projector: bool = False
    has_kv_cache: bool = True
    has_mtp: bool = False
    """Whether it has a head for multi-token prediction that is worth loading where memory allows."""


class Demand(Struct, frozen=True, kw_only=True):
    """A model to be planned."""

    model: str
    shape: Shape
    settings: ModelSettings
    """The config, with the request's options filled in where the config is silent."""
    context: int
    min_context: int
    """How far the context may shrink to keep every layer on GPUs. Equal to `context` if it was asked for."""


class Share(Struct, frozen=True):
    """How many of a model's layers one GPU holds."""

    device: str
    layers: int


class Layout(Struct, frozen=True, kw_only=True):
    """All that an engine is told about where and how large to load a model."""

    gpus: tuple[Share, ...] = ()
    """The model's last layers, in order, so the last share has the output layer. The CPU has the rest."""
    context: int
    parallel: int = 1
    kv_cache: CacheType = "f16"
    threads: int = 1
    batch: int | None = None
    cpu_experts: int = 0
    """How many of the first layers keep their experts in host RAM."""
    projector: str | None = None
    """The device of the vision projector; None leaves vision out."""
    mtp: bool = False
    """Whether the head for multi-token prediction is loaded, to draft with."""

    @property
    def device_ids(self) -> tuple[str, ...]:
        """Every device in use but the CPU."""
        named = [*(share.device for share in self.gpus), self.projector or CPU]
        return tuple(device for device in dict.fromkeys(named) if device != CPU)


class DeviceUse(Struct, frozen=True, kw_only=True):
    """What a model holds on one device."""

    id: str
    backend: str = ""
    """Core fills this in."""
    layers: int = 0
    weights_bytes: int = 0
    kv_bytes: int = 0
    compute_bytes: int = 0
    other_bytes: int = 0
    """What was measured from outside a program, and cannot be told apart."""

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes + self.other_bytes


class Prediction(Struct, frozen=True):
    """A layout's speed, with no speculation and nothing else running."""

    tokens_per_second: float
    """Of one reply, in a short context."""
    prompt_tokens_per_second: float
    """Over a prompt of 512 tokens."""
    advice: str = ""
    """What else would be much quicker, such as another quantisation."""


class Alternative(Struct, frozen=True, kw_only=True):
    """A change of config keys, and how many layers a dry run then put on GPUs."""

    change: dict[str, int | str | bool]
    gpu_layers: int
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None


class Placement(Struct, frozen=True, kw_only=True):
    """Memory per device, as the engine counted it in a dry run or after a load."""

    layers: int
    gpu_layers: int
    context: int
    devices: tuple[DeviceUse, ...]
    reasons: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    cpu_experts: int = 0
    estimated: bool = False
    """True where the engine could not count, and the sizes come from elsewhere."""
    unmeasured: bool = False
    """True where nothing is known, as of a model on another machine."""
    tokens_per_second: float | None = None
    """This and the next two are a `Prediction`, not a measurement. None where there is none."""
    prompt_tokens_per_second: float | None = None
    advice: str = ""
    kernels: tuple[Kernel, ...] = ()
    """For each kind of work that the model gives the CPU."""
    member: str = ""
    """In a reply from a pool: the address of the member that ran it. Added in 0.3."""

    @property
    def bytes_by_device(self) -> dict[str, int]:
        return {use.id: use.total_bytes for use in self.devices}

    @property
    def total_bytes(self) -> int:
        return sum(use.total_bytes for use in self.devices)

    @property
    def gpu_bytes(self) -> int:
        return sum(use.total_bytes for use in self.devices if use.id != CPU)


UNMEASURED = Placement(layers=0, gpu_layers=0, context=0, devices=(), unmeasured=True)
"""The placement of a model of which nothing is known."""


class Plan(Struct, frozen=True, kw_only=True):
    """The best layout that a planner found, which is worth showing even when it does not fit."""

    layout: Layout
    placement: Placement
    fits: bool
    """Whether the model can load this way under its policy."""
    backend: str = ""
    """Core fills this in."""


Measure = Callable[[Layout], Placement]
"""A dry run of a layout. It allocates nothing, and takes up to a few tenths of a second."""

Predict = Callable[[Layout], Prediction | None]
"""A layout's speed, if the engine can tell. The first call for a device may take a second or two."""
