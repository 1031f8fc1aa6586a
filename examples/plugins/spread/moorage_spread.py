"""A planner with another policy: spread a model over every GPU, in proportion to its free memory.

The built-in planner takes the fewest cards. This one leaves room on each, so that a context can grow far
without a reload. Where the spread does not fit it passes, and the built-in planner has its say.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import structs

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.1")


@sdk.hookimpl
def moorage_plan_memory(
    demand: sdk.Demand, devices: Sequence[sdk.Device], measure: sdk.Measure
) -> sdk.Plan | None:
    settings = demand.settings
    cpu = next(device for device in devices if device.id == sdk.CPU)
    cards = [device for device in devices if device.kind == "discrete"]
    room = {
        card.id: card.free_bytes - settings.reserve for card in cards if card.free_bytes > settings.reserve
    }
    if len(room) < 2 or settings.gpu_layers is not None:
        return None
    layout = sdk.Layout(
        gpus=_shares(demand.shape.layers, room),
        context=demand.context,
        parallel=settings.parallel,
        kv_cache=settings.kv_cache,
        threads=settings.threads or cpu.threads,
        batch=settings.batch,
        cpu_experts=settings.cpu_experts or 0,
        projector=max(room, key=room.__getitem__) if demand.shape.has_projector and settings.vision else None,
    )
    placement = measure(layout)
    budgets = room | {sdk.CPU: cpu.free_bytes}
    if any(use.total_bytes > budgets[use.id] for use in placement.devices):
        return None
    reason = f"The spread plugin shares the layers among {len(layout.gpus)} GPUs by their free memory."
    return sdk.Plan(layout=layout, placement=structs.replace(placement, reasons=(reason,)), fits=True)


def _shares(layers: int, room: dict[str, int]) -> tuple[sdk.Share, ...]:
    edges = [round(layers * so_far / sum(room.values())) for so_far in accumulate(room.values(), initial=0)]
    counts = (end - start for start, end in pairwise(edges))
    return tuple(sdk.Share(device, count) for device, count in zip(room, counts, strict=True) if count)
