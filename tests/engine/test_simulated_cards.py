"""The real engine on simulated cards. What it reports is held against the simulation's own ledger."""

import sys

import numpy as np
import pytest

from moorage.sdk import CPU, GIB, MIB, Backend, BackendError, OutOfMemoryError, Share
from moorage.sdk.testing.hollow import write_hollow, write_hollow_projector
from moorage.sdk.testing.rig import Card, Rig
from tests.batcher.tiny import write_tiny
from tests.engine import child, tiny
from tests.engine.loading import cpu_engine, decode, layout_of, model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated GPUs need Linux")

PROMPT = [1, 80, 90, 100]
SMALL = "cuda:2"


def backend_in(folder):
    """As a provider would offer it without a look at the module; with no folder, the linked-in build."""
    details = {"module": str(folder / "libggml-cuda.so")} if folder else {}
    return Backend(name="cuda", engine="llama", kind="cuda", details=details)


def on(model, *layers, **changes):
    return layout_of(model, gpus=tuple(Share(f"cuda:{card}", n) for card, n in enumerate(layers)), **changes)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("cards"))
    rig.plug(Card(total=GIB), Card(total=GIB), Card(total=8 * MIB))
    with child.engine_child(rig.environment) as call:
        yield rig, call, call(child.open_backend, backend_in(rig.add_backend()))


@pytest.fixture
def call(machine):
    yield machine[1]
    machine[1](child.unload)


@pytest.fixture
def held(machine):
    """The bytes that the cards really hold, by device id."""
    return lambda: {f"cuda:{card}": use.bytes for card, use in machine[0].ledger().items() if use.bytes}


def on_cards(placement):
    return {device: size for device, size in placement.bytes_by_device.items() if device != CPU}


def test_each_card_is_shown_with_its_address(machine):
    rig, _, (cpu, *cards) = machine
    assert cpu.kind == "cpu"
    assert [(card.pci, card.total_bytes) for card in cards] == [(card.pci, card.total) for card in rig.cards]
    assert {(card.kind, card.family) for card in cards} == {("discrete", "cuda")}


def test_a_product_is_computed_on_the_card_that_was_named(machine, call):
    rig = machine[0]
    weights = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    before = rig.ledger()
    assert np.allclose(call(child.multiply, "cuda:1", weights, weights), weights @ weights.T, atol=1e-3)
    assert [rig.ledger()[card].nodes > before[card].nodes for card in range(3)] == [False, True, False]


@pytest.mark.parametrize("layers", [(5,), (1,), (4, 1), (1, 2), (0, 4)], ids=str)
def test_a_split_is_followed_exactly_and_counted_to_the_byte(call, held, load, tiny_model, layers):
    model = model_of(tiny_model)
    planned = call(child.measure, model, on(model, *layers))
    assert held() == {}

    assert on_cards(call(child.load, model, on(model, *layers))) == on_cards(planned) == held()
    expected = {f"cuda:{card}": n for card, n in enumerate(layers) if n} | {CPU: 5 - sum(layers)}
    assert {use.id: use.layers for use in planned.devices} == expected
    assert planned.gpu_layers == sum(layers)
    assert np.allclose(call(child.logits, PROMPT), decode(load(tiny_model).session, PROMPT), atol=0.02)


def test_a_pipeline_over_two_cards_is_read_back_exactly_and_planned_to_one_activation(call, held, tiny_model):
    model = model_of(tiny_model)
    planned = call(child.measure, model, on(model, 2, 3))
    assert on_cards(call(child.load, model, on(model, 2, 3))) == held()
    tokens = 540  # The engine rounds a batch of 512 up to a multiple of its 36 sequences.
    assert on_cards(planned) == pytest.approx(held(), abs=tokens * tiny.WIDTH * 4)


def test_a_model_on_the_cpu_touches_no_card(machine, call, held, tiny_model):
    model = model_of(tiny_model)
    before = machine[0].ledger()
    assert [use.id for use in call(child.load, model, layout_of(model)).devices] == [CPU]
    call(child.logits, [80] * 64)  # long enough for the engine to hand the work to any GPU that it was given
    assert machine[0].ledger() == before


def test_experts_stay_in_ram_while_their_layers_go_to_the_card(call, held, tmp_path):
    model = model_of(tiny.write_model(tmp_path / "experts.gguf", experts=4))
    whole, spared = (call(child.measure, model, on(model, 5, cpu_experts=n)) for n in (0, 3))
    one_layer = 3 * 4 * tiny.WIDTH * tiny.FEED_FORWARD * 4
    assert whole.devices[0].weights_bytes - spared.devices[0].weights_bytes == 3 * one_layer
    assert (spared.gpu_layers, spared.cpu_experts) == (5, 3)
    assert on_cards(call(child.load, model, on(model, 5, cpu_experts=3))) == on_cards(spared) == held()


def test_the_draft_the_adapter_and_the_projector_are_counted_where_they_go(call, held, tmp_path, tiny_model):
    model = model_of(
        tiny_model,
        draft=tiny.write_model(tmp_path / "draft.gguf"),
        adapters=[tiny.write_adapter(tmp_path / "adapter.gguf")],
        projector=tiny.write_projector(tmp_path / "projector.gguf"),
    )
    layout = on(model, 3, projector="cuda:1")
    planned = call(child.measure, model, layout)
    loaded = call(child.load, model, layout)
    assert set(held()) == {"cuda:0", "cuda:1"}
    assert on_cards(planned) == pytest.approx(held(), abs=0.01 * MIB)
    assert on_cards(loaded) == pytest.approx(held(), abs=0.01 * MIB)


