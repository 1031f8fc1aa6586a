"""Finding backends on disk, and saying what is wrong with them."""

import json
import os
import pwd
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from moorage.plugins.llama.backends.combining import combine, kinds_of, modules_of
from moorage.plugins.llama.backends.install import find_backends as find_unowned
from moorage.sdk import GIB, BackendSettings, Config, Device, backends

CARD = Device(id="cuda:0", name="card", kind="discrete", total_bytes=GIB, free_bytes=GIB)
NOBODY = 65534


@pytest.fixture
def root():
    """Not under tmp_path, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "extra").mkdir()
        yield Path(folder, "extra")


@pytest.fixture
def config(root):
    return Config(home=str(root.parent / "home"), backends=BackendSettings(paths=(str(root),)))


def make(folder, module="libggml-cuda.so", content=b"module", **record):
    folder.mkdir(parents=True)
    if module:
        (folder / module).write_bytes(content)
    if record:
        (folder / "backend.json").write_text(json.dumps(record))
    return folder


@contextmanager
def unprivileged():
    was = os.geteuid()
    os.seteuid(was or NOBODY)
    try:
        yield
    finally:
        os.seteuid(was)


def test_a_provider_finds_its_own_kind_by_the_module_and_not_the_name(root, config):
    folder = make(root / "fast", architectures=["8.6", "8.9"], toolkit="CUDA 12.9")
    make(root / "cuda-lookalike", "libggml-hip.so")
    (root / "notes.txt").write_text("not a backend")
    [found] = backends.find_backends(config, "cuda", [CARD])
    assert (found.name, found.devices, found.problems) == ("fast", ("cuda:0",), ())
    assert found.details["architectures"] == "8.6 8.9"
    assert modules_of(found) == [folder / "libggml-cuda.so"]
    assert [backend.name for backend in backends.find_backends(config, "rocm", [])] == ["cuda-lookalike"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ({"module": None}, "backend_incomplete", "has no libggml-cuda.so"),
        ({"content": b""}, "backend_incomplete", "is empty"),
        ({"files": {"libggml-cuda.so": 2000}}, "backend_incomplete", "has 6 bytes, not 2,000"),
        ({"files": {"libcublas.so.12": 5}}, "backend_incomplete", "libcublas.so.12 is missing"),
        ({"architectures": 86}, "backend_incomplete", "backend.json is damaged"),
        ({"engine_version": "0.3.1"}, "backend_stale", "built for llama-cpp-python 0.3.1"),
        ({"version": 2}, "backend_stale", "newer Moorage"),
    ],
)
def test_each_fault_has_a_cause_and_the_command_that_mends_it(root, config, arguments, code, words):
    make(root / "cuda-12", **arguments)
    [found] = backends.find_backends(config, "cuda", [CARD])
    [problem] = found.problems
    assert problem.code == code
    assert words in problem.message
    assert "moorage backend install cuda --name cuda-12" in problem.remedy


def test_a_folder_with_two_modules_is_refused(root, config):
    (make(root / "both") / "libggml-vulkan.so").write_bytes(b"module")
    [found] = backends.all_backends(config)
    assert [problem.code for problem in found.problems] == ["backend_conflict"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_by_a_windows_editor_is_read(root, config, encoding):
    (make(root / "cuda") / "backend.json").write_text('{\r\n"toolkit": "12.4", "by": "me"\r\n}', encoding)
    [found] = backends.all_backends(config)
    assert (found.problems, found.details["toolkit"]) == ((), "12.4")


@pytest.mark.parametrize("locked", ["", "cuda-12", "cuda-12/libggml-cuda.so", "cuda-12/backend.json"])
def test_whatever_the_user_cannot_read_is_named_and_charged_to_the_card(root, config, locked):
    make(root / "cuda-12", kind="cuda")
    find_unowned(config, [CARD])  # so that nothing is left to import as a user who may not be able to
    (root / locked).chmod(0)
    with unprivileged():
        [found] = [*backends.find_backends(config, "cuda", [CARD]), *find_unowned(config, [CARD])]
        user = pwd.getpwuid(os.geteuid()).pw_name
    (root / locked).chmod(0o755)
    [problem] = found.problems
    assert (problem.code, found.devices) == ("backend_unreadable", ("cuda:0",))
    assert f'User "{user}" cannot read {root / locked}' in problem.message
    assert "chmod -R a+rX" in problem.remedy


def test_a_link_to_a_disk_that_is_gone_is_reported(root, config):
    (root / "cuda").symlink_to(root / "unmounted")
    [found] = backends.all_backends(config)
    assert [problem.code for problem in found.problems] == ["backend_incomplete"]


def test_the_fingerprint_changes_with_the_files_and_only_then(root, config):
    folder = make(root / "cuda")
    [first], [again] = backends.all_backends(config), backends.all_backends(config)
    (folder / "libcublas.so.12").write_bytes(b"the missing dependency")
    [changed] = backends.all_backends(config)
    assert first.fingerprint == again.fingerprint != changed.fingerprint


def test_two_folders_of_one_name_are_both_offered(root, config):
    installed = make(backends.install_folder(config) / "cuda")
    make(root / "cuda")
    found = {backend.name: backend.path for backend in backends.all_backends(config)}
    assert found == {"cuda": str(installed), "cuda~2": str(root / "cuda")}


def test_a_retired_backend_stands_in_only_until_its_successor_arrives(root, config):
    retired = make(backends.retired_folder(root / "cuda"))
    make(root / ".staged")
    assert [(b.name, b.path) for b in backends.all_backends(config)] == [("cuda", str(retired))]
    make(root / "cuda")
    assert [(b.name, b.path) for b in backends.all_backends(config)] == [("cuda", str(root / "cuda"))]


def test_a_linked_in_build_is_found_and_keeps_out_a_module_of_its_kind(root, config, tmp_path, monkeypatch):
    for name in ("libggml-base.so", "libggml-cpu.so", "libggml-cuda.so", "libggml-cuda.so.1"):
        (tmp_path / name).write_bytes(b"library")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    make(root / "cuda")
    linked, module = backends.all_backends(config)
    assert (linked.name, linked.path, modules_of(linked)) == ("cuda-builtin", None, [])
    assert [problem.code for problem in module.problems] == ["backend_conflict"]


def test_a_combined_backend_loads_both_modules_and_claims_both_sets_of_devices(root, config):
    folders = make(root / "cuda"), make(root / "rpc", "libggml-rpc.so")
    cuda, rpc = backends.all_backends(config)
    both = combine(cuda.claiming([CARD]), rpc)
    assert (both.name, both.devices, kinds_of(both)) == ("cuda+rpc", ("cuda:0",), ["cuda", "rpc"])
    assert tuple(module.parent for module in modules_of(both)) == folders


def test_vulkan_claims_nothing_and_leaves_its_devices_to_the_engine(root, config):
    make(root / "vk", "libggml-vulkan.so")
    make(root / "cuda")
    assert [(b.name, b.kind, b.devices) for b in find_unowned(config, [CARD])] == [("vk", "vulkan", ())]
    assert "COOPMAT" in backends.read_folder(root / "vk", "vk").remedies["wrong_result"]


def test_a_path_that_is_missing_matters_only_where_there_is_a_gpu(root, config):
    shutil.rmtree(root)
    assert find_unowned(config, []) == []
    [found] = find_unowned(config, [CARD])
    assert [problem.code for problem in found.problems] == ["backend_missing"]


def test_a_path_that_is_itself_a_backend_is_explained(root, config):
    (root / "libggml-cuda.so").write_bytes(b"module")
    [found] = find_unowned(config, [CARD])
    assert f"name {root.parent} in [backends] paths" in found.problems[0].remedy
