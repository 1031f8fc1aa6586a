"""Proving, choosing and reporting the kernels, as a user meets it."""

import json
import os

import pytest

from moorage.plugins.llama.kernels.catalog import INSTRUCTION_SETS, WORK
from moorage.plugins.llama.kernels.choice import runnable_instruction_sets
from moorage.sdk import GIB
from moorage.sdk.testing import LiveServer, run_cli
from moorage.sdk.testing.rig import Card

SABOTAGE = """
import sys

if "moorage.plugins.llama.kernels.probe" in sys.orig_argv:
    from dataclasses import replace
    from moorage.plugins.llama.kernels.codegen import formats, ir, matmul

    {}
"""
WRONG = 'print("a stray line"); formats.FORMATS["Q8_0"] = replace(formats.FORMATS["Q8_0"], zero=127)'
CRASHING = """compute = matmul.MatMul.compute
    matmul.MatMul.compute = lambda *all: (all[1].source(9).store(all[2].size), compute(*all))"""
SLOW = """compute = matmul.MatMul.compute
    matmul.MatMul.compute = lambda *all: [(compute(*all), all[2].barrier()) for _ in ir.loop(0, 30)]"""


@pytest.fixture
def home(tmp_path):
    """With no kernels or timings yet, and none shared with other tests."""
    for name in ("kernels", "timings"):
        (tmp_path / "home/cache" / name).mkdir(parents=True)
    return tmp_path / "home"


def config(model, *lines):
    return "\n".join(["[defaults]", "threads = 1", "[models.small]", f"source = '{model}'", *lines])


def sabotaged(folder, line):
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(line))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def ask(server):
    body = {"model": "small", "prompt": "The capital of France is", "raw": True, "stream": False}
    reply = server.http.post("/api/generate", json=body | {"options": {"temperature": 0, "num_predict": 4}})
    assert "Paris" in reply.json()["response"]
    return reply


def kernels_of(server):
    [model] = server.http.get("/moorage/status").json()["models"]
    return {each["work"]: (each["by"], each["detail"]) for each in model["placement"]["kernels"]}


def test_by_default_they_are_compiled_once_used_and_reported(chat_model, home):
    with LiveServer(config(chat_model), home) as server:
        ask(server)
        assert {work: by for work, (by, _) in kernels_of(server).items()} == {
            "Q8_0": "moorage",
            "F16 attention": "moorage",
        }
        assert "CPU kernels of small:\n  Moorage's (" in server.cli("ps").stdout
        with open(f"/proc/{server.process.pid}/maps") as maps:  # noqa: PTH123
            assert "llvmlite" not in maps.read()
    products, attention = files = sorted(home.glob("cache/kernels/*/*"), reverse=True)
    good, untouched = products.read_bytes(), attention.stat().st_mtime_ns
    products.write_bytes(damaged := good[:5000] + bytes(64) + good[5064:])
    with LiveServer(config(chat_model), home) as server:
        ask(server)
        assert kernels_of(server)["Q8_0"][0] == "moorage"
    assert len(files) == 2 and attention.stat().st_mtime_ns == untouched
    assert products.read_bytes() != damaged


@pytest.mark.parametrize(
    ("line", "cause"), [(WRONG, "was off by"), (CRASHING, "Segmentation fault")], ids=["wrong", "crashing"]
)
def test_a_faulty_kernel_is_named_and_the_engine_takes_over(line, cause, chat_model, home, tmp_path):
    with LiveServer(config(chat_model, 'kernels = "moorage"'), home, sabotaged(tmp_path, line)) as server:
        assert "kernel for Q8_0" in ask(server).text
        assert kernels_of(server)["Q8_0"] == ("engine", "Moorage's failed its proof")
        assert kernels_of(server)["F16 attention"][0] == "moorage"
        [problem] = server.http.get("/health").json()["problems"]
        assert problem["code"] == "kernel_failed"
        assert "kernel for Q8_0" in problem["message"] and cause in problem["message"]


@pytest.mark.slow
def test_doctor_and_selftest_name_a_faulty_kernel_and_try_it_again(home, tmp_path):
    for command in ("doctor", "selftest"):
        done = run_cli(command, home=home, env=sabotaged(tmp_path, WRONG))
        assert done.returncode == 1
        assert (
            "the engine's (Moorage's failed its proof): Q8_0" in done.stdout
            and "kernel_failed" in done.stdout
        )
    assert run_cli("doctor", home=home).returncode == 0


