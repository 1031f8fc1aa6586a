"""Models, their growth, cached prefixes and the copies of those all draw on one budget."""

import sys
from contextlib import closing

import pytest

from moorage.core.serving.ram import fair_shares
from moorage.sdk import GIB, MIB
from moorage.sdk.testing.hollow import Blueprint
from moorage.sdk.testing.random_model import write_random
from tests.core import talk
from tests.engine.limited import SimulatedLimit

HEAVY_CACHE = Blueprint(
    architecture="llama", blocks=32, width=256, feed_forward=256, heads=8, kv_heads=8, head_size=128,
    vocabulary=512, context=2048,
)  # fmt: skip
"""128 KiB of KV cache for each token."""


@pytest.mark.parametrize(
    ("total", "wants", "shares"),
    [(90, [99, 99, 99], [30, 30, 30]), (90, [99, 10, 0], [80, 10, 0]), (90, [5, 6], [5, 6]), (0, [1], [0])],
)
def test_caches_get_equal_shares_and_no_more_than_they_want(total, wants, shares):
    assert fair_shares(total, wants) == shares


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_three_models_and_their_prefixes_stay_within_a_simulated_limit(serve, tmp_path):
    limit = SimulatedLimit(tmp_path / "root", GIB)
    models = {name: write_random(tmp_path / f"{name}.gguf", HEAVY_CACHE) for name in "abc"}
    tables = "".join(f"[models.{name}]\nsource = '{model}'\n" for name, model in models.items())
    server = serve(f"[server]\ndefault_context = 512\n[defaults]\nthreads = 1\n{limit.config}{tables}")

    def ask(name, number, length=200):
        body = {"model": name, "prompt": [300 + number] * length, "max_tokens": 1}
        return server.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    with closing(limit.follow(server)):
        for name in "abc":
            for number in range(14):
                ask(name, number)
        assert talk.loaded(server).keys() == {*"abc"}
        ask("b", 20, length=900)
        assert server.wait_for("context_resized")["model"] == "b"
        for name in "abc":
            server.http.post("/moorage/unload", json={"model": name})
        assert ask("c", 13) > 190, "the latest prefix outlives its model"
    assert 500 * MIB < limit.peak < GIB
