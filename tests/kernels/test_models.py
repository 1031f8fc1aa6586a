"""Whole models on Moorage's kernels, against the engine's."""

import re
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from gguf import GGUFReader

from moorage.plugins.llama.bindings.quantize import quantize
from moorage.sdk import Kernel, Plain
from moorage.sdk.batcher._logprobs import log_softmax
from moorage.sdk.testing.hollow import Blueprint
from moorage.sdk.testing.random_model import write_random
from tests.batcher.tiny import KINDS, write_tiny
from tests.engine import tiny
from tests.engine.loading import cpu_engine, decode, load, measure

TOKENS = np.random.default_rng(0).integers(3, 259, 200).tolist()


def logits(path, kernels, tokens=TOKENS, **settings):
    """After a prompt, a few tokens and then one."""
    with closing(load(path, kernels=kernels, speculation=False, **settings)) as loaded:
        assert {kernel.by for kernel in loaded.placement().kernels} == {kernels}
        steps = [(0, len(tokens) - 5), (len(tokens) - 5, len(tokens) - 1), (len(tokens) - 1, len(tokens))]
        return np.array([decode(loaded.session, tokens[start:end], position=start) for start, end in steps])


def assert_agrees(path, tolerance, **settings):
    ours, theirs = (logits(path, kernels, **settings) for kernels in ("moorage", "engine"))
    assert 0 < np.abs(ours - theirs).max() < tolerance * theirs.std()


@pytest.mark.parametrize("kind", [*KINDS, "gemma4"])
def test_each_kind_of_memory(kind, tmp_path):
    assert_agrees(write_tiny(tmp_path / "model.gguf", kind), 0.02)


@pytest.mark.parametrize("options", [{"architecture": "qwen2vl"}, {"experts": 4}], ids=str)
def test_other_positions_and_few_experts(options, tmp_path):
    assert_agrees(tiny.write_model(tmp_path / "model.gguf", **options), 0.02)


def test_an_adapter(tmp_path):
    adapter = tiny.write_adapter(tmp_path / "adapter.gguf")
    assert_agrees(tiny.write_model(tmp_path / "model.gguf"), 0.02, adapters=[adapter])


@pytest.mark.parametrize("kv_cache", ["f16", "q8_0"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3moe", "gemma3"])
def test_each_quantised_family(architecture, kv_cache, tmp_path):
    experts = 2 * (architecture == "qwen3moe")  # All are used, so that no near tie chooses among them.
    blueprint = Blueprint(
        architecture=architecture,
        blocks=2,
        width=256,
        feed_forward=512,
        heads=4,
        kv_heads=2,
        head_size=64,
        vocabulary=512,
        context=512,
        sliding_window=64 * (architecture == "gemma3"),
        experts=experts,
        experts_used=experts,
    )
    assert_agrees(write_random(tmp_path / "model.gguf", blueprint), 0.25, kv_cache=kv_cache, threads=2)


def test_the_trained_model(chat_model):
    with closing(load(chat_model, speculation=False)) as loaded:
        text = "The harbour master keeps a list of every boat, its berth and its draught,"
        tokens = loaded.tokenizer.encode([Plain(text)], add_special=True)
    ours, theirs = (
        np.array([*map(log_softmax, logits(chat_model, by, tokens))]) for by in ("moorage", "engine")
    )
    assert 0 < np.sum(np.exp(theirs) * (theirs - ours), axis=1).max() < 0.02


def test_weights_are_held_once_and_a_plan_counts_them(tmp_path):
    quantize(str(tiny.write_model(tmp_path / "f32.gguf")), str(path := tmp_path / "model.gguf"), "Q4_0")
    with closing(load(path, kernels="moorage", speculation=False)) as loaded:
        placement, log = loaded.placement(), loaded.session.weights.log.text
    planned = measure(path, kernels="moorage")
    assert set(re.findall(r"(\S+) model buffer size", log)) == {"CPU_Mapped"}
    assert planned.kernels == placement.kernels
    assert planned.devices[0].weights_bytes == pytest.approx(placement.devices[0].weights_bytes, abs=64)
    assert placement.devices[0].weights_bytes < path.stat().st_size


def test_a_type_that_the_engine_may_repack_is_not_reported_as_moorages(tmp_path):
    shape = Blueprint(
        architecture="llama",
        blocks=2,
        width=256,
        feed_forward=512,
        heads=2,
        kv_heads=2,
        vocabulary=512,
        context=512,
    )
    path, kernels = write_random(tmp_path / "model.gguf", shape), cpu_engine().cpu_kernels
    choose = kernels.choose
    with mock.patch.object(
        kernels, "choose", lambda work, settings: (Kernel(work=work[0]), *choose(work[1:], settings))
    ):
        main, other, _ = measure(path, kernels="moorage").kernels
    assert (main.work, other.work, other.by) == ("Q4_K", "Q6_K", "engine")


def test_a_model_and_its_draft_each_get_the_kernels_for_their_own_type(tmp_path):
    source = str(tiny.write_model(tmp_path / "f32.gguf"))
    for kind in ("Q5_0", "Q4_0"):
        quantize(source, str(tmp_path / f"{kind}.gguf"), kind)
    kernels = measure(tmp_path / "Q5_0.gguf", draft=tmp_path / "Q4_0.gguf", kernels="moorage").kernels
    assert {"Q5_0", "Q4_0"} <= {kernel.work for kernel in kernels if kernel.by == "moorage"}


def test_rows_that_no_kernel_takes_are_reported(tmp_path):
    def narrow(tensors):
        tensors |= {name: each[:, :4] for name, each in tensors.items() if name.endswith("ssm_dt")}
        tensors |= {name: each[12:] for name, each in tensors.items() if name.endswith("ssm_x")}

    path = write_tiny(tmp_path / "model.gguf", "recurrent", edit=narrow)
    GGUFReader(path, "r+").fields["mamba.ssm.time_step_rank"].parts[-1][0] = 4
    assert [(each.work, each.by) for each in measure(path, kernels="moorage").kernels][:2] == [
        ("F32", "moorage"),
        ("some F32", "engine"),
    ]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"kv_cache": "q4_0"}, "Moorage has none"),
        ({"flash_attention": False}, "flash_attention = false"),
        ({"extra": {"kv_cache_v": "q8_0"}}, "its keys and values have different types"),
    ],
)
def test_attention_that_is_left_to_the_engine_says_why(settings, why, tmp_path):
    *_, attention = measure(tiny.write_model(tmp_path / "model.gguf"), **settings).kernels
    assert (attention.by, attention.detail) == ("engine", why)
