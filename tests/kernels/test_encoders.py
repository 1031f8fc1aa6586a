"""The kernels that only an embedder, a reranker or a projector uses."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gguf import PoolingType
from hypothesis import given

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.quantize import quantize
from moorage.plugins.llama.kernels.nodes import Cast, Gelu, Graph, Norm, Pad, Product, Stored
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE
from tests.engine import tiny
from tests.engine.loading import load, measure
from tests.kernels.cases import assert_close, linked, random_case, run
from tests.kernels.test_kernels_properties import each_set, few, randoms, threads


@each_set
@pytest.mark.parametrize("work", [ENCODER, ROW_WISE])
@few
@given(randoms, threads)
def test_any_shape(instructions, work, random, threads):
    case = random_case(random, work)
    assert_close(run(linked(work, instructions), case, threads), case.answer(), work)


@pytest.mark.parametrize("kind", [Gelu, Norm, partial(Pad, zeros=(1, 0, 2)), Cast])
def test_numpy_means_by_each_what_the_engine_does(kind):
    case = kind(np.random.default_rng(0).normal(1, 3, (1, 2, 3, 64)).astype(np.float32))
    np.testing.assert_allclose(run(None, case), case.answer(), rtol=2e-3, atol=2e-4)


@each_set
@pytest.mark.parametrize("outlier", [1, 100])
def test_products_err_less_than_with_inputs_rounded_to_f16(instructions, outlier):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((1, 50, 384), np.float32)
    inputs[..., 7] *= outlier
    case = Product(Stored.of(random.standard_normal((1, 100, 384)), "F16"), inputs)
    rounded = Product(case.weights, inputs.astype(np.float16)).answer()
    found = run(linked(ENCODER, instructions), case)
    assert (found - case.answer()).std() < (rounded - case.answer()).std()


@each_set
def test_the_largest_sums_do_not_overflow(instructions):
    rows = np.array([[np.ones(128), -np.ones(128), np.eye(128)[3], np.zeros(128)]], np.float32) * 60000
    case = Product(Stored.of(rows, "F16"), rows)
    assert_close(run(linked(ENCODER, instructions), case), case.answer(), ENCODER)


@each_set
def test_a_token_gets_the_same_bits_alone_as_beside_one_that_is_not_a_number(instructions):
    random, kernel = np.random.default_rng(0), linked(ENCODER, instructions)
    weights = Stored.of(random.standard_normal((1, 70, 256)), "F16")
    inputs = random.standard_normal((1, 20, 256), np.float32)
    inputs[0, 8, 200] = np.nan
    together = run(kernel, Product(weights, inputs), 3)[0, 0]
    assert np.isnan(together[8]).all()
    assert np.array_equal(together[9], run(kernel, Product(weights, inputs[:, 9:10]))[0, 0, 0])


@each_set
def test_a_view_of_a_cache_is_declined(instructions):
    with closing(Graph()) as graph:
        whole, inputs = (graph.tensor(np.ones((4, 128), kind)) for kind in (np.float16, np.float32))
        view, kernel = ggml.permute(graph.context, whole, 0, 1, 2, 3), linked(ENCODER, instructions)
        assert kernel.accepts(ggml.mul_mat(graph.context, whole, inputs))
        assert not kernel.accepts(ggml.mul_mat(graph.context, view, inputs))


@pytest.mark.parametrize(("pooling", "work"), [(None, set()), (PoolingType.MEAN, {ENCODER, ROW_WISE})])
def test_only_a_model_that_pools_uses_them_and_its_narrow_rows_stay_floats(tmp_path, pooling, work):
    source, path = tiny.write_model(tmp_path / "f32.gguf", pooling=pooling), tmp_path / "f16.gguf"
    quantize(str(source), str(path), "F16")
    assert {kernel.work for kernel in measure(path).kernels} == {"F16", "F16 attention", *work}


def test_a_trained_embedder_uses_them_and_agrees_with_the_engine(embedding_model):
    random, rows = np.random.default_rng(0), {}
    inputs = [random.integers(1000, 20000, length).tolist() for length in (1, 15, 40, 140, 300)]
    for kernels in ("moorage", "engine"):
        with closing(load(embedding_model, kernels=kernels)) as loaded:
            used = {(kernel.work, kernel.by) for kernel in loaded.placement().kernels}
            assert {(ENCODER, kernels), (ROW_WISE, kernels)} <= used
            rows[kernels] = loaded.embedder.embed(inputs)
    errors = np.linalg.norm(rows["moorage"] - rows["engine"], axis=1) / np.linalg.norm(rows["engine"], axis=1)
    assert errors.max() < 0.003
