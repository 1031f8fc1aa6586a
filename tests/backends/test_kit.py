"""The kit for a machine with no network, where a missing file cannot be fetched."""

import shutil
import sys

import pytest

from benchmarks.kit import run
from benchmarks.kit.__main__ import engine_files
from benchmarks.peers.client import BenchmarkError
from benchmarks.peers.programs import configure_llama_server
from benchmarks.peers.servers import LlamaServer, Terms
from moorage.sdk import MIB
from moorage.sdk.testing.rig import Card
from tests.upstream.test_llama_server import PROGRAM


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_trimmed_source_has_all_that_llama_server_is_made_of(engine_source, tmp_path):
    top = engine_source.parents[1]
    for path in engine_files(top):
        copy = tmp_path / path.relative_to(top)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    configure_llama_server(tmp_path / engine_source.relative_to(top), tmp_path / "build")
    assert (tmp_path / "build/tools/server/CMakeFiles/llama-server.dir").is_dir()


@pytest.mark.skipif(not PROGRAM, reason="needs LLAMA_SERVER")
def test_the_peer_is_measured_wholly_on_the_gpu_or_not_at_all(rig, chat_model, tmp_path, monkeypatch):
    """It is built for the CPU, and lists a module's card even where it would not use it."""

    def peak_bytes(folder, *cards):
        rig.plug(*cards)
        peer = LlamaServer(Terms(chat_model, {}, 1, 256, gpu=True), tmp_path / folder, PROGRAM)
        peer.start()
        peer.stop()
        return rig.ledger()[0].peak_bytes

    module = rig.add_backend() / "libggml-cuda.so"
    for name, value in (rig.environment | {"GGML_BACKEND_PATH": str(module)}).items():
        monkeypatch.setenv(name, value)
    assert peak_bytes("roomy", Card()) > 130 * MIB
    with pytest.raises(BenchmarkError, match="exited"):
        peak_bytes("small", Card(total=100 * MIB))
    with pytest.raises(BenchmarkError, match="shows no GPU"):
        peak_bytes("none")


@pytest.fixture
def kit(tmp_path, monkeypatch):
    """Runs the script with steps that only note their names. Returns its status, and those that ran."""
    ran = []

    def noting(name):
        return lambda options: ran.append(name) or ()

    steps = {name: step._replace(commands=noting(name), proof="") for name, step in run.STEPS.items()}
    for name, value in {"KIT": tmp_path, "WORK": tmp_path / "work", "STEPS": steps}.items():
        monkeypatch.setattr(run, name, value)
    (tmp_path / ".python-version").write_text("{}.{}".format(*sys.version_info))

    def main(*arguments):
        ran.clear()
        monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        return run.main(), list(ran)

    return main


def test_what_has_passed_is_run_again_only_after_a_build_or_for_other_options(kit, tmp_path):
    assert kit() == (0, list(run.STEPS))
    assert kit() == (0, [])
    assert kit("--model", "other.gguf") == (0, ["benchmark"])
    assert kit("backend") == (0, ["backend"])
    assert "| selftest | not run |" in (tmp_path / "report.md").read_text()
    assert kit() == (0, ["selftest", "gpu-tests", "benchmark"])


def test_a_missing_file_is_named_in_the_report(kit, tmp_path):
    run.STEPS["engine"] = run.Step(lambda options: [run.find(tmp_path, "source-*")], builds=True)
    assert kit() == (1, ["environment"])
    assert "source-* is missing" in (tmp_path / "report.md").read_text()
