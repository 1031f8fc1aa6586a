"""A model on paper: sums that behave like an engine's dry runs, quick enough to try every layout."""

import itertools
from dataclasses import dataclass, field

from moorage.plugins.planner import moorage_plan_memory
from moorage.sdk import (
    CPU,
    GIB,
    MIB,
    Demand,
    Device,
    DeviceUse,
    Layout,
    ModelSettings,
    MoorageError,
    Placement,
    Shape,
    Share,
)

CACHE_SCALE = {"f16": 1, "q8_0": 17 / 32, "q4_0": 9 / 32}


@dataclass
class PaperModel:
    """By default, 10 GiB of weights in 20 layers, and 0.95 GiB of cache for a context of 8,192."""

    weights: tuple[int, ...] = (512 * MIB,) * 20
    """Of each layer, the output layer last."""
    cache: tuple[int, ...] = (6554,)
    """Bytes a token, a pattern that repeats over the blocks."""
    state: int = 0
    """Bytes for each sequence, in each block."""
    experts: int = 0
    """The bytes in each block, beyond `weights`."""
    projector: int = 0
    cache_types: tuple[str, ...] = tuple(CACHE_SCALE)
    dry_runs: list[Layout] = field(default_factory=list)

    def measure(self, layout):
        if layout.kv_cache not in self.cache_types:
            raise MoorageError("This model cannot have that cache type.")
        self.dry_runs.append(layout)
        on_gpus = [share.device for share in layout.gpus for _ in range(share.layers)]
        assert all(share.layers > 0 for share in layout.gpus)
        assert len(on_gpus) <= len(self.weights)
        homes = [CPU] * (len(self.weights) - len(on_gpus)) + on_gpus
        uses = tuple(self._use(device, homes, layout) for device in (*layout.device_ids, CPU))
        return Placement(layers=len(homes), gpu_layers=len(on_gpus), context=layout.context, devices=uses)

    def _use(self, device, homes, layout):
        mine = [layer for layer, home in enumerate(homes) if home == device]
        blocks = [layer for layer in mine if layer < len(homes) - 1]
        with_experts = sum(
            (CPU if i < layout.cpu_experts else home) == device for i, home in enumerate(homes[:-1])
        )
        per_token = (
            sum(self.cache[block % len(self.cache)] for block in blocks) * CACHE_SCALE[layout.kv_cache]
        )
        helps_cpu = homes[0] == CPU and layout.gpus and device == layout.gpus[0].device
        return DeviceUse(
            id=device,
            layers=len(mine),
            weights_bytes=sum(self.weights[layer] for layer in mine)
            + self.experts * with_experts
            + self.projector * (layout.projector == device),
            kv_bytes=int(per_token * layout.context) + self.state * layout.parallel * len(blocks),
            compute_bytes=(50 * bool(mine) + 150 * (homes[-1] == device) + 80 * bool(helps_cpu)) * MIB,
        )

    def plan(self, *cards, ram=64, context=8192, min_context=None, **settings):
        shape = Shape(
            layers=len(self.weights),
            trained_context=2**20,
            has_experts=bool(self.experts),
            has_projector=bool(self.projector),
        )
        demand = Demand(
            model="paper",
            shape=shape,
            settings=ModelSettings(**settings),
            context=context,
            min_context=min_context or context,
        )
        host = Device(id=CPU, name="CPU", kind="cpu", total_bytes=ram * GIB, free_bytes=ram * GIB, threads=6)
        return moorage_plan_memory(demand, (host, *cards), self.measure, lambda layout: None)

    def most_layers(self, rooms):
        """The most that cards in this order can hold, by trying every split."""
        best = 0
        for counts in itertools.product(range(len(self.weights) + 1), repeat=len(rooms)):
            if best < sum(counts) <= len(self.weights):
                shares = tuple(Share(card, n) for card, n in zip(rooms, counts, strict=True) if n)
                used = self.measure(Layout(gpus=shares, context=8192)).bytes_by_device
                best = sum(counts) if all(used.get(card, 0) <= rooms[card] for card in rooms) else best
        return best


def card(name, gib, kind="discrete", bandwidth=0):
    size = int(gib * GIB)
    return Device(id=name, name="Card", kind=kind, total_bytes=size, free_bytes=size, bandwidth=bandwidth)


def split(plan):
    return {share.device: share.layers for share in plan.layout.gpus}


def changes(plan):
    return [alternative.change for alternative in plan.placement.alternatives]


def reasons(plan):
    return " ".join(plan.placement.reasons)