@pytest.mark.slow
def test_one_that_is_timed_the_slower_is_used_only_when_asked_for(chat_model, home, tmp_path):
    text = config(chat_model, "[models.forced]", f"source = '{chat_model}'", 'kernels = "moorage"')
    with LiveServer(text, home, sabotaged(tmp_path, SLOW)) as server:
        ask(server)
        assert kernels_of(server)["Q8_0"] == ("engine", "timed the quicker")
        plan = json.loads(server.cli("plan", "forced", "--json").stdout)
        assert {kernel["by"] for kernel in plan["kernels"]} == {"moorage"}


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (['kernels = "engine"'], 'kernels = "engine"'),
        (["kernel_trials = false"], "kernel_trials = false"),
        (["[plugins]", 'disable = ["kernels"]'], "plugin is not running"),
    ],
)
def test_where_they_are_not_wanted_nothing_is_compiled(lines, why, chat_model, home):
    with LiveServer(config(chat_model, "speculation = false", *lines), home) as server:
        ask(server)
        assert all(by == "engine" and why in detail for by, detail in kernels_of(server).values())
    assert not any(home.glob("cache/kernels/*"))


@pytest.mark.slow
def test_without_trials_they_can_be_used_and_nothing_is_timed(chat_model, home):
    lines = 'kernels = "moorage"', "kernel_trials = false", "speculation = false"
    with LiveServer(config(chat_model, *lines), home) as server:
        ask(server)
        assert {by for by, _ in kernels_of(server).values()} == {"moorage"}
    assert not any(home.glob("cache/timings/*"))
    assert all(b"\xa7speedup\xc0" in file.read_bytes() for file in home.glob("cache/kernels/*/*"))


@pytest.mark.slow
def test_a_probe_that_hangs_costs_one_timeout_and_not_the_model(chat_model, home, tmp_path):
    text = config(chat_model, "speculation = false", "[backends]", "probe_timeout = 8")
    with LiveServer(
        text, home, sabotaged(tmp_path, "print('a stray line'); import time; time.sleep(999)")
    ) as server:
        warnings = ask(server).text
    assert "Q8_0 gave no answer in 8 s" in warnings and "F16 attention was not tried" in warnings
    assert not any(home.glob("cache/kernels/*/*"))


def test_a_broken_llvmlite_is_named_and_the_model_still_answers(chat_model, home, tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise OSError('libllvmlite.so is cut short')")
    with LiveServer(config(chat_model, "speculation = false"), home, sabotaged(tmp_path, "")) as server:
        assert "libllvmlite.so is cut short" in ask(server).text


def test_an_instruction_set_that_the_processor_lacks_is_not_passed_over_in_silence(tmp_path):
    lacking = next(name for name in INSTRUCTION_SETS if name not in runnable_instruction_sets())
    done = run_cli("doctor", home=tmp_path, config=f"[plugins.kernels]\ninstructions = '{lacking}'")
    assert "kernels_unavailable" in done.stdout and f"this processor lacks {lacking}" in done.stdout


@pytest.mark.parametrize(("gpu_layers", "work"), [(20, {"Q8_0", "F16 attention"}), (31, set())])
def test_beside_a_simulated_card_they_compute_what_is_left_in_ram(
    gpu_layers, work, rig, chat_model, tmp_path
):
    rig.plug(Card(total=8 * GIB))
    rig.add_backend()
    text = config(chat_model, f"gpu_layers = {gpu_layers}", rig.config)
    with LiveServer(text, tmp_path, rig.environment) as server:
        assert ask(server).headers["X-Moorage-Placement"] == f"{gpu_layers}/31"
        assert {name for name, (by, _) in kernels_of(server).items() if by == "moorage"} == work


def test_doctor_says_whose_kernel_does_each_kind_of_work(tmp_path):
    kernels = json.loads(run_cli("doctor", "--json", home=tmp_path).stdout)["kernels"]
    assert tuple(kernel["work"] for kernel in kernels) == WORK
    assert "CPU kernels\n  " in run_cli("doctor", home=tmp_path).stdout
