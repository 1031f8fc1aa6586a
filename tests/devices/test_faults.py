"""Each fault, through one real server and the real engine: it is named, and nothing claims a GPU."""

import shutil
import sys

import pytest

from moorage.sdk.testing import wait_until
from moorage.sdk.testing.rig import Rig
from tests.devices.harbour import RTX_3090, Harbour, config_for, fault_codes, faults, gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated GPUs need Linux")


@pytest.fixture(scope="module")
def running(tmp_path_factory, chat_model):
    rig = Rig(tmp_path_factory.mktemp("rig"))
    rig.plug(RTX_3090, nvml=False)
    rig.add_backend()
    with Harbour(rig, config_for(rig, chat_model), tmp_path_factory.mktemp("home")) as server:
        assert gpus(server.inventory())[0]["usable"]
        yield server


@pytest.fixture
def server(running):
    """With a sound card and a backend that is newly installed, and so yet to be validated."""
    running.rig.heal()
    running.rig.add_backend()
    yield running
    running.unload()


FAULTS = {
    "folder missing": ("backend_missing", lambda rig: shutil.rmtree(rig.backends / "cuda")),
    "path missing": ("backend_missing", lambda rig: shutil.rmtree(rig.backends)),
    "A2 folder empty": ("backend_incomplete", lambda rig: rig.add_backend(damage="empty")),
    "A2 partial copy": ("backend_incomplete", lambda rig: rig.add_backend(damage="truncated")),
    "truncated, no record": (
        "backend_incomplete",
        lambda rig: rig.add_backend(damage="truncated", described=False),
    ),
    "dependency": ("dependency_missing", lambda rig: rig.add_backend(damage="dependency")),
    "other engine": ("backend_stale", lambda rig: rig.add_backend(engine_version="0.3.1")),
    "other cards": ("architecture_unsupported", lambda rig: rig.add_backend(architectures=["12.0"])),
    "first kernel aborts": (
        "architecture_unsupported",
        lambda rig: rig.add_backend(architectures=["12.0"], described=False),
    ),
    "driver error": ("driver_unusable", lambda rig: rig.fail("init", 999)),
    "driver crash": ("probe_crashed", lambda rig: rig.fail("init", "crash")),
    "crash on loading": ("probe_crashed", lambda rig: rig.fail("load", "crash")),
    "crash in a kernel": ("probe_crashed", lambda rig: rig.fail("kernel", "crash")),
    "wrong answer": ("wrong_result", lambda rig: rig.fail("kernel", "wrong")),
}


@pytest.mark.parametrize(("code", "inflict"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_and_nothing_claims_a_gpu(server, code, inflict):
    inflict(server.rig)
    inventory = server.inventory()
    (card,) = gpus(inventory)
    assert (card["usable"], card["backends"]) == (False, [])
    assert fault_codes(inventory, card, *inventory["backends"]) - {"device_lost"} == {code}
    assert all(problem["remedy"] for problem in card["problems"])
    health = server.health()
    assert health["status"] == "degraded"
    assert code in fault_codes(health)


@pytest.mark.slow
@pytest.mark.parametrize(("code", "inflict"), FAULTS.values(), ids=FAULTS)
def test_under_each_fault_the_gpu_policy_refuses_and_auto_warns(server, code, inflict):
    inflict(server.rig)
    refusal, reply = server.ask("strict"), server.ask("auto")
    assert (refusal.status_code, reply.status_code) == (503, 200)
    assert code in refusal.json()["error"]
    assert code in " ".join(reply.json()["warnings"])
    assert (reply.headers["X-Moorage-Placement"], server.loaded()["size_vram"]) == ("0/31", 0)


def test_a1_an_unreadable_folder_is_named_and_ps_says_cpu_and_why(server):
    folder = server.rig.backends / "cuda"
    folder.chmod(0)
    try:
        refusal, reply = server.ask("strict"), server.ask("auto")
    finally:
        folder.chmod(0o755)
    assert refusal.status_code == 503
    for text in (refusal.json()["error"], " ".join(reply.json()["warnings"])):
        assert f"cannot read {folder}" in text
        assert 'User "' in text
        assert "chmod" in text
    assert reply.headers["X-Moorage-Placement"] == "0/31"
    model = server.loaded()
    assert (model["size_vram"], model["placement"]["gpu_layers"]) == (0, 0)
    assert "backend_unreadable" in " ".join(model["placement"]["reasons"])
    assert server.rig.ledger(model["pid"])[0].nodes == 0
    listing = server.cli("ps").stdout
    assert "CPU" in listing
    assert "cannot read" in listing


def test_with_a_good_card_the_model_answers_and_ps_agrees_with_the_ledger(server):
    reply = server.ask("strict", tokens=4)
    assert "Paris" in reply.json()["response"]
    assert reply.headers["X-Moorage-Placement"] == "31/31"
    model = server.loaded()
    truth = server.rig.ledger(model["pid"])[0]
    assert truth.nodes > 0
    assert model["size_vram"] == pytest.approx(truth.bytes, rel=0.01)
    assert server.health() == {"status": "ok", "problems": []}
    assert server.rig.ledger(server.process.pid)[0].peak_bytes == 0


@pytest.mark.parametrize(
    ("error", "cause", "remedy"),
    [
        pytest.param(999, "after the machine sleeps", "nvidia_uvm", id="sleep and wake"),
        pytest.param(800, "error 800", "device access", id="container loses access"),
        pytest.param(803, "mismatch", "Reboot", id="upgrade with no reboot"),
    ],
)
def test_a_card_that_is_lost_is_explained_in_the_reply_and_in_its_status(server, error, cause, remedy):
    server.rig.fail("init", error)
    refusal = server.ask("strict")
    (card,) = gpus(server.inventory())
    (problem,) = faults(card)
    assert (refusal.status_code, problem["code"], card["free_bytes"]) == (503, "device_lost", 0)
    for text in (refusal.json()["error"], problem["message"] + problem["remedy"]):
        assert cause in text
        assert remedy in text


def test_a_card_that_goes_bad_after_passing_is_caught_by_the_load_and_taken_back(server):
    assert gpus(server.inventory())[0]["usable"]
    server.rig.fail("load", "crash")
    reply = server.ask("auto")
    assert reply.headers["X-Moorage-Placement"] == "0/31"
    assert "Segmentation fault" in " ".join(reply.json()["warnings"])
    assert fault_codes(*gpus(server.inventory())) == {"probe_crashed"}
    server.unload()

    server.rig.heal()
    wait_until(lambda: gpus(server.inventory())[0]["usable"])
    assert server.ask("auto").headers["X-Moorage-Placement"] == "31/31"


@pytest.mark.parametrize("stage", ["kernel", pytest.param("init", marks=pytest.mark.slow)])
def test_a_hang_is_a_timeout_not_an_absent_gpu_and_is_tried_again(rig, tmp_path, stage):
    rig.plug(RTX_3090, nvml=False)
    rig.add_backend()
    rig.fail(stage, "hang", once=True)
    with Harbour(rig, config_for(rig, timeout="4s"), tmp_path / "home") as server:
        assert server.http.get("/api/version").status_code == 200
        assert fault_codes(wait_until(lambda: (health := server.health())["problems"] and health)) == {
            "probe_timeout"
        }
        wait_until(lambda: [card for card in gpus(server.inventory()) if card["usable"]])
        assert server.health()["status"] == "ok"
