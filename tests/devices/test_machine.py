"""The inventory, with real probes and a scripted plugin in place of drivers and the engine."""

import asyncio
import json
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from msgspec.structs import replace

from moorage.core.config.loading import Startup
from moorage.core.devices.manager import DeviceManager
from moorage.core.plugins import PluginManager
from moorage.core.serving.host import CoreHost
from moorage.sdk import GIB, Backend, BackendSettings, Config, ModelSettings, has_fault
from moorage.sdk.testing import install_plugin
from tests.devices.trees import host, write

BUILT_IN = {entry.name for entry in entry_points(group="moorage")}
CPU = {"id": "cpu", "name": "CPU", "kind": "cpu", "total_bytes": 32 * GIB, "free_bytes": 20 * GIB}


def card(name, number, **fields):
    sizes = {"total_bytes": 8 * GIB, "free_bytes": 7 * GIB}
    return {"id": f"acme:{number}", "name": name, "kind": "discrete", "pci": address(name), **sizes, **fields}


def shown(name, **fields):
    return {"handle": f"Gpu{name}", "name": name, "kind": "discrete", "pci": address(name), **fields}


def address(name):
    return f"0000:0{name.lower()}:00.0"


def backend(name, *numbers, **fields):
    return {"name": name, "devices": [f"acme:{number}" for number in numbers], **fields}


def codes(holder):
    return [problem.code for problem in holder.problems]


def usable(inventory):
    return {device.id: device.backends for device in inventory.devices if device.usable}


class Stage:
    def __init__(self, folder):
        self.folder = folder
        self.script = {}

    def set(self, **parts):
        self.script |= parts
        (self.folder / "script.json").write_text(json.dumps(self.script))

    def two_cards(self):
        self.set(
            discovery={"devices": [card("A", 0), card("B", 1)]},
            backends=[backend("one", 0, 1)],
            shows={"one": [shown("B"), shown("A")]},
        )

    def journal(self):
        """The steps taken since it was last read."""
        path = self.folder / "script.journal"
        steps = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return steps

    def proofs(self):
        return sorted(step for step in self.journal() if " on " in step)

    def machine(self, enable=(), seconds=30, **fields):
        disabled = tuple(BUILT_IN - set(enable))
        backends = BackendSettings(probe_timeout=seconds)
        config = Config(
            home=str(self.folder / "home"), disabled_plugins=disabled, backends=backends, **fields
        )
        return DeviceManager(config, PluginManager(disabled))


@pytest.fixture
def stage(tmp_path, monkeypatch):
    source = Path(__file__).with_name("scripted.py").read_text()
    for name, value in install_plugin(tmp_path / "site", "scripted", source).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SCRIPT", str(tmp_path / "script.json"))
    stage = Stage(tmp_path)
    stage.set()
    return stage


async def test_only_what_is_new_changed_or_distrusted_is_validated_again(stage):
    stage.two_cards()
    machine = stage.machine()
    assert usable(await machine.refresh()) == {"acme:0": ("one",), "acme:1": ("one",)}
    assert stage.proofs() == ["one on A", "one on B"]

    stage.set(discovery={"devices": [card("A", 0, free_bytes=GIB), card("B", 1, details={"driver": "2"})]})
    assert (await machine.refresh()).devices[0].free_bytes == GIB
    assert stage.proofs() == ["one on B"]

    stage.set(backends=[backend("one", 0, fingerprint="rebuilt")])
    await machine.refresh()
    assert stage.proofs() == ["one on A"]

    stage.set(faults={"one on A": "wrong"})
    machine.invalidate("one")
    assert codes((await machine.refresh()).devices[0]) == ["wrong_result", "worked_before"]


async def test_callers_who_wait_together_share_one_refresh(stage):
    stage.set(discovery={"devices": [card("A", 0)]})
    machine = stage.machine()
    await asyncio.gather(*(machine.refresh() for _ in range(6)))
    assert stage.journal().count("discover") == 2  # the first had begun before the others asked


