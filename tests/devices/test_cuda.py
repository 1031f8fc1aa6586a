"""The provider, through the real cuda-python bindings, against the simulated driver."""

import json
import shutil
import subprocess
import sys

import msgspec
import pytest

from moorage.core.devices.validation import explain
from moorage.plugins.llama.backends.cuda.builds import with_refusals
from moorage.plugins.llama.backends.cuda.errors import SYMPTOMS
from moorage.plugins.llama.backends.wheels import suitable_wheels
from moorage.sdk import GIB, Backend, ChildCrashedError, Device, Discovery
from moorage.sdk.testing.rig import Card
from tests.devices.harbour import obey_file_modes
from tests.devices.trees import write

A = Card(name="RTX 3090", free=20 * GIB, bandwidth=936 * 10**9)
B = Card(name="Tesla P40", architecture="6.1", total=22 * GIB, free=10 * GIB)

_PROGRAM = """
import msgspec, pathlib, sys
from moorage.plugins.llama.backends.cuda.discovery import discover
print(msgspec.json.encode(discover(pathlib.Path(sys.argv[1]), seconds=2)).decode())
"""


def discover(rig, **variables):
    """In a process of its own, as a driver starts only once."""
    command = [sys.executable, "-c", _PROGRAM, str(rig.root)]
    output = subprocess.check_output(command, env=rig.environment | variables, preexec_fn=obey_file_modes)
    return msgspec.convert(json.loads(output), Discovery | None)


def needs_no_real_driver():
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a real driver")


@pytest.mark.parametrize("nvml", ["working", "absent", "failing"])
def test_cards_are_described_with_or_without_nvml(rig, nvml):
    cards = rig.plug(A, B, nvml=nvml != "absent")
    rig.fail(*(("context", 999) if nvml == "working" else ("nvml", 9)))  # NVML needs no context
    found = discover(rig)
    assert [(d.id, d.uuid, d.pci, d.architecture, d.free_bytes, d.problems) for d in found.devices] == [
        (f"cuda:{n}", card.uuid, card.pci, card.architecture, card.free, ()) for n, card in enumerate(cards)
    ]
    assert found.devices[0].bandwidth == pytest.approx(A.bandwidth, rel=0.001)
    assert found.devices[0].details["CUDA"] == "12.4"
    assert found.problems == ()


def test_no_hardware_is_no_problem_but_hardware_with_no_driver_is(rig):
    needs_no_real_driver()
    assert discover(rig) is None
    (card,) = rig.plug(A)
    rig.remove_driver()
    (problem,) = discover(rig).problems
    assert (problem.code, problem.severity) == ("driver_unusable", "fault")
    assert card.pci in problem.message


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (34, "stubs/"),
        (35, "525 or newer"),
        (100, "--gpus all"),
        (802, "fabricmanager"),
        (12345, "nvidia-smi"),
    ],
)
def test_each_driver_error_has_a_cause_and_a_remedy(rig, error, remedy):
    rig.plug(A)
    rig.fail("init", error)
    found = discover(rig)
    (problem,) = found.problems
    assert (found.devices, problem.code, problem.severity) == ((), "driver_unusable", "fault")
    assert f"error {error}" in problem.message
    assert remedy in problem.remedy


@pytest.mark.parametrize(("how", "codes"), [(46, ["driver_unusable"]), ("hang", ["probe_timeout"]), (2, [])])
def test_a_card_that_will_not_answer_does_not_cost_the_other(rig, how, codes):
    rig.plug(A, B, nvml=False)
    rig.fail("context", how, card=0)
    bad, good = discover(rig).devices
    assert (bad.free_bytes, [problem.code for problem in bad.problems]) == (0, codes)
    assert (good.free_bytes, good.problems) == (B.free, ())


@pytest.mark.parametrize(
    ("value", "shown", "severity"), [("1", [1], "notice"), ("", [], "notice"), ("all", [], "fault")]
)
def test_cards_hidden_by_the_variable_are_reported(rig, value, shown, severity):
    cards = rig.plug(A, B, nvml=False)
    found = discover(rig, CUDA_VISIBLE_DEVICES=value)
    assert [device.uuid for device in found.devices] == [cards[index].uuid for index in shown]
    assert found.hidden == tuple(card.pci for index, card in enumerate(cards) if index not in shown)
    assert [(problem.code, problem.severity) for problem in found.problems] == [("device_hidden", severity)]


