import os
import subprocess
import sys

import pytest

from moorage.core.devices.matching import environment_for
from moorage.core.devices.validation import worth_trying
from moorage.plugins.llama.backends.rocm.builds import with_refusals
from moorage.plugins.llama.backends.rocm.discovery import discover
from moorage.sdk import GIB, MIB, Backend
from moorage.sdk.testing.rig import Card
from moorage.sdk.testing.rig._sysfs import write_tree
from tests.devices.harbour import obey_file_modes
from tests.devices.trees import write

RADEON = Card(name="Radeon RX 7900 XTX", architecture="gfx1100", free=20 * GIB, gtt=32 * GIB)
ROCM = Backend(name="rocm", engine="llama", kind="rocm")


@pytest.fixture
def plug(tmp_path):
    def plug(*cards):
        placed = [card.in_slot(index) for index, card in enumerate(cards)]
        write_tree(tmp_path, placed)
        return placed

    return plug


def test_no_amd_hardware_is_no_problem(tmp_path):
    assert discover(tmp_path, {}) is None


def test_hardware_with_no_topology_is_pointed_to_vulkan(tmp_path):
    write(tmp_path / "sys/bus/pci/devices/0000:03:00.0", {"vendor": "0x1002", "class": "0x030000"})
    write(tmp_path / "sys/bus/pci/devices/0000:03:00.1", {"vendor": "0x1002", "class": "0x040300"})
    (problem,) = discover(tmp_path, {}).problems
    assert "at 0000:03:00.0, but" in problem.message
    assert "moorage backend install vulkan" in problem.remedy


def test_a_node_is_read_as_the_kernel_writes_it(tmp_path):
    properties = "simd_count 416\ngfx_target_version 90010\nvendor_id 4098\nlocation_id 49409\ndomain 1"
    properties += "\ndrm_render_minor 130\nunique_id 255"
    write(
        tmp_path,
        {
            "sys/class/kfd/kfd/topology/nodes/2/properties": properties,
            "sys/class/drm/renderD130/device/mem_info_vram_total": 64 * GIB,
            "sys/class/drm/renderD130/device/mem_info_vram_used": GIB,
            "dev/kfd": "",
            "dev/dri/renderD130": "",
        },
    )
    (card,) = discover(tmp_path, {}).devices
    assert (card.id, card.architecture, card.kind, card.problems) == ("rocm:0", "gfx90a", "discrete", ())
    assert (card.uuid, card.pci) == ("GPU-00000000000000ff", "0001:c1:00.1")
    assert (card.total_bytes, card.free_bytes) == (64 * GIB, 63 * GIB)


def test_nodes_are_in_numeric_order(tmp_path, plug):
    cards = plug(*[RADEON] * 11)
    assert [device.pci for device in discover(tmp_path, {}).devices] == [card.pci for card in cards]


@pytest.mark.parametrize(
    ("target", "vram", "gtt", "kind", "total", "wanted"),
    [
        ("gfx1151", 512 * MIB, 96 * GIB, "integrated", 96 * GIB, True),
        ("gfx1399", 512 * MIB, 96 * GIB, "integrated", 96 * GIB, True),
        ("gfx1151", 96 * GIB, 16 * GIB, "discrete", 96 * GIB, True),
        ("gfx1036", 512 * MIB, 32 * GIB, "integrated", 32 * GIB, False),
        ("gfx90c", 512 * MIB, 0, "integrated", 512 * MIB, False),
    ],
)
def test_an_apu_counts_the_pool_that_it_would_use(tmp_path, plug, target, vram, gtt, kind, total, wanted):
    plug(Card(architecture=target, total=vram, gtt=gtt, integrated=True))
    (apu,) = discover(tmp_path, {}).devices
    assert (apu.kind, apu.total_bytes, apu.wanted) == (kind, total, wanted)
    assert [(p.code, p.severity) for p in apu.problems] == (
        [] if wanted else [("device_too_small", "notice")]
    )


@pytest.mark.parametrize(
    ("environment", "shown"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, [2, 0]),
        ({"ROCR_VISIBLE_DEVICES": "2,0", "HIP_VISIBLE_DEVICES": "1"}, [0]),
        ({"ROCR_VISIBLE_DEVICES": "0,7,1"}, [0]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"ROCR_VISIBLE_DEVICES": RADEON.in_slot(1).uuid}, [1]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "2"}, [2]),
    ],
)
def test_the_visibility_variables_are_obeyed_and_reported(tmp_path, plug, environment, shown):
    cards = plug(RADEON, RADEON, RADEON)
    found = discover(tmp_path, environment)
    assert [device.pci for device in found.devices] == [cards[index].pci for index in shown]
    assert set(found.hidden) == {card.pci for index, card in enumerate(cards) if index not in shown}
    assert [problem.code for problem in found.problems] == ["device_hidden"]