async def test_a_plugin_cannot_vouch_for_itself(stage):
    stage.set(discovery={"devices": [card("A", 0, usable=True, backends=["mine"], setup="Buy one.")]})
    (device,) = (await stage.machine().refresh()).devices
    assert (device.usable, device.backends) == (False, ())
    assert [(problem.code, problem.remedy) for problem in device.problems] == [
        ("backend_missing", "Buy one.")
    ]


async def test_a_failure_that_costs_no_device_is_only_a_notice(stage):
    stage.two_cards()
    stage.set(
        backends=[backend("one", 0), backend("two", 0)],
        discovery={"devices": [card("A", 0), card("B", 1, kind="integrated"), CPU]},
        shows={"one": [shown("A")], "two": [shown("A")]},
        faults={"two on A": "crash"},
    )
    inventory = await stage.machine().refresh()
    _, first, second = inventory.devices
    assert (first.backends, codes(first), codes(second)) == (("one",), ["probe_crashed"], ["backend_missing"])
    assert "the last words" in first.problems[0].message
    assert not has_fault([*first.problems, *second.problems, *inventory.backends[1].problems])


async def test_a_card_keeps_its_id_while_the_one_before_it_is_lost(stage):
    stage.two_cards()
    machine = stage.machine()
    await machine.refresh()
    stage.journal()

    stage.set(discovery={"devices": [card("B", 0)]}, backends=[backend("one", 1)])
    lost, kept = (await machine.refresh()).devices
    assert (lost.name, lost.free_bytes, codes(lost)) == ("A", 0, ["device_lost", "worked_before"])
    assert (kept.id, kept.name, kept.usable) == ("acme:1", "B", True)

    stage.two_cards()
    assert (await machine.refresh()).all_problems() == []
    assert stage.proofs() == ["one on A"]


async def test_asking_after_health_finds_a_fault_mended_but_costs_a_sound_machine_no_probe(
    stage, monkeypatch
):
    monkeypatch.setattr("moorage.core.devices.manager._FAULT_SECONDS", 0)
    stage.two_cards()
    stage.set(backends=[])
    config = stage.machine().config
    async with CoreHost(Startup(config, PluginManager(config.disabled_plugins))) as service:
        await service.devices_known()
        assert has_fault(service.status().problems)
        stage.two_cards()
        while has_fault(service.status().problems):
            await service.devices_known()
            await asyncio.sleep(0.05)
        await service.inventory()
        assert not service.runtime.devices.refresh_due


async def test_a_device_that_goes_with_a_change_of_settings_is_not_lost(stage):
    stage.set(discovery={"devices": [card("A", 0)]})
    machine = stage.machine()
    assert len((await machine.refresh()).devices) == 1
    stage.set(discovery={})
    machine.config = replace(machine.config, plugins={"scripted": {}})
    assert (await machine.refresh()).devices == ()


@pytest.mark.parametrize(
    ("step", "fault", "code"),
    [
        ("discover", "crash", "probe_crashed"),
        ("discover", "hang", "probe_timeout"),
        ("discover", "raise", "plugin_failed"),
        ("find", "crash", "probe_crashed"),
        ("find", "raise", "plugin_failed"),
    ],
)
async def test_a_provider_that_fails_costs_no_other_its_devices(stage, step, fault, code):
    stage.set(faults={step: fault})
    inventory = await stage.machine(enable=["cpu"], seconds=2 if fault == "hang" else 30).refresh()
    assert [device.id for device in inventory.devices] == ["cpu"]
    assert codes(inventory) == [code]
    assert '"scripted"' in inventory.problems[0].message


async def test_a_gpu_that_no_provider_claims_is_offered_with_fresh_figures(stage):
    metal = shown("M", family="metal", pci=None, total_bytes=16 * GIB, free_bytes=9 * GIB)
    stage.set(backends=[backend("metal")], shows={"metal": [metal]})
    machine = stage.machine()
    assert usable(await machine.refresh()) == {"metal:0": ("metal",)}

    stage.set(shows={"metal": [metal | {"free_bytes": GIB}]})
    assert (await machine.refresh()).devices[0].free_bytes == GIB
    assert stage.proofs() == ["metal on M"]

    stage.set(shows={})
    assert codes((await machine.refresh()).devices[0])[0] == "device_lost"
    stage.set(backends=[])
    assert (await machine.refresh()).devices == ()


