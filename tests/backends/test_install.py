"""`moorage backend install`, on simulated GPUs, from indexes on loopback."""

import ensurepip
import json
import os
import pty
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

from moorage.plugins.llama.backends.install.choosing import choose_kinds, choose_wheels
from moorage.plugins.llama.bindings.linking import needs, rename_need
from moorage.plugins.llama.bindings.modules import first_missing
from moorage.sdk import MIB, Device, Inventory, MoorageError
from moorage.sdk.backends import engine_version
from moorage.sdk.terminal import shell_command
from moorage.sdk.testing import run_cli, wait_until
from moorage.sdk.testing.rig import Card
from moorage.sdk.testing.rig import _compiling as compiling
from tests.backends.index import Index, make_wheel
from tests.backends.test_commands import contents

MOORAGE = [sys.executable, "-m", "moorage.core.cli"]


class Machine:
    """An NVIDIA card under driver 12.4, no compiler on the path, and an index with cu124 and its runtime."""

    def __init__(self, rig, index, folder):
        self.rig, self.index, self.home = rig, index, folder / "home"
        self.installed = self.home / "backends/cuda"
        rig.plug(Card(architecture="8.6"))
        self.publish()
        cublas = {
            "nvidia/cublas/lib/libcublas.so.99": (compiling.stand_ins() / "libcublas.so.99").read_bytes()
        }
        index.publish("simple/nvidia-cublas-cu12", *make_wheel("nvidia-cublas-cu12", "12.4.5", cublas))
        extras = 'Provides-Extra: cublas\nRequires-Dist: nvidia-cublas-cu12; extra == "cublas"\n'
        index.publish("simple/cuda-toolkit", *make_wheel("cuda-toolkit", "12.4.1", {}, extras))
        self.config = f'[plugins.llama]\nwheel_index = "{index.url}/whl"\n[plugins.library]\nretries = 0\n'
        self.environment = rig.environment | {
            "PATH": str(folder / "nothing"),
            "UV": uv.find_uv_bin(),
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": f"{index.url}/simple",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{index.url}/simple",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def publish(self, flavour="cu124", version=None, sha256=None, architectures=("8.6",)):
        files = {
            "llama_cpp/lib/libggml-cuda.so": self.rig.prebuilt_module(architectures),
            "llama_cpp/lib/libggml-base.so.1": b"the wheel's own, which must not be loaded",
            "llama_cpp/lib/libllama.so": random.Random(0).randbytes(3 * MIB),
        }
        wheel = make_wheel("llama-cpp-python", version or engine_version(), files)
        self.index.publish(f"whl/{flavour}/llama-cpp-python", *wheel, sha256)

    def backend(self, *args):
        return run_cli("backend", *args, home=self.home, config=self.config, env=self.environment)

    def start(self, *args, **options):
        self.home.mkdir(exist_ok=True)
        (self.home / "own.toml").write_text(self.config)
        own = {"MOORAGE_HOME": str(self.home), "MOORAGE_CONFIG": str(self.home / "own.toml")}
        return subprocess.Popen([*MOORAGE, *args], env=os.environ | self.environment | own, **options)

    def with_old_backend(self):
        self.installed.parent.mkdir(parents=True)
        return contents(self.rig.add_backend("old").rename(self.installed))

    def validated(self):
        return {
            row["name"]: row["validated"]
            for row in json.loads(self.backend("list", "--json").stdout)["backends"]
        }


@pytest.fixture
def machine(rig, tmp_path):
    with Index() as index:
        yield Machine(rig, index, tmp_path)
        index.shutdown()


@pytest.mark.slow
def test_the_module_and_its_runtime_are_installed_and_renewed_after_an_upgrade(machine):
    done = machine.backend("install")
    assert done.returncode == 0, done.stderr
    assert "right answer on cuda:0" in done.stdout
    assert set(contents(machine.installed)) == {"backend.json", "libggml-cuda.so", "libcublas.so.99"}

    record = machine.installed / "backend.json"
    record.write_text(record.read_text().replace(engine_version(), "0.3.1"))
    assert "`moorage backend renew`" in machine.backend("list").stdout
    assert machine.backend("renew").returncode == 0
    assert engine_version() in record.read_text()


@pytest.mark.slow
def test_flavours_stand_side_by_side_and_an_older_one_stands_in_for_one_that_is_missing(machine):
    machine.rig.plug(Card(), driver="12.8")
    assert machine.backend("install", "cuda").returncode == 0
    assert machine.backend("install", "--flavour", "cu124").returncode == 0
    assert machine.validated() == {"cpu": ["cpu"], "cuda": ["cuda:0"], "cuda-cu124": ["cuda:0"]}


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"sha256": "0" * 64}, "was discarded: its hash is"),
        ({"version": "0.3.1"}, "has no wheel of llama-cpp-python"),
        pytest.param({"sha256": ""}, "gives no SHA-256", marks=pytest.mark.slow),
        pytest.param({"architectures": ["6.1"]}, "architecture_unsupported", marks=pytest.mark.slow),
    ],
)
def test_a_bad_wheel_leaves_the_old_backend(machine, flaw, words):
    old = machine.with_old_backend()
    machine.publish(**flaw)
    refused = machine.backend("install", "cuda")
    assert (refused.returncode, contents(machine.installed)) == (1, old)
    assert words in refused.stderr