def test_a_child_is_shown_exactly_its_own_cards(tmp_path, plug):
    cards = plug(RADEON, Card(architecture="gfx1030", uuid="GPU-XX"), RADEON)
    users = {"ROCR_VISIBLE_DEVICES": "2,1,0", "CUDA_VISIBLE_DEVICES": "0,1,2"}
    devices = discover(tmp_path, users).devices
    childs = users | environment_for(devices[1:], devices) | {"CUDA_VISIBLE_DEVICES": "GPU-an-nvidia-card"}
    assert [device.pci for device in discover(tmp_path, childs).devices] == [cards[1].pci, cards[0].pci]


def test_an_override_changes_the_target_that_a_build_must_cover(tmp_path, plug):
    plug(Card(architecture="gfx1031"), Card(architecture="gfx1103"))
    overrides = {"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "HSA_OVERRIDE_GFX_VERSION_2": "11.0.2"}
    devices = discover(tmp_path, overrides).devices
    assert [device.architecture for device in devices] == ["gfx1030", "gfx1102"]
    assert devices[0].details["overridden from"] == "gfx1031"


def test_an_override_that_is_no_version_is_a_fault(tmp_path, plug):
    plug(RADEON)
    cards = discover(tmp_path, {"HSA_OVERRIDE_GFX_VERSION": "gfx1030"}).devices
    problem = with_refusals(ROCM, cards, {}).refusals["rocm:0"]
    assert (problem.code, problem.severity) == ("driver_unusable", "fault")
    assert "10.3.0" in problem.remedy


def test_without_dev_kfd_rocm_is_refused_and_other_backends_may_still_try(tmp_path, plug):
    plug(RADEON)
    (tmp_path / "dev/kfd").unlink()
    (card,) = discover(tmp_path, {}).devices
    problem = with_refusals(ROCM, [card], {}).refusals["rocm:0"]
    assert worth_trying(card)
    assert problem.severity == "fault"
    assert "dev/kfd is missing" in problem.message
    assert "--device /dev/kfd" in problem.remedy


def test_a_card_with_no_device_file_takes_no_number_from_the_others(tmp_path, plug):
    cards = plug(*[Card(architecture="gfx1030", uuid="GPU-XX")] * 2)
    (tmp_path / "dev/dri/renderD128").unlink()
    given, withheld = discover(tmp_path, {}).devices
    assert (given.pci, given.visibility["ROCR_VISIBLE_DEVICES"]) == (cards[1].pci, "0")
    assert not worth_trying(withheld)


def test_the_search_for_rocblas_passes_over_a_folder_that_may_not_be_entered(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    write(tmp_path / "lib/rocblas/library", {"TensileLibrary_lazy_gfx1100.dat": ""})
    program = f"""
from moorage.plugins.llama.backends.rocm.builds import Backend, rocblas_targets
backend = Backend(name="rocm", engine="llama", kind="rocm", path={str(tmp_path / "closed")!r})
print(*rocblas_targets(backend, {{"ROCM_PATH": {str(tmp_path)!r}}})[1])
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, preexec_fn=obey_file_modes)
    assert output == "gfx1100\n"


def test_a_forbidden_device_file_names_the_group(tmp_path, plug, monkeypatch):
    plug(RADEON)
    monkeypatch.setattr(os, "access", lambda path, _: "renderD" not in str(path))  # root may open anything
    (problem,) = discover(tmp_path, {}).devices[0].problems
    assert "may not open" in problem.message
    assert "renderD128" in problem.message
    assert f"usermod -aG {os.getgid()}" in problem.remedy


@pytest.mark.parametrize(
    ("built_for", "kernels", "cause"),
    [
        ("gfx1030 gfx1100", ["gfx1031"], "built for gfx1030, gfx1100, not gfx1031"),
        ("gfx1031", ["gfx1030", "gfx90a"], "rocBLAS has no kernels for gfx1031"),
        ("gfx1031", ["gfx1031"], None),
        ("gfx10-3-generic", ["gfx10-3-generic"], None),
        ("", [], None),
    ],
)
def test_a_target_needs_kernels_in_the_backend_and_in_rocblas(tmp_path, plug, built_for, kernels, cause):
    plug(Card(architecture="gfx1031"))
    write(tmp_path / "rocm/lib/rocblas/library", {f"TensileLibrary_lazy_{k}.dat": "" for k in kernels})
    backend = Backend(name="rocm", engine="llama", kind="rocm", details={"architectures": built_for})
    judged = with_refusals(backend, discover(tmp_path, {}).devices, {"ROCM_PATH": str(tmp_path / "rocm")})
    if cause is None:
        assert judged.refusals == {}
    else:
        assert judged.refusals["rocm:0"].code == "architecture_unsupported"
        assert cause in judged.refusals["rocm:0"].message
        assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in judged.refusals["rocm:0"].remedy
