"""What a driver takes beside a model's buffers, on simulated cards that charge for it or abort."""

import json

import pytest

from moorage.sdk import GIB, MIB
from moorage.sdk.testing.rig import Card
from tests.planner.test_machines import cards_of, plan

CONTEXT = 400 * MIB


@pytest.fixture
def machine(rig, serve, hollow, large_host):
    small = f"source = {hollow['llama-8b']}, context = 512"
    models = f"""
        [server]
        spare_child = false
        [defaults]
        threads = 1
        [models]
        filler = {{ {small}, reserve = 0, placement = "gpu", devices = ["cuda:0"] }}
        strict = {{ {small}, reserve = 0, placement = "gpu" }}
        auto = {{ {small}, reserve = 0 }}
        reserved = {{ {small} }}
        huge = {{ source = {hollow["llama-70b"]}, placement = "gpu" }}
    """

    def start(*cards):
        rig.plug(*cards, weightless=True)
        for kind in {"rocm" if card.amd else "cuda" for card in cards}:
            rig.add_backend(kind, [card.architecture for card in cards], kind=kind)
        return serve(rig.config + large_host + models, rig.environment)

    return start


def card(mebibytes, **more):
    return Card(total=mebibytes * MIB, context=CONTEXT, **more)


def load(server, model):
    return server.http.post("/api/generate", json={"model": model})


def loaded(server):
    return {
        each["name"]: each["placement"]["gpu_layers"] for each in server.http.get("/api/ps").json()["models"]
    }


def test_the_context_is_measured_and_the_reserve_is_left_beside_it(machine):
    server = machine(card(5900))
    assert server.http.get("/moorage/devices").json()["devices"][1]["context_bytes"] == CONTEXT
    planned = plan(server, "reserved")
    use = cards_of(planned)["cuda:0"]
    assert planned["gpu_layers"] < 33
    assert use["weights_bytes"] + use["kv_bytes"] + use["compute_bytes"] <= 5900 * MIB - CONTEXT - GIB
    assert "400 MiB for the driver" in json.dumps(planned["reasons"])


@pytest.mark.slow
def test_a_card_too_full_for_a_probe_is_emptied_but_not_for_a_model_that_can_never_fit(machine):
    server = machine(card(5300))
    load(server, "filler").raise_for_status()
    assert server.http.get("/moorage/devices").json()["devices"][1]["free_bytes"] < CONTEXT
    assert load(server, "huge").status_code == 503
    assert loaded(server) == {"filler": 33}
    for model in ("auto", "strict"):
        load(server, model).raise_for_status()
        assert loaded(server) == {model: 33}
    assert server.log("planning_failed") == []


def test_a_full_card_costs_a_load_nothing_and_only_the_cards_that_are_tried_get_a_context(rig, machine):
    server = machine(card(5300), *[card(8000)] * 3)
    load(server, "filler").raise_for_status()
    before = rig.ledger()
    load(server, "strict").raise_for_status()
    assert loaded(server) == {"filler": 33, "strict": 33}
    assert sum(use.contexts > before[index].contexts for index, use in rig.ledger().items()) == 1


@pytest.mark.slow
def test_scratch_memory_is_taken_by_the_load_which_plans_again_if_there_is_none(rig, machine):
    server = machine(card(5300, scratch=64 * MIB))
    load(server, "auto").raise_for_status()
    assert rig.ledger()[0].uncounted_bytes == CONTEXT + 64 * MIB
    rig.plug(card(5300, scratch=8 * GIB), weightless=True)
    assert load(server, "strict").status_code == 503
    assert "out of memory" in json.dumps(server.log("load_retried"))


def test_an_integrated_gpu_of_another_backend_never_wins_over_a_discrete_card(machine):
    server = machine(card(4000), Card(architecture="gfx1151", total=512 * MIB, gtt=64 * GIB, integrated=True))
    assert list(cards_of(plan(server, "reserved"))) == ["cuda:0"]
