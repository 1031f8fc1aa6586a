"""The engine's own keys reach it, and a plan counts them."""

from contextlib import closing

import numpy as np
import pytest

from moorage.sdk import combine_adapters
from moorage.sdk.testing import LiveServer
from tests.engine import tiny
from tests.engine.loading import cpu_engine, decode, load, measure, model_of

PROMPT = list(range(3, 40))


def logits_with(path, **extra):
    """Also holds the load against its dry run."""
    loaded = load(path, extra=extra)
    try:
        assert loaded.placement() == measure(path, extra=extra)
        return decode(loaded.session, PROMPT)
    finally:
        loaded.close()


@pytest.mark.parametrize(
    "extra",
    [
        {"rope_scaling": "yarn", "rope_scale": 4.0},
        {"rope_scaling": "linear", "rope_scale": 4.0},
        {"rope_freq_base": 50.0},
    ],
)
def test_rope_settings_change_the_logits(tiny_model, extra):
    assert not np.allclose(logits_with(tiny_model, **extra), logits_with(tiny_model), atol=1e-3)


def test_stretched_positions_allow_a_longer_context(tiny_model):
    def longest(**extra):
        return cpu_engine().inspect(model_of(tiny_model, extra=extra)).trained_context

    assert longest(rope_scaling="yarn", rope_scale=4.0) == 4 * longest()
    assert longest(rope_scaling="yarn", rope_scale=4.0, yarn_orig_ctx=100) == 400


@pytest.mark.parametrize("mode", ["mmap", "mlock", "mmap+mlock", "dio", "none"])
def test_each_load_mode_gives_the_same_logits(tiny_model, mode):
    loaded = load(tiny_model, extra={"load_mode": mode})
    assert f"load_mode = {mode}" in loaded.session.weights.log.text
    assert np.array_equal(decode(loaded.session, PROMPT), logits_with(tiny_model))
    loaded.close()


def test_values_may_have_a_type_of_their_own(tiny_model):
    plain, wide = (
        measure(tiny_model, extra=extra).devices[0].kv_bytes for extra in ({}, {"kv_cache_v": "f32"})
    )
    assert wide == plain * 3 // 2


def test_an_adapter_counts_by_its_scale(tiny_model, tmp_path):
    path = str(tiny.write_adapter(tmp_path / "adapter.gguf"))

    def scaled(*scales):
        with closing(load(tiny_model, adapters=[path])) as loaded:
            loaded.session.use_adapters(
                combine_adapters((loaded.load_adapter(path), each) for each in scales)
            )
            return decode(loaded.session, PROMPT)

    assert np.allclose(scaled(0.0), scaled(), atol=1e-4)
    assert not np.allclose(scaled(0.5), scaled(1.0), atol=0.01)
    assert np.allclose(scaled(0.5, 0.5), scaled(1.0), atol=0.01)


def test_the_keys_are_read_from_a_config_with_paths_from_its_folder(tiny_model, tmp_path):
    tiny.write_adapter(tmp_path / "adapter.gguf")
    config = f"[defaults]\nthreads = 1\n[models.plain]\nsource = '{tiny_model}'\n"
    config += f"[models.tuned]\nsource = '{tiny_model}'\nadapters = [{{ path = 'adapter.gguf', scale = 2 }}]"
    with LiveServer(config, tmp_path) as server:
        asked = {"prompt": "Hi", "max_tokens": 1, "logprobs": 1, "temperature": 0}
        plain, tuned = (
            server.http.post("/v1/completions", json=asked | {"model": name})
            .raise_for_status()
            .json()["choices"]
            for name in ("plain", "tuned")
        )
    assert plain != tuned
