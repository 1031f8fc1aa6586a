"""`moorage backend`, run as a user runs it, on simulated GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from moorage.sdk.backends import BuildRecord, engine_version
from moorage.sdk.testing import run_cli, wait_until
from moorage.sdk.testing.rig import Card


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def backend(rig, home):
    """Runs the command. The rig's own backend folder is not searched: it stands for "built elsewhere"."""
    rig.plug(Card(architecture="8.6"))
    return lambda *args, config="": run_cli("backend", *args, home=home, config=config, env=rig.environment)


def listed(backend):
    return {row["name"]: row for row in json.loads(backend("list", "--json").stdout)["backends"]}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def installed(rig, home):
    """A working backend named cuda, and the bytes of its files."""
    (home / "backends").mkdir(parents=True)
    rig.add_backend("old", ["8.6"]).rename(home / "backends/cuda")
    return contents(home / "backends/cuda")


def test_a_backend_is_added_only_after_computing_and_can_be_removed(rig, home, backend):
    source = rig.add_backend("cuda-12", described=False)
    (source / "libextra.so.1.2").write_bytes(b"bundled")
    (source / "libextra.so.1").symlink_to(source / "libextra.so.1.2")
    umask = os.umask(0o077)
    try:
        added = backend("add", source)
    finally:
        os.umask(umask)
    assert added.returncode == 0, added.stderr
    assert "right answer on cuda:0" in added.stdout
    assert rig.ledger()[0].nodes > 0

    folder = home / "backends/cuda-12"
    assert all(path.stat().st_mode & 0o004 for path in (folder.parent, folder, *folder.iterdir()))
    assert (folder / "libextra.so.1").resolve() == folder / "libextra.so.1.2"
    assert json.loads((folder / "backend.json").read_text())["engine_version"] == engine_version()
    assert listed(backend)["cuda-12"]["validated"] == ["cuda:0"]

    assert backend("remove", "cuda-12").returncode == 0
    assert not folder.exists()
    assert (source / "libggml-cuda.so").exists()


@pytest.mark.parametrize(
    ("build", "code"),
    [
        ({"damage": "empty"}, "backend_incomplete"),
        ({"engine_version": "0.3.1"}, "backend_stale"),
        pytest.param({"damage": "dependency"}, "dependency_missing", marks=pytest.mark.slow),
        pytest.param({"architectures": ["6.1"]}, "architecture_unsupported", marks=pytest.mark.slow),
        ({}, "wrong_result"),
    ],
)
def test_a_bad_backend_never_replaces_a_good_one(rig, home, backend, installed, build, code):
    rig.fail("kernel", "wrong", backend="new")
    refused = backend("add", rig.add_backend("new", **build), "--name", "cuda")
    assert refused.returncode == 1
    assert code in refused.stderr
    assert contents(home / "backends/cuda") == installed
    assert [path.name for path in (home / "backends").iterdir() if path.is_dir()] == ["cuda"]


@pytest.mark.slow
def test_a_replacement_may_not_strand_a_card(rig, home, backend, installed):
    rig.plug(Card(architecture="8.6"), Card(architecture="6.1"))
    refused = backend("add", rig.add_backend("new", ["6.1"]), "--name", "cuda")
    assert "drives cuda:0, and the new one does not" in refused.stderr
    assert contents(home / "backends/cuda") == installed


@pytest.mark.slow
def test_an_install_that_is_killed_leaves_the_old_backend_and_can_be_repeated(rig, home, backend, installed):
    source = rig.add_backend("new")
    rig.fail("kernel", "hang", backend="new")
    command = [sys.executable, "-m", "moorage.core.cli", "backend", "add", source, "--name", "cuda"]
    environment = os.environ | rig.environment | {"MOORAGE_HOME": str(home), "MOORAGE_CONFIG": os.devnull}
    with subprocess.Popen(command, env=environment) as process:
        wait_until((home / "backends/.staged/libggml-cuda.so").exists)
        process.kill()
    assert {name: row["validated"] for name, row in listed(backend).items()} == {
        "cpu": ["cpu"],
        "cuda": ["cuda:0"],
    }
    rig.heal()
    assert backend("add", source, "--name", "cuda").returncode == 0
    assert contents(home / "backends/cuda") == contents(source) != installed


def test_a_backend_that_moorage_did_not_install_is_never_deleted(rig, backend):
    folder = rig.add_backend("cuda")
    refused = backend("remove", "cuda", config=rig.config)
    assert (refused.returncode, folder.exists()) == (1, True)
    assert "did not install" in refused.stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["remove", "../.."], "There is no backend"),
        (["add", "/no/such/folder"], "does not exist"),
        (["build", "rpc", "--name", "../up"], "cannot be the name"),
        (["build", "cuda", "--arch", "ampere"], "Write it like 8.6"),
        (["build", "rpc", "--output", Path(__file__).parent], "holds something else"),
        (["build", "rocm", "--arch", "gfx1100"], "give both --arch and --output"),
    ],
)
def test_a_mistake_is_explained_before_any_work(backend, args, words):
    refused = backend(*args)
    assert refused.returncode == 1
    assert words in refused.stderr


def test_a_build_is_for_the_cards_that_are_found(rig, backend, tmp_path):
    """A toolkit that knows no card at all names the ones that were asked of it."""
    rig.plug(Card(architecture="8.6"), Card(architecture="6.1"), Card(architecture="8.6"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    assert "compute capability 6.1, 8.6;" in backend("build", "cuda", "--toolkit", tmp_path).stderr


def test_a_renewal_builds_with_the_toolkit_and_for_the_cards_of_the_first_build(rig, home, backend, tmp_path):
    rig.plug(Card())
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    (home / "backends").mkdir(parents=True)
    folder = rig.add_backend("cuda", ["6.1", "8.6"], engine_version="0.3.1").rename(home / "backends/cuda")
    replace(BuildRecord.read(folder), built="2026-01-01", toolkit_folder=str(tmp_path)).write(folder)
    assert f"({tmp_path}/bin/nvcc) cannot build for compute capability 6.1, 8.6;" in backend("renew").stderr


@pytest.mark.slow
def test_an_engine_with_cuda_linked_in_serves_the_model_and_keeps_modules_out(rig, serve, chat_model):
    rig.plug(Card())
    rig.link_backend()
    rig.add_backend("cuda")
    model = f'[models.m]\nsource = "{chat_model}"\nplacement = "gpu"\ncontext = 256\nthreads = 1\n'
    server = serve(model + rig.config, rig.environment)
    reply = server.http.post(
        "/api/generate", json={"model": "m", "prompt": "Hi", "options": {"num_predict": 2}}
    )
    assert reply.headers["X-Moorage-Placement"] == "31/31"
    found = {row["name"]: row for row in server.http.get("/moorage/devices").json()["backends"]}
    assert [problem["code"] for problem in found["cuda"]["problems"]] == ["backend_conflict"]
    [loaded] = server.http.get("/api/ps").json()["models"]
    assert rig.ledger(loaded["pid"])[0].bytes == pytest.approx(loaded["size_vram"], rel=0.01)
