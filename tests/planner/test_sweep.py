"""The real model on small simulated cards: each plan is loaded, and held against the cards' ledger."""

import json
import random

import msgspec
import pytest

from moorage.sdk import MIB, Placement
from moorage.sdk.testing import install_plugin
from moorage.sdk.testing.rig import Card

RESERVE = 16 * MIB

# Runs the planner, then tries every split of one more layer, and adds what it found to the reasons.
AUDITOR = """
from msgspec.structs import replace
from moorage.plugins import planner
from moorage.sdk import Share, hookimpl

@hookimpl
def moorage_plan_memory(demand, devices, measure, predict):
    plan = planner.moorage_plan_memory(demand, devices, measure, predict)
    rooms = {d.id: d.free_bytes - demand.settings.reserve for d in devices if d.kind != "cpu"}
    order = sorted(rooms, key=rooms.get)
    more = plan.placement.gpu_layers + 1
    splits = [(n, more - n) for n in range(more + 1)] if len(order) == 2 else [(more,)]
    fitting = []
    for counts in splits if more <= demand.shape.layers else ():
        shares = tuple(Share(card, n) for card, n in zip(order, counts) if n)
        used = measure(replace(plan.layout, gpus=shares)).bytes_by_device
        if all(used.get(card, 0) <= room for card, room in rooms.items()):
            fitting.append(counts)
    return replace(plan, placement=replace(plan.placement, reasons=(f"larger splits that fit: {fitting}",)))
"""


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 24))]
)
def test_a_plan_loads_as_planned_and_one_more_layer_would_not_fit(rig, serve, chat_model, tmp_path, seed):
    chance, count = random.Random(seed), 1 + seed % 2
    sizes = [RESERVE + chance.randint(45 * MIB, 200 * MIB // count) for _ in range(count)]
    rig.plug(*(Card(free=size) for size in sizes))
    rig.add_backend()
    source = json.dumps(str(chat_model))
    model = (
        f"[models.smol]\nsource = {source}\ncontext = 1024\nthreads = 1\nbatch = 64\nreserve = {RESERVE}\n"
    )
    server = serve(rig.config + model, rig.environment | install_plugin(tmp_path, "auditor", AUDITOR))

    plan = server.http.post("/moorage/plan", json={"model": "smol"}).json()
    assert plan["gpu_layers"] > 0
    assert plan["reasons"][0] == "larger splits that fit: []"

    body = {"model": "smol", "prompt": "Hello", "stream": False, "options": {"num_predict": 1}}
    reply = server.http.post("/api/generate", json=body)
    assert reply.status_code == 200, reply.text
    assert reply.headers["X-Moorage-Placement"] == f"{plan['gpu_layers']}/31"
    planned = msgspec.convert(plan, Placement).bytes_by_device
    for index, use in rig.ledger().items():
        assert use.bytes == pytest.approx(planned.get(f"cuda:{index}", 0), rel=0.01)
        assert use.bytes <= sizes[index] - RESERVE