def test_a_mirrors_password_is_not_printed(machine):
    refused = machine.backend("install", "cuda", "--index", machine.index.url.replace("//", "//ann:secret@"))
    assert "has no wheel" in refused.stderr and "secret" not in refused.stdout + refused.stderr


def test_a_dropped_download_leaves_the_old_backend_and_resumes(machine):
    old = machine.with_old_backend()
    machine.index.drop_at = 2 * MIB + 1000
    dropped = machine.backend("install", "cuda")
    assert (dropped.returncode, contents(machine.installed)) == (1, old)
    assert "The same command resumes" in dropped.stderr
    machine.index.drop_at = None
    assert machine.backend("install", "cuda").returncode == 0
    assert machine.index.ranges[-1] >= 2 * MIB


@pytest.mark.slow
def test_an_install_that_is_killed_leaves_the_old_backend_and_keeps_its_downloads(machine):
    machine.with_old_backend()
    machine.rig.fail("kernel", "hang", backend="prebuilt")
    with machine.start("backend", "install", "cuda") as process:
        wait_until((machine.home / "backends/.staged/backend.json").exists)
        process.kill()
    assert machine.validated() == {"cpu": ["cpu"], "cuda": ["cuda:0"]}
    machine.rig.heal()
    machine.index.ranges.clear()
    assert machine.backend("install", "cuda").returncode == 0
    assert machine.index.ranges == []


@pytest.mark.slow
def test_a_card_with_only_ptx_is_given_time_to_compile(machine):
    machine.rig.plug(Card(architecture="12.0"), driver="12.8")
    machine.publish(architectures=["12.0"])
    assert "must first compile the kernels for cuda:0" in machine.backend("install").stderr
    rows = json.loads(machine.backend("list", "--json").stdout)["backends"]
    assert {row["name"]: row["compiles_for"] for row in rows} == {"cpu": [], "cuda": ["cuda:0"]}


@pytest.mark.slow
def test_run_on_a_terminal_offers_it_and_then_uses_the_card(machine, chat_model):
    machine.config += "[defaults]\nthreads = 1\ncontext = 256\noptions = { num_predict = 2 }\n"
    machine.environment["MOORAGE_HOST"] = "127.0.0.1:1"
    keyboard, terminal = pty.openpty()
    with machine.start("run", chat_model, "Hi", stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        os.write(keyboard, b"y\n")
        screen = b""
        while b"ran on" not in screen:
            screen += os.read(keyboard, 4096)
    os.close(keyboard)
    assert b"No backend drives cuda:0" in screen
    assert machine.rig.ledger()[0].peak_bytes > 100 * MIB
    assert process.returncode == 0


def inventory_of(*cards):
    sizes = {
        "total_bytes": 1,
        "free_bytes": 1,
        "kind": "discrete",
        "name": "Card",
        "details": {"CUDA": "12.8"},
    }
    return Inventory(devices=tuple(Device(id=id_, architecture=design, **sizes) for id_, design in cards))


@pytest.mark.parametrize(
    ("cards", "library", "kinds"),
    [
        ([("cuda:0", "12.0"), ("cuda:1", "6.1")], "other", ["cuda"]),
        ([("cuda:0", "5.2")], "other", ["vulkan"]),
        ([("cuda:0", "8.6"), ("rocm:0", "gfx1100")], "libhipblas.so.3", ["cuda", "rocm"]),
        ([("rocm:0", "gfx1100")], "other", ["vulkan"]),
        ([("rocm:0", "gfx1100")], "libhipblas.so.2", ["vulkan"]),
        ([("rocm:0", "gfx906")], "libhipblas.so.3", ["vulkan"]),
        ([], "other", ["vulkan"]),
    ],
)
def test_with_no_kind_it_chooses_what_the_cards_need(cards, library, kinds, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / library).touch()
    assert list(choose_kinds(inventory_of(*cards))) == kinds


def test_the_rocm_wheel_is_not_downloaded_for_a_machine_that_lacks_its_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(MoorageError, match=r"needs ROCm 7.*install vulkan.*backend build rocm"):
        choose_wheels("rocm", None, inventory_of(("rocm:0", "gfx1100")))


def test_a_card_that_no_wheel_covers_is_offered_vulkan_or_a_build():
    with pytest.raises(MoorageError, match=r"cuda:0 \(Card, 5\.2\).*install vulkan.*backend build cuda"):
        choose_wheels("cuda", None, inventory_of(("cuda:0", "5.2")))


def test_a_librarys_needs_are_read_and_one_can_be_renamed(rig, tmp_path):
    module = tmp_path / "libggml-cuda.so"
    module.write_bytes(rig.prebuilt_module())
    before = needs(module)
    rename_need(module, "libcublas.so.99", "libother.so")
    assert needs(module) == [name.replace("libcublas.so.99", "libother.so") for name in before] != before


def test_the_dll_that_windows_cannot_find_is_named(tmp_path):
    """pip carries launchers for Windows, and no other system has the libraries that they need."""
    pip = next(Path(ensurepip.__file__).parent.rglob("pip-*.whl"), None) or pytest.skip("needs Python's pip")
    with zipfile.ZipFile(pip) as archive:
        (tmp_path / "ggml-cuda.dll").write_bytes(archive.read("pip/_vendor/distlib/t64.exe"))
    assert first_missing(tmp_path / "ggml-cuda.dll") == "KERNEL32.dll"


def test_a_command_for_windows_has_no_single_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command(r"C:\My Tools\python.exe", ":all:") == r'"C:\My Tools\python.exe" :all:'
