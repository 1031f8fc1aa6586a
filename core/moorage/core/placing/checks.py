"""Core takes no planner's word: a plan is held against the devices, the policy and a dry run."""

from collections.abc import Iterator, Mapping, Sequence

from moorage.core.types.hardware import CPU, Device
from moorage.core.types.placement import Demand, Layout, Measure, Placement, Plan
from moorage.core.types.units import MIB, format_bytes


def objection(plan: Plan, demand: Demand, devices: Sequence[Device], measure: Measure) -> str | None:
    """The first thing wrong with a plan, as a clause."""
    if fault := next(_layout_faults(plan.layout, demand, devices), None):
        return fault
    return next(_fit_faults(measure(plan.layout), demand, devices), None) if plan.fits else None


def draw(sizes: Mapping[str, int], devices: Sequence[Device]) -> dict[str, int]:
    """What memory held on these devices takes from each budget: an integrated GPU's is host RAM too."""
    shared = sum(sizes.get(device.id, 0) for device in devices if device.kind == "integrated")
    return {**sizes, CPU: sizes.get(CPU, 0) + shared}


def departure(planned: Placement, measured: Placement) -> str | None:
    """How a load differs from its plan, if by more than rounding."""
    if measured.gpu_layers != planned.gpu_layers:
        return f"The plan had {planned.gpu_layers} layers on GPUs; the engine put {measured.gpu_layers}."
    expected = planned.bytes_by_device
    for device, size in measured.bytes_by_device.items():
        if device != CPU and abs(size - expected.get(device, 0)) > max(size // 100, 8 * MIB):
            plan = format_bytes(expected.get(device, 0))
            return f"The plan had {plan} on {device}, but the engine allocated {format_bytes(size)}."
    return None


def _layout_faults(layout: Layout, demand: Demand, devices: Sequence[Device]) -> Iterator[str]:
    offered = {device.id for device in devices}
    for device in layout.device_ids:
        if device not in offered:
            yield f"it uses {device}, which was not offered"
    if layout.context < demand.min_context:
        yield f"its context of {layout.context:,} is below the {demand.min_context:,} that is needed"
    if layout.kv_cache != demand.settings.kv_cache:
        yield f"it changes the cache type to {layout.kv_cache}"


def _fit_faults(placement: Placement, demand: Demand, devices: Sequence[Device]) -> Iterator[str]:
    used = placement.bytes_by_device
    for device in devices:
        if used.get(device.id, 0) > device.free_bytes:
            need, free = format_bytes(used[device.id]), format_bytes(device.free_bytes)
            yield f"it needs {need} on {device.id}, which has {free} free"
    if demand.settings.placement == "gpu" and placement.gpu_layers < placement.layers:
        yield 'it leaves layers on the CPU, against placement = "gpu"'