def test_a_mig_slice_has_its_own_identity_and_size_when_nvml_is_denied(rig):
    piece = Card(name="NVIDIA A100-SXM4-80GB MIG 2g.20gb", total=20 * GIB, mig=True, pci="0000:07:00.0")
    cards = rig.plug(piece, piece)
    rig.fail("nvml", 4)
    first, second = discover(rig).devices
    assert (first.uuid, first.total_bytes, first.free_bytes) == (cards[0].uuid, 20 * GIB, 20 * GIB)
    assert first.visibility == {"CUDA_VISIBLE_DEVICES": cards[0].uuid}
    assert (first.wanted, second.wanted) == (True, False)


def test_a_card_on_the_bus_that_the_driver_does_not_list_is_named(rig):
    rig.plug(A)
    folder = write(rig.root / "sys/bus/pci/devices/0000:41:00.0", {"vendor": "0x10de", "class": "0x030000"})
    (folder / "driver").symlink_to("../../drivers/vfio-pci")
    found = discover(rig)
    (problem,) = found.problems
    assert (len(found.devices), problem.code, problem.severity) == (1, "driver_unusable", "notice")
    assert "at 0000:41:00.0 (held by vfio-pci) that" in problem.message


def test_file_cache_is_not_counted_against_a_gpu_that_shares_ram(rig):
    rig.plug(Card(name="NVIDIA GB10", integrated=True, total=120 * GIB, free=2 * GIB), nvml=False)
    assert discover(rig).devices[0].free_bytes == 120 * GIB


def test_neither_wsls_copies_of_the_library_nor_a_closed_folder_is_a_problem(rig, tmp_path):
    rig.plug(A)
    write(rig.root / "usr/lib/wsl/lib", {"libcuda.so.1": "", "libcuda.so.1.1": ""})
    (tmp_path / "private").mkdir(mode=0)
    found = discover(rig, LD_LIBRARY_PATH=f"{rig.libraries}:{tmp_path}/private/lib")
    assert (len(found.devices), found.problems) == (1, ())


@pytest.mark.parametrize(
    ("last_words", "code", "remedy"),
    [
        ("CUDA-capable device(s) is/are busy or unavailable", "driver_unusable", "nvidia-smi -c DEFAULT"),
        ("the resource allocation failed", "device_full", "Free some"),
        ("unknown error", "driver_unusable", "nvidia_uvm"),
    ],
)
def test_an_abort_that_a_new_build_would_not_mend_gets_its_own_remedy(last_words, code, remedy):
    crash = ChildCrashedError("It was ended by signal 6.", log=f"CUDA error: {last_words}")
    problem = explain(crash, Backend(name="cuda", engine="llama", kind="cuda"), None, SYMPTOMS)
    assert problem.code == code
    assert remedy in problem.remedy


def test_a_version_mismatch_names_the_kernel_module_and_the_library(rig):
    rig.plug(A)
    write(
        rig.root,
        {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.14  Thu"},
    )
    rig.fail("init", 803)
    (problem,) = discover(rig).problems
    assert "550.54.14" in problem.message
    assert str(rig.libraries / "libcuda.so.1") in problem.message


@pytest.mark.parametrize(
    ("driver", "cards", "wheel"),
    [
        ("12.4", ["8.6"], "cu124"),
        ("12.8", ["12.0"], "cu125"),
        ("13.1", ["8.9"], "cu130"),
        ("13.0", ["8.6", "6.1"], "cu125"),
        ("12.0", ["8.7"], "cu118"),
        ("12.0", ["9.0"], None),
        ("12.4", ["6.1", "5.2"], None),
    ],
)
def test_the_prebuilt_wheel_suits_the_driver_and_every_card(driver, cards, wheel):
    assert next((found.flavour for found in suitable_wheels("cuda", cards, driver)), None) == wheel


@pytest.mark.parametrize(
    ("details", "code"),
    [
        ({"architectures": "8.9 12.0"}, "architecture_unsupported"),
        ({"architectures": "7.5"}, None),
        ({"toolkit": "13.1.80"}, "driver_unusable"),
        ({"toolkit": "12.9"}, None),
        ({}, None),
    ],
)
def test_a_build_is_refused_unseen_only_when_it_cannot_work(details, code):
    sizes = {"total_bytes": 1, "free_bytes": 1}
    card = Device(
        id="cuda:0", name="", kind="discrete", architecture="8.6", details={"CUDA": "12.4"}, **sizes
    )
    refusals = with_refusals(
        Backend(name="cuda", engine="llama", kind="cuda", details=details), [card]
    ).refusals
    assert [problem.code for problem in refusals.values()] == ([code] if code else [])
