"""What real drivers cost in time and memory, and remedies that must not undo each other."""

from unittest import mock

import pytest
from msgspec.structs import replace

from moorage.core.devices.discovery import Discovered
from moorage.core.devices.validation import Validator
from moorage.plugins.llama.backends.cpu import device as cpu
from moorage.plugins.llama.backends.cuda import builds as cuda
from moorage.plugins.llama.backends.rocm import builds as rocm
from moorage.sdk import GIB, Backend, Config, Device
from moorage.sdk.testing.hollow import BLUEPRINTS
from moorage.sdk.testing.random_model import write_random
from moorage.sdk.testing.rig import Card
from tests.devices.harbour import Harbour, config_for
from tests.devices.test_machine import stage  # noqa: F401
from tests.engine import child
from tests.engine.loading import model_of
from tests.engine.test_simulated_cards import backend_in, on

TINY = {"blocks": 2, "width": 256, "feed_forward": 256, "heads": 2, "kv_heads": 2, "vocabulary": 512}


@pytest.mark.parametrize(("architecture", "seconds"), [("8.6", 30), ("12.0", 900)])
async def test_a_driver_that_must_compile_ptx_is_given_its_time(monkeypatch, architecture, seconds):
    allowed = []

    async def note(config, function, argument, timeout_for, environment):
        allowed.append(timeout_for("multiplying"))
        return []

    monkeypatch.setattr("moorage.core.devices.validation.run_probe", note)
    sizes = {"total_bytes": 1, "free_bytes": 1, "details": {"CUDA": "13.0"}}
    card = Device(id="cuda:0", name="Card", kind="discrete", architecture=architecture, **sizes)
    details = {"flavour": "cu130", "architectures": "7.5 8.0 8.6 8.9 9.0"}
    backend = Backend(name="cuda", engine="llama", kind="cuda", devices=(card.id,), details=details)
    found = Discovered(unprovided=[card], backends=[cuda.with_refusals(backend, [card])])
    await Validator({}).validate_all(Config(home=""), found)
    assert allowed == [seconds]


async def test_a_working_set_is_free_but_for_what_our_models_hold(stage):  # noqa: F811
    sizes = {"total_bytes": 11 * GIB, "free_bytes": 11 * GIB}
    metal = {"handle": "MTL0", "name": "Apple M2", "kind": "integrated", "family": "metal", **sizes}
    host = {"id": "cpu", "name": "CPU", "kind": "cpu", "total_bytes": 16 * GIB, "free_bytes": 5 * GIB}
    stage.set(
        discovery={"devices": [host]},
        backends=[{"name": "metal"}],
        shows={"metal": [metal | {"working_set": True}]},
    )
    machine = stage.machine()
    machine.held = lambda: {"metal:0": 3 * GIB}
    assert [device.free_bytes for device in (await machine.refresh()).devices] == [5 * GIB, 8 * GIB]


@pytest.mark.slow
def test_a_resize_opens_no_context_on_another_card_even_without_nvml(rig, tmp_path, chat_model):
    rig.plug(Card(), Card(), nvml=False)
    rig.add_backend()
    config = config_for(rig, chat_model, growing='devices = ["cuda:0"]').replace("context = 512", "")
    with Harbour(rig, config, tmp_path / "home") as server:
        server.http.post("/api/generate", json={"model": "growing", "options": {"num_ctx": 512}})
        rig.fail("context", "crash", card=1)
        body = {"model": "growing", "prompt": "Hi", "options": {"num_ctx": 2048, "num_predict": 1}}
        server.http.post("/api/generate", json=body).raise_for_status()
        assert [entry["context"] for entry in server.log("context_resized")] == [2048]
        assert server.log("device_unusable") == []


@pytest.mark.parametrize(
    ("architecture", "kind"), [("8.6", " cuda"), ("5.2", " vulkan"), ("gfx1100", ""), ("gfx906", " vulkan")]
)
def test_a_cards_remedy_starts_with_a_download_and_leaves_the_engine_alone(architecture, kind):
    card = Device(id="a:0", name="A", kind="discrete", total_bytes=1, free_bytes=1, architecture=architecture)
    card = rocm.advised(card) if "gfx" in architecture else cuda.advised([card], "12.4")[0]
    assert " ".join(card.setup_command) == f"backend install{kind}"
    assert card.setup.startswith(f"Run `moorage backend install{kind}`") and "pip" not in card.setup


def test_the_remedy_that_replaces_the_engine_puts_its_gpu_backend_back(monkeypatch):
    monkeypatch.setattr(cpu, "linked_kinds", lambda: {"cpu": None, "rocm": None})
    assert cpu.elsewhere().setup.endswith("then run `moorage backend install rocm`.")


def traits_and_pools(backend, model, layout):
    """Runs in the engine's child."""
    from moorage.plugins.llama.bindings import threads
    from moorage.plugins.llama.generation.traits import describe

    if "engine" not in child._held:
        child.open_backend(backend)
    with mock.patch.object(threads, "_attach", wraps=threads._attach) as attach:
        child.load(model, layout)
        child.resize(2 * layout.context)
    traits = describe(child._held["loaded"].session)
    child.unload()
    return (traits.pays_for_idle, traits.streams_weights), [call.args[1] for call in attach.call_args_list]


def test_the_engine_tells_the_batcher_what_a_card_costs_and_keeps_one_thread_pool(rig, tmp_path):
    rig.plug(Card(total=GIB))
    backend = backend_in(rig.add_backend())
    model = model_of(write_random(tmp_path / "model.gguf", replace(BLUEPRINTS["llama-8b"], **TINY)))
    cases = {(3, "f16"): (False, False), (3, "q8_0"): (True, False), (1, "f16"): (False, True)}
    with child.engine_child(rig.environment) as call:
        for (layers, kv_cache), expected in cases.items():
            traits, pools = call(traits_and_pools, backend, model, on(model, layers, kv_cache=kv_cache))
            assert traits == expected
            assert len(pools) == 2 and pools[0] == pools[1] is not None
