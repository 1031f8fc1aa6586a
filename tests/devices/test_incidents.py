"""Machines on which people were told "100% GPU" while the CPU did the work. All cards are simulated."""

import json
import shutil
import sys
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from moorage.sdk import GIB, MIB
from moorage.sdk.testing import run_cli
from moorage.sdk.testing.rig import Card
from tests.devices.harbour import RTX_3090, Harbour, config_for, fault_codes, faults, gpus
from tests.devices.trees import host, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated GPUs need Linux")

RTX_5090 = Card(name="NVIDIA GeForce RTX 5090", architecture="12.0", total=32 * GIB, free=int(30.9 * GIB))
TESLA_P40 = Card(name="Tesla P40", architecture="6.1")
QUADRO_M6000 = Card(name="Quadro M6000", architecture="5.2")


def doctor(rig, home, *arguments, config="", **variables):
    return run_cli(
        "doctor", *arguments, home=home, config=config_for(rig) + config, env=rig.environment | variables
    )


def by_code(holder):
    return {problem["code"]: problem for problem in holder["problems"]}


def test_a3_a4_a5_b3_notices_are_given_and_do_not_degrade_the_server(rig, tmp_path):
    rig.plug(RTX_3090, RTX_3090, Card(architecture="gfx1036", total=512 * MIB, gtt=32 * GIB, integrated=True))
    rig.add_backend()
    stray = write(rig.root, {"usr/lib64/libcuda.so.535.183.01": ""}) / "usr/lib64/libcuda.so.535.183.01"
    # No processor has both, so no build of the engine does.
    processor = host(tmp_path / "host", cpus=1, flags="amx_int8 sve")
    config = config_for(rig) + f"[plugins.cpu]\nroot = {json.dumps(str(processor))}\n"
    with Harbour(rig, config, tmp_path / "home", USE_GPU="1", OLLAMA_FORCE_GPU="1") as server:
        cpu, *cards, radeon = server.inventory()["devices"]
        health = server.health()
    assert [card["usable"] for card in (cpu, *cards)] == [True] * 3
    assert health["status"] == "ok"

    unused = by_code(cpu)["instructions_unused"]
    assert "SVE" in unused["message"] or "AMX_INT8" in unused["message"]
    assert "--no-binary" in unused["remedy"]

    unknown = [problem for problem in health["problems"] if problem["code"] == "unknown_setting"]
    for variable in ("USE_GPU", "OLLAMA_FORCE_GPU"):
        assert any(variable in p["message"] and 'placement = "gpu"' in p["remedy"] for p in unknown)

    assert (radeon["usable"], list(by_code(radeon))) == (False, ["device_too_small"])

    duplicated = by_code(health)["driver_duplicated"]["message"]
    assert f"{rig.libraries / 'libcuda.so.1'} was loaded, not " in duplicated
    assert str(stray) in duplicated


def test_b1_after_an_upgrade_left_no_backend_the_cards_are_known_to_have_worked(rig, tmp_path):
    rig.plug(*[RTX_5090] * 4, driver="12.8", nvml=False)
    folder = rig.add_backend("cuda-12", ["12.0"])
    days = {f"{datetime.now(UTC):%Y-%m-%d}"}
    before = doctor(rig, tmp_path / "home")
    days.add(f"{datetime.now(UTC):%Y-%m-%d}")
    assert before.returncode == 0
    assert "proved on cuda:0, cuda:1, cuda:2, cuda:3" in before.stdout
    assert before.stdout.endswith("4 of 4 GPUs proved; no faults.\n")

    shutil.rmtree(folder)
    with Harbour(rig, config_for(rig), tmp_path / "home") as server:
        cards = gpus(server.inventory())
        after = server.cli("doctor")
    for card in cards:
        (problem,) = faults(card)
        assert problem["code"] == "backend_missing"
        assert any(f"validated before, on {day}" in problem["message"] for day in days)
        assert '"cuda-12"' in problem["message"]
    assert (len(cards), after.returncode) == (4, 1)
    assert after.stdout.count("`moorage backend install cuda`") == 1
    assert "pip install" not in after.stdout  # a GPU wheel in place of the engine may not even import


def test_c3_the_named_backend_is_obeyed_or_refused_with_the_reason(rig, tmp_path, chat_model):
    rig.plug(TESLA_P40, QUADRO_M6000, nvml=False)
    rig.add_backend("cuda-11", ["5.2", "6.1"])
    rig.add_backend("cuda-12", ["6.1"])
    models = {
        "obeyed": 'backend = "cuda-12"',
        "unsuited": 'backend = "cuda-12"\ndevices = ["cuda:1"]',
        "absent": 'backend = "cuda-13"',
    }
    with Harbour(rig, config_for(rig, chat_model, **models), tmp_path / "home") as server:
        assert [card["backends"] for card in gpus(server.inventory())] == [
            ["cuda-11", "cuda-12"],
            ["cuda-11"],
        ]
        assert faults(server.health()) == []
        unsuited, absent = server.ask("unsuited"), server.ask("absent")
        server.ask("obeyed").raise_for_status()
        used = [
            (use["id"], use["backend"]) for use in server.loaded()["placement"]["devices"] if use["layers"]
        ]
    assert used == [("cuda:0", "cuda-12")]
    assert (unsuited.status_code, absent.status_code) == (503, 503)
    assert "built for compute capability 6.1, not 5.2" in unsuited.json()["error"]
    assert '"cuda-13", which is not installed' in absent.json()["error"]


