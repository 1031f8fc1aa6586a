"""Each kernel, on each instruction set that this processor has, against numpy."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.plugins.llama.kernels.catalog import CACHE_TYPES, INSTRUCTION_SETS, WEIGHT_TYPES
from moorage.plugins.llama.kernels.codegen.formats import FORMATS
from moorage.plugins.llama.kernels.codegen.targets import TARGETS
from moorage.plugins.llama.kernels.codegen.values import VALUE_TYPES
from moorage.plugins.llama.kernels.nodes import Attending, Product, Stored
from moorage.plugins.llama.kernels.settings import InstructionSet
from tests.kernels.cases import RUNNABLE, assert_close, linked, random_attention, random_product, run

randoms, threads = st.integers(0, 2**32).map(np.random.default_rng), st.integers(1, 16)
few = settings(max_examples=settings.default.max_examples // 6)
each_set = pytest.mark.parametrize("instructions", RUNNABLE)
each_type = pytest.mark.parametrize("kind", WEIGHT_TYPES)
each_cache = pytest.mark.parametrize("kind", CACHE_TYPES)


def test_the_catalog_lists_what_can_be_generated():
    assert (tuple(FORMATS), tuple(VALUE_TYPES)) == (WEIGHT_TYPES, CACHE_TYPES)
    assert tuple(TARGETS) == tuple(INSTRUCTION_SETS) == get_args(InstructionSet)


@each_set
@each_type
@few
@given(randoms, threads)
def test_products_of_any_shape(instructions, kind, random, threads):
    case = random_product(random, kind)
    assert_close(run(linked(kind, instructions), case, threads), case.answer())


@each_set
@each_type
def test_a_token_gets_the_same_bits_whatever_its_neighbours_hold(instructions, kind):
    random, kernel = np.random.default_rng(0), linked(kind, instructions)
    weights = Stored.of(random.standard_normal((1, 45, 768)), kind)
    inputs = random.standard_normal((1, 211, 768), np.float32)
    inputs[0, 0], inputs[0, 1], inputs[0, 2] = 0, inputs[0, 1] * 1e-42, inputs[0, 2] * 1e30
    inputs[0, 3:6, 300] = np.inf, -np.inf, np.nan
    together = run(kernel, Product(weights, inputs), 3)[0, 0]
    assert not together[0].any() and np.abs(together[1]).max() < 1e-30
    assert not np.isfinite(together[3:6]).any()
    for token in (2, 6, 7, 100, 210):
        alone = Product(weights, inputs[:, token : token + 1])
        assert np.array_equal(run(kernel, alone)[0, 0, 0], together[token])
        assert np.abs(together[token] - alone.answer()).max() < 0.04 * alone.answer().std()


@each_set
@each_cache
@settings(max_examples=settings.default.max_examples // 2)
@given(randoms, threads)
def test_attention_of_any_shape(instructions, kind, random, threads):
    case = random_attention(random, kind)
    assert_close(run(linked(f"{kind} attention", instructions), case, threads), case.answer())


@few
@given(randoms)
def test_numpy_means_by_attention_what_the_engine_does(random):
    case = random_attention(random, "F16")
    np.testing.assert_allclose(run(None, case), case.answer(), atol=0.02)


@each_set
@each_cache
@few
@given(randoms, threads, st.sampled_from([40, 200, 1000]), st.sampled_from([2, 9, 150]))
def test_attention_gives_the_same_bits_in_any_batch_and_any_cells(
    instructions, kind, random, threads, window, tokens
):
    kernel, length = linked(f"{kind} attention", instructions), 400
    keys, values = (Stored.of(random.standard_normal((length, 2, 32)), kind).data for _ in range(2))
    queries = random.standard_normal((length, 4, 32), np.float32)

    def attend(asking, positions, threads):
        """A position of -1 is another sequence's cell, which is full of NaN."""
        behind, foreign = asking[:, None] - positions, positions[:, None, None] < 0
        visible = (positions >= 0) & (behind >= 0) & (behind < window)
        case = Attending(
            queries=queries[None, asking],
            keys=Stored(kind, np.where(foreign, np.uint8(255), keys[positions])),
            values=Stored(kind, np.where(foreign, np.uint8(255), values[positions])),
            mask=np.where(visible, 0, -np.inf).astype(np.float16)[None],
            positions=np.where(positions < 0, 7, positions).astype(np.int32),
        )
        return run(kernel, case, threads)[0]

    asking = np.arange(length - tokens, length)
    together = attend(asking, random.permutation([*range(length), *[-1] * 77]), threads)
    for index in {0, tokens // 2, tokens - 1}:
        alone = attend(asking[index : index + 1], np.arange(asking[index] + 1), 1)
        assert np.array_equal(alone[0], together[index])


@each_set
def test_attention_with_nothing_to_see_and_with_what_is_not_a_number(instructions):
    keys, values = np.ones((2, 4, 1, 32))
    keys[1], values[2], values[3] = np.nan, np.inf, 3
    case = Attending(
        queries=np.ones((1, 5, 1, 32), np.float32),
        keys=Stored.of(keys, "F16"),
        values=Stored.of(values, "F16"),
        mask=np.where(np.eye(5, 4), 0, -np.inf).astype(np.float16)[None],
    )
    found = run(linked("F16 attention", instructions), case)[0, :, 0, 0]
    np.testing.assert_array_equal(found, [1, np.nan, np.inf, 3, 0])
