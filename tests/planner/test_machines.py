"""Machines that people have, as simulated cards, with weightless models and the real engine's dry runs."""

import json

import pytest

from moorage.sdk import GIB, MIB
from moorage.sdk.testing.rig import Card
from tests.library.ollama_files import as_ollama_has_gemma3, put_in_store


def card(name, architecture, free, gigabytes_a_second=900):
    total, bandwidth = round(free + 0.5) * GIB, gigabytes_a_second * 10**9
    return Card(name=name, architecture=architecture, total=total, free=int(free * GIB), bandwidth=bandwidth)


RTX_2080_TI = card("RTX 2080 Ti", "7.5", 21.7, 616)
RTX_3090 = card("RTX 3090", "8.6", 23.4, 936)
RTX_5090 = card("RTX 5090", "12.0", 30.9, 1792)
P40 = card("Tesla P40", "6.1", 23.7, 346)
M6000 = card("Quadro M6000", "5.2", 23.8, 317)
T4 = card("Tesla T4", "7.5", 14.5, 320)
SMALL = card("Small", "7.5", 7.7)
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


@pytest.fixture
def machine(rig, serve, hollow, large_host):
    """Start a server on some cards."""
    gemma = f"source = {hollow['gemma3-27b']}, projector = {hollow['projector']}, context = 40000"
    models = f"""
        [plugins]
        disable = ["registry"]  # a name that is missing must not be looked up on the network

        [models]
        llama = {{ source = {hollow["llama-70b"]} }}
        qwen2 = {{ source = {hollow["qwen2-32b"]} }}
        qwen3 = {{ source = {hollow["qwen3-32b"]} }}
        experts = {{ source = {hollow["qwen3-30b-a3b"]} }}
        gemma = {{ {gemma} }}
        blind = {{ {gemma}, vision = false }}
        strict = {{ source = {hollow["llama-8b"]}, placement = "gpu", context = "32k" }}
        pinned = {{ source = {hollow["llama-8b"]}, placement = "gpu", devices = ["cuda:1"] }}
    """

    def start(*cards, **variables):
        rig.plug(*cards, driver="12.8", weightless=True)
        rig.add_backend("cuda", sorted({card.architecture for card in cards}))
        return serve(rig.config + large_host + models, rig.environment | variables)

    return start


def plan(server, model, **overrides):
    reply = server.http.post("/moorage/plan", json={"model": model, **overrides})
    assert reply.status_code == 200, reply.text
    return reply.json()


def cards_of(plan):
    return {use["id"]: use for use in plan["devices"] if use["id"] != "cpu"}


def mebibytes(use):
    return (use["weights_bytes"] + use["kv_bytes"] + use["compute_bytes"]) / MIB


def is_whole(plan):
    return plan["fits"] and plan["gpu_layers"] == plan["layers"]


def test_a_kv_cache_that_is_too_large_is_named_with_the_context_and_the_type_that_fit(machine):
    server = machine(RTX_2080_TI, RTX_2080_TI)
    asked = plan(server, "qwen2", context=131072)
    assert asked["fits"]
    assert 0 < asked["gpu_layers"] < 65
    assert asked["context"] == 131072
    assert "32.0 GiB of KV cache" in asked["reasons"][0]
    assert "The KV cache for a context of 131,072 is what does not fit" in asked["reasons"][0]

    smaller, quantised = asked["alternatives"]
    assert (quantised["change"], quantised["gpu_layers"]) == ({"kv_cache": "q8_0"}, 65)
    assert is_whole(plan(server, "qwen2", context=131072, kv_cache="q8_0"))
    assert is_whole(plan(server, "qwen2", **smaller["change"]))
    assert not is_whole(plan(server, "qwen2", context=int(smaller["change"]["context"] * 1.05)))


def test_a_model_that_fits_one_card_leaves_three_free(machine):
    server = machine(*[RTX_5090] * 4)
    found = plan(server, "qwen3", context=30720, kv_cache="q8_0")
    [use] = cards_of(found).values()
    assert use["layers"] == 65
    assert use["weights_bytes"] / MIB == pytest.approx(18424, abs=1)
    assert use["kv_bytes"] / MIB == pytest.approx(4085, abs=5)
    assert sum("is left free" in reason for reason in found["reasons"]) == 3


def test_old_cards_share_the_one_backend_that_drives_both(machine, rig):
    rig.add_backend("a-newer-cuda", ("6.1", "8.6"))
    server = machine(P40, M6000)
    found = plan(server, "llama", context=2048)
    assert (found["gpu_layers"], found["layers"], found["backend"]) == (81, 81, "cuda")
    assert [mebibytes(use) for use in cards_of(found).values()] == pytest.approx([19400] * 2, rel=0.05)


def test_a_slow_card_joins_two_fast_ones_only_when_it_is_needed(machine):
    server = machine(M6000, RTX_3090, RTX_3090)
    short, long = plan(server, "llama", context=2048), plan(server, "llama", context=49152)
    assert is_whole(short)
    assert is_whole(long)
    assert cards_of(short).keys() == {"cuda:1", "cuda:2"}
    slow, *fast = (cards_of(long)[f"cuda:{index}"]["layers"] for index in range(3))
    assert 0 < slow < min(fast)