def test_a_bad_card_costs_no_other_and_cards_listed_backwards_keep_their_own_memory(
    rig, tmp_path, chat_model
):
    rig.plug(replace(RTX_3090, free=GIB), RTX_3090, replace(RTX_3090, free=8 * GIB), RTX_3090, nvml=False)
    rig.add_backend(reverse=True)
    rig.fail("kernel", "wrong", card=1)
    config = config_for(rig, chat_model)
    with Harbour(rig, config, tmp_path / "home", CUDA_VISIBLE_DEVICES="0,1,2") as server:
        cards = gpus(server.inventory())
        server.ask("strict").raise_for_status()
        model = server.loaded()
        ledger = rig.ledger(model["pid"])
    assert [(card["free_bytes"], fault_codes(card)) for card in cards] == [
        (GIB, set()),
        (RTX_3090.free, {"wrong_result"}),
        (8 * GIB, set()),
    ]
    assert [use["id"] for use in model["placement"]["devices"] if use["layers"]] == ["cuda:2"]
    assert [index for index, use in ledger.items() if use.nodes] == [2]
    assert rig.ledger()[3].peak_bytes == 0


def test_a_radeon_card_is_chosen_over_a_larger_integrated_gpu_that_is_listed_first(rig, tmp_path, chat_model):
    apu = Card(architecture="gfx1151", total=512 * MIB, gtt=32 * GIB, integrated=True)
    rig.plug(apu, Card(architecture="gfx1100", total=8 * GIB))
    rig.add_backend("rocm", ["gfx1100", "gfx1151"], kind="rocm")
    with Harbour(
        rig, config_for(rig, chat_model), tmp_path / "home", ROCM_PATH=f"{rig.root}/opt/rocm"
    ) as server:
        assert [card["backends"] for card in gpus(server.inventory())] == [["rocm"], ["rocm"]]
        server.ask("strict").raise_for_status()
        model = server.loaded()
        ledger = rig.ledger(model["pid"])
    assert [use["id"] for use in model["placement"]["devices"] if use["layers"]] == ["rocm:1"]
    assert (ledger[0].bytes, model["size_vram"]) == (0, pytest.approx(ledger[1].bytes, rel=0.01))


@pytest.mark.slow
def test_doctor_tells_of_a_fault_that_only_the_running_server_has(rig, tmp_path):
    rig.plug(RTX_3090, nvml=False)
    rig.add_backend()
    with Harbour(rig, config_for(rig), tmp_path / "home", CUDA_VISIBLE_DEVICES="all") as server:
        server.inventory()
        result = doctor(rig, tmp_path / "home", "--json", MOORAGE_HOST=server.url)
    report = json.loads(result.stdout)
    assert (result.returncode, gpus(report)[0]["usable"]) == (1, True)
    (problem,) = faults(report)
    assert problem["message"].startswith('In the running server: CUDA_VISIBLE_DEVICES="all" hides')


@pytest.mark.slow
@pytest.mark.parametrize(("damage", "codes"), [(None, set()), ("dependency", {"dependency_missing"})])
def test_doctor_judges_an_engine_with_cuda_linked_in(rig, tmp_path, damage, codes):
    rig.plug(RTX_3090, nvml=False)
    rig.link_backend(damage=damage)
    result = doctor(rig, tmp_path / "home", "--json")
    (card,) = gpus(json.loads(result.stdout))
    assert (result.returncode, fault_codes(card)) == (len(codes), codes)
    assert card["backends"] == ([] if damage else ["cuda-builtin"])
    assert ("libcublas.so.99" in result.stdout) == bool(damage)


def test_doctor_gives_one_fix_for_a_radeon_card_that_rocm_cannot_reach(rig, tmp_path):
    rig.plug(Card(architecture="gfx1100"), Card(architecture="gfx1036", total=512 * MIB, integrated=True))
    rig.add_backend("rocm", ["gfx1100"], kind="rocm")
    (rig.root / "dev/kfd").unlink()
    result = doctor(rig, tmp_path / "home")
    assert (result.returncode, result.stdout.count("Fix: Load the amdgpu")) == (1, 1)
    assert result.stdout.endswith("0 of 1 GPUs proved; 1 fault.\n")
