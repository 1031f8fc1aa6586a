"""The same claims on real NVIDIA cards, held against NVML. They use the backends that are installed."""

import json

import pytest
from msgspec import structs

from moorage.core.config.loading import start
from moorage.plugins.llama.backends.cuda.nvml import bindings
from moorage.sdk import GIB, MIB
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.hollow import BLUEPRINTS
from moorage.sdk.testing.random_model import write_random
from tests.devices.harbour import gpus

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def nvml():
    found = bindings()
    if found is None:
        pytest.skip("needs an NVIDIA GPU")
    return found


@pytest.fixture(scope="module")
def server(nvml, tmp_path_factory):
    """Its model is generated, so these tests need no network."""
    shape = structs.replace(BLUEPRINTS["llama-8b"], blocks=4, width=1024, heads=8, vocabulary=4096)
    model = write_random(tmp_path_factory.mktemp("model") / "random.gguf", shape)
    installed = start(None).config
    paths = [f"{installed.home}/backends", *installed.backends.paths]
    config = f"""
[backends]
paths = {json.dumps(paths)}
[models.strict]
source = {json.dumps(str(model))}
placement = "gpu"
threads = 1
"""
    with LiveServer(config, tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="module")
def cards(server):
    inventory = server.http.get("/moorage/devices").json()
    cards = [card for card in gpus(inventory) if card["id"].startswith("cuda:")]
    assert cards, inventory["problems"]
    return cards


def memory(nvml, card):
    return nvml.device_get_memory_info_v2(nvml.device_get_handle_by_uuid(card["uuid"]))


def test_each_card_is_described_as_nvml_describes_it(nvml, cards):
    for card in cards:
        assert card["total_bytes"] == pytest.approx(memory(nvml, card).total, rel=0.1)
        assert card["free_bytes"] == pytest.approx(memory(nvml, card).free, abs=GIB)


def test_a_model_takes_the_memory_that_is_reported_and_gives_it_back(nvml, server, cards):
    if not any(card["usable"] for card in cards):
        if all(problem["code"] == "backend_missing" for card in cards for problem in card["problems"]):
            pytest.skip("needs a backend: run `moorage backend install cuda`")
        pytest.fail(f"No card passed: {cards}")
    before = {card["id"]: memory(nvml, card).free for card in cards}
    options = {"num_predict": 4, "temperature": 0}
    body = {"model": "strict", "prompt": "The capital of France is", "raw": True, "options": options}
    reply = server.http.post("/api/generate", json=body | {"stream": False})
    assert reply.json()["eval_count"] == 4
    assert reply.headers["X-Moorage-Placement"] == "5/5"

    (model,) = server.http.get("/api/ps").json()["models"]
    uses = model["placement"]["devices"]
    reported = {use["id"]: use["weights_bytes"] + use["kv_bytes"] + use["compute_bytes"] for use in uses}
    for card in cards:
        taken, counted = before[card["id"]] - memory(nvml, card).free, reported.get(card["id"], 0)
        # The driver's own share must fit in the default reserve, and an unused card must lose nothing.
        assert -32 * MIB <= taken - counted <= (GIB if counted else 32 * MIB)

    server.http.post("/api/generate", json={"model": "strict", "keep_alive": 0}).raise_for_status()
    server.wait_for("model_unloaded")
    for card in cards:
        assert memory(nvml, card).free == pytest.approx(before[card["id"]], abs=32 * MIB)
