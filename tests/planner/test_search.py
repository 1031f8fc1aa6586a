"""The planner's choices, on paper models. Unless a test says otherwise, the model needs 11.2 GiB."""

import pytest
from msgspec import structs

from moorage.sdk import CPU, GIB, MIB
from tests.planner.paper import PaperModel, card, changes, reasons, split


@pytest.mark.parametrize("cards", [[], [card("a", 24)]], ids=["cpu", "one card"])
def test_the_usual_machine_needs_one_dry_run(cards):
    model = PaperModel()
    plan = model.plan(*cards)
    assert plan.fits
    assert len(model.dry_runs) == 1
    assert ("No GPU is available" in reasons(plan)) == (not cards)


@pytest.mark.parametrize(
    ("cards", "chosen"),
    [
        pytest.param([card("a", 8, bandwidth=9), card("b", 8, bandwidth=9), card("c", 16)], "c", id="fewest"),
        pytest.param([card("a", 16, bandwidth=1), card("b", 24, bandwidth=2)], "b", id="fastest"),
        pytest.param([card("a", 32, "integrated"), card("b", 13)], "b", id="discrete"),
        pytest.param([card("a", 24), card("b", 13), card("c", 12)], "b", id="leaving most room"),
        pytest.param([card("a", 64, "remote"), card("b", 8), card("c", 8)], "bc", id="local"),
        pytest.param(
            [card("a", 8), card("b", 8, "remote")], "ba", id="a worker only where needed, and first"
        ),
        pytest.param([card("a", 8), card("b", 2), card("c", 7)], "ca", id="no more than needed"),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_cards_are_chosen_by_merit_and_never_by_their_order(cards, chosen, order):
    plan = PaperModel().plan(*order(cards))
    assert plan.placement.gpu_layers == 20
    assert sorted(split(plan)) == sorted(chosen)
    for idle in (each for each in cards if each.id not in chosen):
        why = "is not used: it is integrated" if idle.kind == "integrated" else "is left free"
        assert f"{idle.id} (Card) {why}" in reasons(plan)


def test_like_cards_are_filled_evenly_and_a_slow_one_takes_only_the_rest():
    assert split(PaperModel().plan(card("a", 11), card("b", 11))) == {"a": 10, "b": 10}
    assert split(PaperModel().plan(card("slow", 11, bandwidth=1), card("fast", 10, bandwidth=3))) == {
        "fast": 16,
        "slow": 4,
    }


def test_a_worker_that_could_hold_it_all_takes_only_what_the_local_card_cannot():
    plan = PaperModel().plan(card("far", 64, "remote"), card("other", 64, "remote"), card("near", 10))
    assert list(split(plan).items()) == [("far", 4), ("near", 16)]


def test_the_reserve_is_left_on_each_card():
    assert PaperModel().plan(card("a", 12)).placement.gpu_layers == 19
    assert PaperModel().plan(card("a", 12), reserve=0).placement.gpu_layers == 20


@pytest.mark.parametrize("size", [0.5, 1.3])
def test_a_card_that_holds_no_layer_is_explained(size):
    plan = PaperModel().plan(card("a", size))
    assert plan.fits
    assert plan.layout.gpus == ()
    assert "a (Card) is not used" in reasons(plan)
    assert "lower `reserve`" in reasons(plan)


def test_gpu_only_is_refused_with_both_sizes_and_what_would_fit():
    plan = PaperModel().plan(card("a", 12), placement="gpu")
    assert not plan.fits
    assert "It needs 11.1 GiB" in reasons(plan)
    assert "a has 12.0 GiB free" in reasons(plan)
    assert {"kv_cache": "q8_0"} in changes(plan)


def test_gpu_only_is_refused_where_there_is_no_gpu():
    assert not PaperModel().plan(placement="gpu").fits


def test_where_the_weights_are_too_large_no_false_hope_is_offered():
    plan = PaperModel().plan(card("a", 6))
    assert "The weights alone are too large" in reasons(plan)
    assert changes(plan) == []


def test_the_cpu_policy_leaves_every_card_alone():
    model = PaperModel(projector=GIB)
    plan = model.plan(card("a", 24), placement="cpu")
    assert [layout.device_ids for layout in model.dry_runs] == [()]
    assert 'placement = "cpu"' in reasons(plan)


@pytest.mark.parametrize(("ceiling", "size", "placed"), [(0, 24, 0), (5, 24, 5), (999, 24, 20), (15, 4, 5)])
def test_gpu_layers_is_a_ceiling(ceiling, size, placed):
    plan = PaperModel().plan(card("a", size), gpu_layers=ceiling)
    assert (plan.fits, plan.placement.gpu_layers) == (True, placed)
    assert ("gpu_layers" in reasons(plan)) == (ceiling < 20)


def test_threads_come_from_the_settings_else_the_cpu():
    assert PaperModel().plan().layout.threads == 6
    assert PaperModel().plan(threads=2).layout.threads == 2


def test_a_context_that_nobody_asked_for_shrinks_to_keep_every_layer():
    plan = PaperModel().plan(card("a", 12), min_context=4096)
    assert (plan.placement.gpu_layers, plan.layout.context) == (20, 6912)
    assert "The context is 6,912, not 8,192" in reasons(plan)


def test_it_does_not_shrink_in_vain():
    assert PaperModel().plan(card("a", 11.4), min_context=4096).layout.context == 8192


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (PaperModel(), [{"context"}, {"kv_cache"}]),
        (PaperModel(cache_types=("f16",)), [{"context"}]),
        (PaperModel(cache=(0,), state=13 * MIB), [{"parallel"}]),
        (PaperModel(cache=(0,), projector=GIB), [{"vision"}]),
        (PaperModel(projector=GIB), [{"context", "vision"}]),
    ],
)
def test_every_alternative_fits_when_it_is_applied(model, expected):
    plan = model.plan(card("a", 12), placement="gpu")
    assert [set(change) for change in changes(plan)] == expected
    assert (plan.layout.context, plan.layout.kv_cache) == (8192, "f16")
    for change in changes(plan):
        assert model.plan(card("a", 12), placement="gpu", **change).fits