def test_a_projector_on_the_cpu_takes_no_card(call, held, tmp_path, tiny_model):
    model = model_of(tiny_model, projector=tiny.write_projector(tmp_path / "projector.gguf"))
    call(child.load, model, layout_of(model, projector=CPU))
    assert held() == {}


def test_a_projector_is_planned_for_a_full_card_and_is_then_out_of_memory(
    machine, call, tmp_path, tiny_model
):
    model = model_of(tiny_model, projector=write_hollow_projector(tmp_path / "projector.gguf", tiny.WIDTH))
    layout, before = layout_of(model, projector=SMALL), machine[0].ledger()
    (use,) = (use for use in call(child.measure, model, layout).devices if use.id == SMALL)
    assert use.weights_bytes > 700 * MIB
    assert use.compute_bytes > 50 * MIB
    assert machine[0].ledger() == before
    with pytest.raises(OutOfMemoryError, match=r"projector needs .* CUDA2 has 8"):
        call(child.load, model, layout)


@pytest.mark.parametrize("name", ["llama-8b", "gemma3-27b"])
def test_the_estimate_is_close_on_each_device(call, tmp_path, name):
    model = model_of(write_hollow(tmp_path / "hollow.gguf", name))
    layout = on(model, 10, 15, context=8192)
    estimated, counted = call(child.estimate, model, layout), call(child.measure, model, layout)
    assert (estimated.estimated, counted.estimated) == (True, False)
    assert estimated.bytes_by_device == pytest.approx(counted.bytes_by_device, rel=0.01)


def test_weights_or_a_context_that_do_not_fit_are_out_of_memory_and_leave_nothing(
    call, held, chat_model, tiny_model
):
    for model, context in ((model_of(chat_model), 256), (model_of(tiny_model), 65536)):
        with pytest.raises(OutOfMemoryError, match="CUDA2"):
            call(child.load, model, layout_of(model, gpus=(Share(SMALL, 5),), context=context))
        assert held() == {}


def test_a_resize_that_does_not_fit_leaves_the_model_working(call, held, tiny_model):
    model = model_of(tiny_model)
    before = call(child.load, model, layout_of(model, gpus=(Share(SMALL, 5),)))
    with pytest.raises(OutOfMemoryError):
        call(child.resize, 65536)
    assert call(child.placement) == before
    assert on_cards(before) == held()
    assert np.isfinite(call(child.logits, PROMPT)).all()


@pytest.mark.parametrize(
    ("damage", "problem", "words"),
    [
        ("truncated", "backend_incomplete", "is cut short, at"),
        ("dependency", "dependency_missing", r"needs lib\S+\.so"),
    ],
)
def test_a_damaged_module_is_named_and_crashes_nothing(rig, call, damage, problem, words):
    with pytest.raises(BackendError, match=words) as raised:
        call(child.open_backend, backend_in(rig.add_backend(damage=damage)))
    assert raised.value.details["problem"] == problem


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs\n" * 9, b"\x7fELF\x02\x01" + b"\xff" * 90], ids=len
)
def test_a_file_that_is_no_module_is_incomplete(call, tmp_path, content):
    (tmp_path / "libggml-cuda.so").write_bytes(content)
    with pytest.raises(BackendError, match=r"libggml-cuda\.so") as raised:
        call(child.open_backend, backend_in(tmp_path))
    assert raised.value.details["problem"] == "backend_incomplete"


def test_a_linked_in_build_shows_its_cards_but_not_to_the_cpu_backend(rig):
    rig.plug(Card())
    rig.link_backend()
    with child.engine_child(rig.environment) as call:
        assert [device.kind for device in call(child.open_backend, backend_in(None))] == ["cpu", "discrete"]
        cpu = Backend(name="cpu", engine="llama", kind="cpu")
        assert [device.kind for device in call(child.open_backend, cpu)] == ["cpu"]


def test_a_linked_in_build_without_its_libraries_names_the_one_that_is_missing(rig):
    rig.plug(Card())
    rig.link_backend(damage="dependency")
    with child.engine_child(rig.environment) as call, pytest.raises(BackendError) as raised:
        call(child.open_backend, backend_in(None))
    assert raised.value.details["problem"] == "dependency_missing"
    assert "llama-cpp-python needs lib" in raised.value.cause


def test_the_cache_of_experts_is_counted_on_the_card(call, held, tmp_path):
    path = tiny.write_model(tmp_path / "experts.gguf", experts=4)
    plain, cached = model_of(path), model_of(path, extra={"expert_cache": 2**20})
    without, planned = (call(child.measure, each, on(each, 5, cpu_experts=3)) for each in (plain, cached))
    assert planned.devices[0].kv_bytes > without.devices[0].kv_bytes
    assert on_cards(call(child.load, cached, on(cached, 5, cpu_experts=3))) == on_cards(planned) == held()


def test_a_hybrid_models_mtp_head_is_counted_on_the_card(call, held, tmp_path):
    model = model_of(write_tiny(tmp_path / "model.gguf", "mtp"))
    without, planned = (call(child.measure, model, on(model, 4, mtp=mtp)) for mtp in (False, True))
    assert planned.gpu_bytes > without.gpu_bytes
    assert planned.gpu_layers == planned.layers == cpu_engine().inspect(model).layers
    assert on_cards(call(child.load, model, on(model, 4, mtp=True))) == on_cards(planned) == held()
