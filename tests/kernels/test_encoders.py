"""The kernels that only an embedder, a reranker or a projector uses."""

import numpy as np
import pytest
from hypothesis import given

from moorage.plugins.llama.kernels.nodes import Gelu, Norm, Product, Stored
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE
from tests.kernels.cases import assert_close, linked, random_case, run
from tests.kernels.test_kernels_properties import each_set, few, randoms, threads


@each_set
@pytest.mark.parametrize("work", [ENCODER, ROW_WISE])
@few
@given(randoms, threads)
def test_any_shape(instructions, work, random, threads):
    case = random_case(random, work)
    assert_close(run(linked(work, instructions), case, threads), case.answer(), work)


@pytest.mark.parametrize("kind", [Gelu, Norm])
def test_numpy_means_by_each_what_the_engine_does(kind):
    case = kind(np.random.default_rng(0).normal(1, 3, (1, 2, 3, 64)).astype(np.float32))
    np.testing.assert_allclose(run(None, case), case.answer(), rtol=2e-3, atol=2e-4)


@each_set
@pytest.mark.parametrize("outlier", [1, 100])
def test_products_are_as_precise_as_with_the_engines_f16_inputs(instructions, outlier):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((1, 50, 384), np.float32)
    inputs[..., 7] *= outlier
    case = Product(Stored.of(random.standard_normal((1, 100, 384)), "F16"), inputs)
    ours, engines = (run(kernel, case) - case.answer() for kernel in (linked(ENCODER, instructions), None))
    assert ours.std() < engines.std()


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
