"""Dry runs, loads and what is read back, on the CPU."""

import re
import subprocess
import sys

import numpy as np
import pytest
from gguf import TokenType

from moorage.plugins.llama.bindings import abi
from moorage.sdk import CPU, MIB, MoorageError, Shape
from moorage.sdk.gguf import read_header
from moorage.sdk.testing.hollow import write_hollow
from tests.engine import tiny
from tests.engine.loading import cpu_engine, decode, measure, model_of

PROMPT = [1, 80, 90, 100]


def logged_bytes(text, kind):
    return sum(map(float, re.findall(rf"{kind} buffer size = +([\d.]+) MiB", text))) * MIB


def test_the_bindings_load_without_the_rest_of_their_package_which_still_imports():
    script = (
        "import sys; import moorage.plugins.llama.engine\n"
        "print(sorted({'jinja2', 'diskcache', 'numpy', 'PIL', 'llama_cpp.llama'} & set(sys.modules)))\n"
        "import llama_cpp; print(llama_cpp.Llama.__name__)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["[]", "Llama"]


def test_a_real_model_loads_as_its_dry_run_said_and_as_the_engine_logged(load, chat_model):
    planned = measure(chat_model, context=2048)
    loaded = load(chat_model, context=2048)

    assert loaded.placement() == planned
    assert (planned.layers, planned.gpu_layers, planned.context, planned.estimated) == (31, 0, 2048, False)
    (use,) = planned.devices
    log = loaded.session.weights.log.text + loaded.session.log.text
    logged = [logged_bytes(log, kind) for kind in ("model", "KV", "compute")]
    assert [use.weights_bytes, use.kv_bytes, use.compute_bytes] == pytest.approx(logged, abs=0.02 * MIB)
    assert use.kv_bytes == 2048 * 30 * 2 * 192 * 2  # cells, blocks, K and V, their width, f16
    assert "<|im_start|>" in loaded.metadata["tokenizer.chat_template"]
    assert (loaded.embedder, loaded.reranker) == (None, None)


@pytest.mark.parametrize(
    "settings",
    [{"kv_cache": "q8_0"}, {"kv_cache": "bf16"}, {"batch": 32, "parallel": 64}, {"flash_attention": False}],
    ids=str,
)
def test_each_setting_changes_the_dry_run_and_the_load_alike(load, tiny_model, settings):
    planned = measure(tiny_model, **settings)
    assert load(tiny_model, **settings).placement() == planned
    assert planned != measure(tiny_model, kv_cache="f32")


def test_a_context_is_reported_as_asked_though_the_engine_rounds_it_up(load, tiny_model):
    assert load(tiny_model, context=100).placement().context == 100


@pytest.mark.parametrize(
    ("context", "parallel", "batch"), [(1, 4, 1), (5, 3, 2), (100, 64, 7), (300, 7, 4096)]
)
def test_awkward_sizes_abort_nothing(load, tiny_model, context, parallel, batch):
    session = load(tiny_model, context=context, parallel=parallel, batch=batch).session
    assert session.parallel <= session.n_outputs_max <= session.n_batch <= session.n_ctx == context
    assert np.isfinite(decode(session, [80] * session.n_batch)).all()


def test_the_shape_counts_the_output_layer(tmp_path, tiny_model):
    assert cpu_engine().inspect(model_of(tiny_model)) == Shape(layers=5, trained_context=2048)
    experts = tiny.write_model(tmp_path / "experts.gguf", experts=4)
    projector = tiny.write_projector(tmp_path / "projector.gguf")
    shape = cpu_engine().inspect(model_of(experts, projector=projector))
    assert (shape.has_experts, shape.has_projector) == (True, True)


def test_a_sliding_window_keeps_the_cache_small(tmp_path):
    (use,) = measure(write_hollow(tmp_path / "gemma.gguf", "gemma3-27b"), context=32768, parallel=1).devices
    every_layer_in_full = 32768 * 62 * 2 * 16 * 128 * 2
    assert every_layer_in_full / 7 < use.kv_bytes < every_layer_in_full / 4


def test_without_the_engines_own_count_the_sizes_are_close_and_called_an_estimate(
    load, chat_model, monkeypatch
):
    (counted,) = measure(chat_model).devices
    monkeypatch.setattr(abi, "_is_known_library", lambda: False)
    for placement in (measure(chat_model), load(chat_model).placement()):
        (use,) = placement.devices
        assert placement.estimated
        for part in ("layers", "weights_bytes", "kv_bytes", "compute_bytes"):
            assert getattr(use, part) == pytest.approx(getattr(counted, part), rel=0.01)


def test_shards_load_as_the_whole_file_does(load, tmp_path, tiny_model):
    first = tiny.write_model(tmp_path / "parts.gguf", shard_tensors=15)
    assert len(model_of(first).files) == 3
    loaded = load(first)
    assert loaded.placement() == measure(first)
    assert np.array_equal(decode(loaded.session, PROMPT), decode(load(tiny_model).session, PROMPT))


def test_an_adapter_changes_the_logits_is_counted_and_outlasts_a_resize(load, tmp_path, tiny_model):
    adapter = tiny.write_adapter(tmp_path / "adapter.gguf")
    plain, adapted = load(tiny_model), load(tiny_model, adapters=[adapter])
    added = sum(tensor.size_bytes for tensor in read_header(adapter).tensors)
    assert adapted.placement().total_bytes == plain.placement().total_bytes + added
    assert adapted.placement() == measure(tiny_model, adapters=[adapter])

    logits = decode(adapted.session, PROMPT)
    assert not np.allclose(logits, decode(plain.session, PROMPT), atol=0.05)
    adapters = adapted.session.adapters
    adapted.resize(1024)
    adapted.session.use_adapters(adapters)
    assert np.allclose(decode(adapted.session, PROMPT), logits, atol=1e-4)


def test_an_adapter_for_another_model_is_refused(load, tmp_path, tiny_model):
    with pytest.raises(MoorageError, match=r"adapter wide\.gguf could not be loaded.*incorrect shape"):
        load(tiny_model, adapters=[tiny.write_adapter(tmp_path / "wide.gguf", width=128)])


def test_a_resize_keeps_the_weights_and_matches_a_dry_run(load, tiny_model):
    loaded = load(tiny_model, context=256)
    weights, generator = loaded.session.weights, loaded.generator
    loaded.resize(2048)
    assert loaded.placement() == measure(tiny_model, context=2048)
    assert loaded.session.weights is weights
    assert generator.decoder.traits.context == 2048


def test_a_draft_is_counted_unless_speculation_is_off(load, tmp_path, tiny_model):
    draft = tiny.write_model(tmp_path / "draft.gguf", seed=5)
    loaded = load(tiny_model, draft=draft)
    assert loaded.session.draft.n_ctx == loaded.session.n_ctx
    assert loaded.placement() == measure(tiny_model, draft=draft)
    assert loaded.placement().total_bytes == 2 * measure(tiny_model).total_bytes
    assert loaded.placement().layers == 5
    assert load(tiny_model, draft=draft, speculation=False).session.draft is None


def test_a_draft_with_another_vocabulary_is_refused(load, tmp_path, tiny_model):
    words = [(f"word{number}", TokenType.NORMAL) for number in range(200)]
    with pytest.raises(MoorageError, match=r"other\.gguf has another vocabulary"):
        load(tiny_model, draft=tiny.write_model(tmp_path / "other.gguf", words=words))


def test_a_draft_may_differ_by_any_amount_of_padding_as_a_plan_assumes(load, tmp_path, tiny_model):
    words = [(f"[PAD{number}]", TokenType.UNUSED) for number in range(200)]
    assert load(tiny_model, draft=tiny.write_model(tmp_path / "padded.gguf", words=words)).session.draft


def test_an_unknown_architecture_is_named(tmp_path):
    model = model_of(tiny.write_model(tmp_path / "new.gguf", architecture="llama9"))
    with pytest.raises(MoorageError, match=r'architecture "llama9".*Upgrade Moorage'):
        cpu_engine().inspect(model)


def test_a_model_that_lacks_a_tensor_is_refused_with_its_name(tmp_path, tiny_model):
    path = tmp_path / "lacking.gguf"
    path.write_bytes(tiny_model.read_bytes().replace(b"blk.2.attn_q.weight", b"blk.2.attn_x.weight"))
    with pytest.raises(MoorageError, match=r"lacking\.gguf could not be loaded.*blk\.2\.attn_q\.weight"):
        cpu_engine().inspect(model_of(path))


def test_a_cache_type_that_cannot_work_is_refused_with_one_that_can(tiny_model):
    with pytest.raises(MoorageError, match=r'requires flash_attn.*`flash_attention = false`.*"f16"'):
        measure(tiny_model, kv_cache="q4_0", flash_attention=False)


def test_a_file_that_is_replaced_is_measured_afresh(tmp_path):
    path = tmp_path / "changing.gguf"
    before = measure(tiny.write_model(path))
    words = [(f"word{number}", TokenType.NORMAL) for number in range(100)]
    assert measure(tiny.write_model(path, words=words)).bytes_by_device[CPU] > before.bytes_by_device[CPU]