async def test_a_card_seen_twice_counts_once_and_a_hidden_one_stays_out(stage):
    stage.set(
        discovery={"devices": [card("B", 0), card("A", 1)], "hidden": [address("A")]},
        backends=[backend("one", 0), backend("vulkan")],
        shows={"one": [shown("B")], "vulkan": [shown("A", family="vulkan"), shown("B", family="vulkan")]},
    )
    inventory = await stage.machine().refresh()
    assert [(device.id, device.backends) for device in inventory.devices] == [("acme:0", ("one", "vulkan"))]


async def test_a_backend_that_does_not_show_a_card_is_not_trusted_with_it(stage):
    stage.two_cards()
    stage.set(shows={"one": [shown("B")]})
    inventory = await stage.machine().refresh()
    assert usable(inventory) == {"acme:1": ("one",)}
    assert codes(inventory.devices[0]) == ["device_not_shown"]


async def test_a_remote_device_is_not_blamed_on_a_driver(stage):
    stage.set(discovery={"devices": [card("A", 0, kind="remote")]}, backends=[backend("one", 0)])
    stage.set(shows={"one": []})
    (problem,) = (await stage.machine().refresh()).devices[0].problems
    assert "reachable" in problem.remedy and "driver" not in problem.remedy


async def test_a_runtime_that_only_logs_why_it_shows_no_card_is_understood(stage):
    stage.set(discovery={"devices": [card("A", 0)]}, backends=[backend("one", 0)])
    stage.set(faults={"open one": "complain"})
    (problem,) = (await stage.machine().refresh()).devices[0].problems
    assert problem.code == "device_not_shown"
    assert problem.message.endswith("failed to initialize: the driver is too old")

    symptom = {"text": "too old", "code": "driver_unusable", "meaning": "it is old", "remedy": "Update it."}
    stage.set(discovery={"devices": [card("A", 0)], "symptoms": [symptom]})
    (problem,) = (await stage.machine().refresh()).devices[0].problems
    assert (problem.code, problem.remedy) == ("driver_unusable", "Update it.")


@pytest.mark.parametrize(("architecture", "remedy"), [("v1", "suspect the device"), ("v2", "Rebuild it.")])
async def test_the_build_is_not_blamed_when_it_passes_on_a_like_card(stage, architecture, remedy):
    stage.two_cards()
    cards = [card("A", 0, architecture="v1"), card("B", 1, architecture=architecture, setup="Rebuild it.")]
    stage.set(discovery={"devices": cards}, faults={"one on B": "crash"})
    (problem,) = (await stage.machine().refresh()).all_problems()
    assert remedy in problem.remedy


async def test_a_backend_is_not_called_idle_while_its_driver_is_broken(stage):
    broken = {"code": "driver_unusable", "message": "It failed.", "remedy": "Reboot."}
    stage.set(discovery={"problems": [broken]}, backends=[backend("one")])
    assert [p.code for p in (await stage.machine().refresh()).all_problems()] == ["driver_unusable"]


@pytest.mark.parametrize(("least", "tile", "batch"), [(2, 4, 5), (33, 32, 50), (65, 64, 150)])
async def test_a_kernel_that_is_wrong_only_in_a_partial_tile_is_caught(stage, least, tile, batch):
    """Lavapipe 26.2 is like the last: right for up to 64 tokens, and for 128, 256 and 512."""
    stage.two_cards()
    advised = backend("one", 0, remedies={"wrong_result": "Turn the tiles off."})
    stage.set(backends=[advised], partial_tile_lost=(least, tile))
    [problem] = (await stage.machine().refresh()).devices[0].problems
    assert (problem.code, problem.remedy) == ("wrong_result", "Turn the tiles off.")
    assert f"a batch of {batch} is off by" in problem.message