def test_a_model_that_ram_cannot_hold_is_refused_with_a_way_out():
    plan = PaperModel().plan(ram=11)
    assert not plan.fits
    assert "It needs 11.1 GiB of RAM and 11.0 GiB is available" in reasons(plan)
    assert [PaperModel().plan(ram=11, **change).fits for change in changes(plan)] == [True, True]


def test_an_integrated_gpu_and_the_cpu_are_never_promised_the_same_bytes():
    assert PaperModel().plan(card("a", 96, "integrated"), ram=12).placement.gpu_layers == 20
    plan = PaperModel().plan(card("a", 8, "integrated"), ram=8)
    assert all(use.total_bytes < 8 * GIB for use in plan.placement.devices)
    assert not plan.fits
    assert "which the integrated GPU shares" in reasons(plan)


class TestExperts:
    """2 GiB of other weights, and 19 blocks of 512 MiB of experts."""

    @pytest.fixture
    def model(self):
        return PaperModel(weights=(100 * MIB,) * 20, experts=512 * MIB)

    def test_as_few_as_possible_go_to_ram_before_any_layer(self, model):
        plan = model.plan(card("a", 8))
        assert (plan.placement.gpu_layers, plan.placement.cpu_experts) == (20, 12)
        assert "The experts of 12 layers stay in RAM" in reasons(plan)
        assert model.plan(card("a", 8), cpu_experts=11).placement.gpu_layers < 20

    def test_layers_follow_only_when_all_the_experts_have_gone(self, model):
        plan = model.plan(card("a", 3))
        assert (plan.placement.gpu_layers, plan.layout.cpu_experts) == (12, 19)

    def test_gpu_only_takes_them_only_by_consent(self, model):
        refused = model.plan(card("a", 8), placement="gpu")
        assert not refused.fits
        assert changes(refused) == [{"cpu_experts": 12}]
        assert model.plan(card("a", 8), placement="gpu", cpu_experts=12).fits

    def test_the_setting_is_not_ignored_in_silence_by_a_model_without_any(self):
        assert "cpu_experts has no effect" in reasons(PaperModel().plan(card("a", 24), cpu_experts=3))


@pytest.mark.parametrize(
    ("sizes", "layers", "projector"),
    [
        pytest.param([16], [20], "0", id="beside the layers"),
        pytest.param([8, 8], [12, 8], "0", id="moving layers aside"),
        pytest.param([13, 4], [20], "1", id="on a spare card"),
        pytest.param([13], [20], CPU, id="never in place of a layer"),
    ],
)
def test_the_projector_goes_where_there_is_room(sizes, layers, projector):
    plan = PaperModel(projector=2 * GIB).plan(*(card(str(i), size) for i, size in enumerate(sizes)))
    assert sorted(split(plan).values(), reverse=True) == layers
    assert plan.layout.projector == projector
    assert ("vision projector is on the CPU" in reasons(plan)) == (projector == CPU)


def test_sixteen_small_cards_take_few_dry_runs():
    model = PaperModel(weights=(512 * MIB,) * 81)
    plan = model.plan(*(card(str(i), 4.8 + i / 100) for i in range(16)))
    assert (plan.placement.gpu_layers, len(plan.layout.gpus)) == (81, 13)
    assert len(model.dry_runs) < 30


def test_a_projector_takes_a_gap_that_no_layer_would_fit():
    plan = PaperModel(weights=(2 * GIB,) * 8, projector=GIB).plan(card("a", 9))
    assert (plan.placement.gpu_layers, plan.layout.projector) == (3, "a")


@pytest.mark.parametrize("model", [PaperModel(), PaperModel(weights=(100 * MIB,) * 20, experts=512 * MIB)])
def test_an_integrated_gpu_beside_a_discrete_card_is_used_only_where_it_is_named(model):
    cards = card("a", 11.8), card("i", 48, "integrated")
    plan = model.plan(*cards)
    assert list(split(plan)) == ["a"]
    assert "name it in `devices`" in reasons(plan)
    named = split(model.plan(*cards, devices=("a", "i")))
    assert named["a"] > named["i"] > 0


def test_a_working_set_is_the_budget_however_little_ram_is_free():
    model = PaperModel(weights=(240 * MIB,) * 20)
    plan = model.plan(structs.replace(card("metal", 10.6, "integrated"), working_set=True), ram=5)
    assert plan.fits
    assert split(plan) == {"metal": 20}