def test_the_output_layer_and_the_projector_find_room_and_vision_can_be_left_out(machine):
    server = machine(T4, T4)
    seeing, blind = plan(server, "gemma"), plan(server, "blind")
    assert (seeing["gpu_layers"], seeing["layers"], seeing["reasons"]) == (63, 63, [])
    assert all(mebibytes(use) * MIB <= T4.free - GIB for use in cards_of(seeing).values())
    with_it, without = (sum(use["weights_bytes"] for use in cards_of(p).values()) for p in (seeing, blind))
    assert (with_it - without) / MIB == pytest.approx(810, abs=20)


def test_a_gemma_in_ollamas_layout_is_planned_as_its_twin_with_no_translation(machine, hollow, tmp_path):
    pair = (json.loads(hollow[name]) for name in ("gemma3-27b", "projector"))
    put_in_store(tmp_path / "ollama", "gemma3", as_ollama_has_gemma3(tmp_path / "g.gguf", *pair, hollow=True))
    server = machine(T4, T4, OLLAMA_MODELS=str(tmp_path / "ollama"))
    found, twin = plan(server, "gemma3", context=40000), plan(server, "gemma")
    assert (found["gpu_layers"], found["layers"], found["reasons"]) == (63, 63, [])
    assert [*map(mebibytes, found["devices"])] == pytest.approx([*map(mebibytes, twin["devices"])], abs=5)
    assert "translated on first use" in server.cli("list", "gemma3").stdout


def test_with_vision_left_out_an_image_is_refused_and_text_is_served(serve, chat_model, hollow):
    files = f"source = {json.dumps(str(chat_model))}\nprojector = {hollow['projector']}"
    server = serve(f"[models.blind]\n{files}\nvision = false\ncontext = 256\nthreads = 1")
    body = {"model": "blind", "prompt": "Hello", "stream": False, "options": {"num_predict": 1}}
    refused = server.http.post("/api/generate", json=body | {"images": [PIXEL]})
    assert refused.status_code == 400
    assert "vision" in refused.json()["error"]
    assert server.http.post("/api/generate", json=body).status_code == 200


@pytest.mark.slow
def test_a_sliding_window_is_counted_layer_by_layer(machine):
    server = machine(RTX_5090)
    [use] = cards_of(plan(server, "blind", context=131072, kv_cache="q8_0", parallel=1)).values()
    cell = 2 * 16 * 128 * 34 // 32  # keys and values of 16 heads, in blocks of 32 that take 34 bytes
    whole_context, window_and_batch = 131072, 1024 + 512
    assert use["kv_bytes"] == pytest.approx(cell * (10 * whole_context + 52 * window_and_batch), rel=0.001)


def test_experts_go_to_ram_before_layers(machine):
    server = machine(SMALL)
    found = plan(server, "experts")
    assert is_whole(found)
    assert f"The experts of {found['cpu_experts']} layers stay in RAM" in found["reasons"][0]
    left = SMALL.free - GIB - mebibytes(cards_of(found)["cuda:0"]) * MIB
    assert 0 <= left < 375 * MIB  # what the experts of one more layer weigh


def test_gpu_only_fails_at_once_with_the_sizes_and_what_would_fit(machine):
    server = machine(SMALL)
    found = plan(server, "strict")
    assert not found["fits"]
    assert [set(offer["change"]) for offer in found["alternatives"]] == [{"context"}, {"kv_cache"}]
    refused = server.http.post("/api/generate", json={"model": "strict"})
    assert refused.status_code == 503
    assert "4.0 GiB of KV cache" in refused.text
    assert "cuda:0 has 7.7 GiB free" in refused.text
    assert server.http.get("/api/ps").json()["models"] == []


@pytest.mark.slow
def test_a_pinned_model_never_spills_to_another_card(machine):
    server = machine(RTX_3090, SMALL)
    assert cards_of(plan(server, "pinned")).keys() == {"cuda:1"}
    too_large = plan(server, "pinned", context=65536)
    assert not too_large["fits"]
    assert "cuda:0" not in cards_of(too_large)


@pytest.mark.slow
def test_a_discrete_card_wins_over_a_larger_integrated_one(machine):
    server = machine(Card(name="Shared", integrated=True, total=32 * GIB), SMALL)
    assert cards_of(plan(server, "strict", context=4096)).keys() == {"cuda:1"}


def test_the_command_draws_a_bar_for_each_device_and_passes_errors_on(machine):
    server = machine(SMALL)
    shown = server.cli("plan", "strict")
    assert shown.returncode == 1
    assert "Asking the server at" in shown.stderr
    assert shown.stdout.startswith("strict does not fit: 26 of 33 layers on GPUs, context 32,768\n")
    title, bar, legend = shown.stdout.split("\n\n")[1].splitlines()
    assert title == "cuda:0  Small, 8.0 GiB, backend cuda: 26 layers"
    assert list(dict.fromkeys(bar.strip())) == list("█▓▒·░")
    assert all(part in legend for part in ("weights", "KV", "compute", "free"))
    assert 'kv_cache = "q8_0" puts 33 of 33 layers on GPUs' in shown.stdout

    missing = server.cli("plan", "not a [name]")
    assert (missing.returncode, missing.stdout) == (1, "")
    assert '"not a [name]" not found' in missing.stderr
    assert server.cli("plan", "strict", "--parallel=0").returncode == 2


def test_the_command_plans_a_path_itself_as_the_server_plans_its_name(machine, hollow):
    server = machine(RTX_3090)
    shown = server.cli("plan", json.loads(hollow["qwen3-32b"]), "--context", "4k", "--json")
    assert shown.returncode == 0, shown.stderr
    assert json.loads(shown.stdout) == plan(server, "qwen3", context=4096)