async def test_an_engine_that_offers_no_weight_type_is_still_tested(stage):
    stage.two_cards()
    stage.set(backends=[backend("one", 0)], weight_types=[], faults={"one on A": "wrong"})
    assert codes((await stage.machine().refresh()).devices[0]) == ["wrong_result"]


@pytest.mark.parametrize("step", ["discover", "one on A"])
async def test_a_bug_in_a_plugin_is_reported_with_its_place(stage, step):
    stage.two_cards()
    stage.set(backends=[backend("one", 0)], faults={step: "raise"})
    messages = " ".join(problem.message for problem in (await stage.machine().refresh()).all_problems())
    assert re.search(r"RuntimeError: a slip \(.*scripted.*\.py, line \d+\)", messages)


@pytest.mark.parametrize(("named", "severity"), [((), "notice"), (("acme:1",), "fault")])
async def test_an_integrated_gpu_beside_a_working_card_has_a_fault_only_if_it_is_named(
    stage, named, severity
):
    closed = {"code": "driver_unusable", "message": "It may not be opened.", "remedy": "Join its group."}
    stage.two_cards()
    stage.set(discovery={"devices": [card("A", 0), card("B", 1, kind="integrated", problems=[closed])]})
    inventory = await stage.machine(models={"small": ModelSettings(devices=named)}).refresh()
    assert usable(inventory) == {"acme:0": ("one",)}
    assert [(p.code, p.severity) for p in inventory.all_problems()] == [("driver_unusable", severity)]


async def test_an_integrated_gpu_is_promised_no_more_than_the_host_has(stage):
    stage.set(discovery={"devices": [card("A", 0, kind="integrated", free_bytes=96 * GIB), CPU]})
    assert [device.free_bytes for device in (await stage.machine().refresh()).devices] == [20 * GIB] * 2


async def test_a_trial_is_not_remembered(stage):
    stage.two_cards()
    stage.set(backends=[])
    machine = stage.machine()
    result = await machine.try_backend(
        Backend(name="one", engine="scripted", kind="acme", devices=("acme:1",))
    )
    assert [(device.id, device.backends) for device in result.devices] == [("acme:1", ("one",))]
    assert machine.inventory.devices == ()
    assert not (stage.folder / "home").exists()


@pytest.mark.parametrize("content", ["{", '{"version": 2, "devices": {}}', "\udcff"])
async def test_a_damaged_history_is_replaced(stage, content):
    path = stage.folder / "home/verdicts.json"
    path.parent.mkdir()
    path.write_bytes(content.encode(errors="surrogateescape"))
    stage.set(
        discovery={"devices": [card("A", 0)]}, backends=[backend("one", 0)], shows={"one": [shown("A")]}
    )
    assert usable(await stage.machine().refresh())
    assert list(json.loads(path.read_text())["devices"]) == [address("A")]


async def test_a_plugin_that_replaces_a_backend_is_reported(stage):
    stage.set(backends=[backend("cpu")])
    inventory = await stage.machine(enable=["cpu"]).refresh()
    assert [(each.name, each.engine) for each in inventory.backends] == [("cpu", "scripted")]
    assert codes(inventory) == ["backend_shadowed"]


async def test_with_only_a_cpu_a_refresh_needs_no_probe_until_a_backend_appears(stage):
    root = host(stage.folder / "root", available=100 * GIB)
    machine = stage.machine(enable=["cpu", "llama"], plugins={"cpu": {"root": str(root)}})
    assert usable(await machine.refresh()) == {"cpu": ("cpu",)}
    stage.journal()

    host(root, available=50 * GIB)
    assert (await machine.refresh()).devices[0].free_bytes == 50 * GIB
    assert stage.journal() == []

    write(stage.folder / "home/backends/vulkan", {"README": ""})
    assert "backend_incomplete" in [problem.code for problem in (await machine.refresh()).all_problems()]
