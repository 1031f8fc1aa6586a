"""The product that core validates a device with, and quantising."""

import numpy as np
import pytest

from moorage.sdk import BadRequestError, MoorageError
from moorage.sdk.gguf import read_header
from tests.engine.loading import cpu_engine, decode, measure


@pytest.mark.parametrize(
    ("weight_type", "least", "most"),
    [("f32", 0, 1e-5), ("f16", 1e-5, 1e-3), ("q8_0", 1e-3, 0.02), ("q4_K", 0.02, 0.1)],
)
def test_a_product_is_as_exact_as_its_weights_allow(weight_type, least, most):
    random = np.random.default_rng(0)
    weights, inputs = (
        random.standard_normal((96, 512), np.float32),
        random.standard_normal((7, 512), np.float32),
    )
    (cpu,) = cpu_engine().devices()
    expected = inputs @ weights.T
    error = np.linalg.norm(cpu_engine().multiply(cpu, weights, inputs, weight_type) - expected)
    assert weight_type in cpu_engine().weight_types
    assert least <= error / np.linalg.norm(expected) < most


def test_the_cpu_lists_what_the_build_uses():
    (cpu,) = cpu_engine().devices()
    assert cpu.kind == "cpu"
    assert {"sse3", "neon"} & set(cpu.features)


def test_a_quantised_model_is_smaller_and_predicts_alike(load, tmp_path, tiny_model):
    target = tmp_path / "small.gguf"
    assert cpu_engine().quantize(str(tiny_model), str(target), "q8_0")
    assert {tensor.type for tensor in read_header(target).tensors if len(tensor.shape) == 2} == {"Q8_0"}
    before, after = (decode(load(path).session, [1, 80, 90]) for path in (tiny_model, target))
    assert np.corrcoef(before, after)[0, 1] > 0.99


@pytest.mark.parametrize("quantization", ["Q4_0", "IQ4_NL"])
def test_weights_that_the_cpu_repacks_are_counted_as_they_load(load, tmp_path, tiny_model, quantization):
    target = tmp_path / "small.gguf"
    cpu_engine().quantize(str(tiny_model), str(target), quantization)
    padding = 32 * len(read_header(target).tensors)
    assert load(target).placement().total_bytes == pytest.approx(measure(target).total_bytes, abs=padding)


def test_an_unknown_quantisation_lists_the_known(tmp_path, tiny_model):
    with pytest.raises(BadRequestError, match=r'"Q9".*Q4_K_M'):
        cpu_engine().quantize(str(tiny_model), str(tmp_path / "out.gguf"), "Q9")


def test_a_failed_quantisation_leaves_no_file(tmp_path, tiny_model):
    once, twice = tmp_path / "once.gguf", tmp_path / "twice.gguf"
    cpu_engine().quantize(str(tiny_model), str(once), "Q8_0")
    with pytest.raises(MoorageError, match=r"requantizing.*Start from F32"):
        cpu_engine().quantize(str(once), str(twice), "Q4_0")
    assert not twice.exists()
