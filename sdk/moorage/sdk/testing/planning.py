"""A model on paper and devices on paper, for testing a planner with no engine."""

from collections.abc import Sequence

from moorage.core.placement.plans import validate_plan
from moorage.sdk import (
    CPU,
    GIB,
    Demand,
    Device,
    DeviceUse,
    Layout,
    ModelSettings,
    Placement,
    Plan,
    Policy,
    Shape,
)

__all__ = ["demand", "devices", "fault", "measure"]

LAYERS = 10
LAYER_BYTES = GIB
_KV_BYTES = 1024
"""For each token of the context, in each layer."""


def demand(placement: Policy = "auto") -> Demand:
    """A model of ten layers of 1 GiB each."""
    shape = Shape(layers=LAYERS, trained_context=32768)
    settings = ModelSettings(placement=placement)
    return Demand(model="paper", shape=shape, settings=settings, context=8192, min_context=4096)


def devices(*gpu_gib: float, ram_gib: float = 64) -> list[Device]:
    """The CPU, and a GPU (`gpu:0`, `gpu:1`, ...) with each of these amounts free."""
    ram = int(ram_gib * GIB)
    found = [Device(id=CPU, name="Paper CPU", kind="cpu", total_bytes=ram, free_bytes=ram, threads=4)]
    for index, size in enumerate(int(gib * GIB) for gib in gpu_gib):
        found.append(
            Device(id=f"gpu:{index}", name="Paper GPU", kind="discrete", total_bytes=size, free_bytes=size)
        )
    return found


def measure(layout: Layout) -> Placement:
    """The dry run of that model."""
    layers = {share.device: share.layers for share in layout.gpus}
    on_gpus = sum(layers.values())
    if on_gpus > LAYERS:
        raise ValueError(f"The layout places {on_gpus} layers, and the model has {LAYERS}.")
    uses = tuple(
        DeviceUse(id=device, layers=n, weights_bytes=n * LAYER_BYTES, kv_bytes=n * layout.context * _KV_BYTES)
        for device, n in {CPU: LAYERS - on_gpus, **layers}.items()
    )
    return Placement(layers=LAYERS, gpu_layers=on_gpus, context=layout.context, devices=uses)


def fault(plan: Plan, demand: Demand, devices: Sequence[Device]) -> str | None:
    """Why core would refuse this plan for that model, if it would."""
    return next(validate_plan(plan, demand, devices, measure), None)
