"""Builds Moorage for this machine's NVIDIA cards, tries it, and writes report.md. It needs no network.

Run it again to go on from where it stopped. It writes only in its own folder, and imports only what comes
with Python.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import traceback
import venv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

KIT = Path(__file__).resolve().parent
WORK = KIT / "work"
PYTHON = WORK / "venv/bin/python"
SOURCES = WORK / "cache/moorage/engine"
"""Where Moorage looks for the engine's source before it would fetch it."""
MODEL = WORK / "model.gguf"

_MOORAGE = (PYTHON, "-m", "moorage.core.cli")
_OFFLINE = ("--isolated", "install", "--no-index", "--no-deps", "--no-cache-dir", "--force-reinstall")
_ROWS = ("one", "four", "prompt", "shared", "turns", "first", "gap", "cold")
"""Those that do not depend on what a model says."""
_TAIL = 30

Commands = Iterator[Sequence[object]]


class Step(NamedTuple):
    commands: Callable[[argparse.Namespace], Commands]
    needs: tuple[str, ...] = ()
    proof: str = ""
    """A pattern that its output must match, where a command would also succeed with no GPU."""
    builds: bool = False
    """A build's output is reported only when it fails, and what was tried before it is tried again."""


def find(folder: Path, pattern: str) -> Path:
    if found := next(folder.glob(pattern), None):
        return found
    raise FileNotFoundError(f"{folder / pattern} is missing. Copy the whole kit again.")


def environment(options: argparse.Namespace) -> Commands:
    venv.create(WORK / "venv", symlinks=True)
    wheels = sorted(KIT.glob("wheels/*.whl"))
    yield PYTHON, find(KIT, "wheels/pip-*.whl") / "pip", *_OFFLINE, *wheels
    with tarfile.open(KIT / "engine.tar.xz") as archive:
        archive.extractall(SOURCES, filter="data")
    # cuBLAS may be here only as a wheel of this Python's. Nothing else of its packages is let in.
    borrowed = WORK / "borrowed"
    shutil.rmtree(borrowed, ignore_errors=True)
    borrowed.mkdir()
    if cublas := next(
        (path for home in sys.path for path in Path(home).glob("nvidia/cu*/lib/libcublas.so.13")), None
    ):
        (borrowed / "nvidia").symlink_to(cublas.parents[2])
    (find(WORK, "venv/lib/*/site-packages") / "borrowed.pth").write_text(f"{borrowed}\n")


def engine(options: argparse.Namespace) -> Commands:
    resumable = ("--no-build-isolation", "--config-settings", f"build-dir={WORK / 'engine'}")
    yield PYTHON, "-m", "pip", *_OFFLINE, "--verbose", *resumable, find(SOURCES, "source-*/")


def backend(options: argparse.Namespace) -> Commands:
    yield *_MOORAGE, "backend", "build", "cuda", *(("--jobs", options.jobs) if options.jobs else ())


def selftest(options: argparse.Namespace) -> Commands:
    yield *_MOORAGE, "selftest"


def gpu_tests(options: argparse.Namespace) -> Commands:
    yield PYTHON, "-m", "pytest", "-q", "-rs", "-o", "markers=gpu", "tests/devices/test_real_gpus.py"


def llama_server(options: argparse.Namespace) -> Commands:
    """It is built for the CPU, and loads the very module that Moorage does."""
    yield PYTHON, "-c", "from benchmarks.peers.programs import build_llama_server as build; build()"


def benchmark(options: argparse.Namespace) -> Commands:
    model, server = options.model or MODEL, find(WORK, "cache/*/llama-server-*/bin/llama-server")
    if not options.model:
        write = "import sys; from moorage.sdk.testing.random_model import write_random as write"
        yield PYTHON, "-c", f"{write}; write(sys.argv[1], 'llama-8b')", MODEL
    yield (
        *(PYTHON, "-m", "benchmarks.peers", "--model", model, "--embedder", model, "--rows", *_ROWS),
        *("--peers", "llama-server", "--llama-server", server, "--gpu"),
        *("--context", 32768, "--row-seconds", 20, *shlex.split(options.benchmark)),
    )


STEPS = {
    "environment": Step(environment, builds=True),
    "engine": Step(engine, ("environment",), builds=True),
    "backend": Step(backend, ("engine",), builds=True),
    "llama-server": Step(llama_server, ("engine",), builds=True),
    "selftest": Step(selftest, ("engine",), proof=r"^ok +cuda:"),
    "gpu-tests": Step(gpu_tests, ("engine",), proof=r"^\d+ passed(?!.*skipped)"),
    "benchmark": Step(benchmark, ("llama-server",)),
}


class Progress:
    """How each step ended, kept on disk together with the report that is made of it."""

    def __init__(self) -> None:
        self._file = WORK / "progress.json"
        self._steps = json.loads(self._file.read_text())["steps"] if self._file.exists() else {}

    def passed(self, name: str) -> bool:
        return name in self._steps and self._steps[name]["outcome"] == "passed"

    def record(self, name: str, outcome: str, seconds: float = 0) -> None:
        self._steps[name] = {"outcome": outcome, "seconds": round(seconds)}
        if STEPS[name].builds:
            self._steps = {other: ending for other, ending in self._steps.items() if STEPS[other].builds}
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps({"version": 1, "steps": self._steps}))
        draft.replace(self._file)
        (KIT / "report.md").write_text("\n".join(self._report()), encoding="utf-8")

    def _report(self) -> Iterator[str]:
        yield f"# Moorage on {platform.platform()}, Python {platform.python_version()}\n"
        yield "| Step | Outcome | Seconds |\n|---|---|---|"
        for name in STEPS:
            ending = self._steps.get(name, {"outcome": "not run", "seconds": 0})
            yield f"| {name} | {ending['outcome']} | {ending['seconds']} |"
        for name, step in STEPS.items():
            lines = output_of(name).splitlines()
            if lines and name in self._steps and not (step.builds and self.passed(name)):
                yield "\n".join([f"\n## {name}\n\n```", *(lines[-_TAIL:] if step.builds else lines), "```\n"])


def output_of(name: str) -> str:
    log = WORK / f"{name}.log"
    return log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""


def variables(options: argparse.Namespace) -> dict[str, str]:
    """Nothing of the user's own Moorage is read or changed."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("MOORAGE_", "PYTHON"))}
    own = {"MOORAGE_HOME": WORK / "home", "XDG_CACHE_HOME": WORK / "cache", "PYTHONUNBUFFERED": 1}
    own |= {
        "XDG_CONFIG_HOME": WORK / "config",
        "GGML_BACKEND_PATH": WORK / "home/backends/cuda/libggml-cuda.so",
    }
    own |= {"CMAKE_BUILD_PARALLEL_LEVEL": options.jobs} if options.jobs else {}
    return kept | {name: str(value) for name, value in own.items()}


def perform(name: str, options: argparse.Namespace) -> str:
    """Returns the outcome."""
    step = STEPS[name]
    with (WORK / f"{name}.log").open("w", encoding="utf-8") as log:
        try:
            for command in step.commands(options):
                words = list(map(str, command))
                if status := subprocess.call(words, cwd=KIT, env=variables(options), stdout=log, stderr=log):
                    return f"failed with status {status}"
        except Exception:  # the report is all that comes back from this machine
            traceback.print_exc(file=log)
            return "failed"
    return "passed" if re.search(step.proof, output_of(name), re.MULTILINE) else "did not run on a GPU"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"run these, even if they have passed: {', '.join(STEPS)}")
    add("--jobs", type=int, help="how many compilers run at once")
    add("--model", type=lambda text: Path(text).resolve(), help="a GGUF, in place of a generated 8B model")
    add("--benchmark", default="", metavar="OPTIONS", help="further options for benchmarks.peers")
    options = parser.parse_args()
    wanted = (KIT / ".python-version").read_text().strip()
    if not platform.python_version().startswith(f"{wanted}."):
        parser.error(f"this kit's wheels are for Python {wanted}; run it with that, or make another kit")
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]}; there are: {', '.join(STEPS)}")
    return options


def main() -> int:
    options = parse_arguments()
    WORK.mkdir(exist_ok=True)
    progress = Progress()
    chosen = [name for name in STEPS if name in (options.steps or STEPS)]
    again = options.steps or (["benchmark"] if options.model or options.benchmark else [])
    for name in chosen:
        if progress.passed(name) and name not in again:
            continue
        started = time.monotonic()
        print(f"{name} (see {WORK / name}.log): ", end="", flush=True)
        if lacking := [need for need in STEPS[name].needs if not progress.passed(need)]:
            outcome = f"waits for {lacking[0]}"
        else:
            progress.record(name, "interrupted")  # which is what stands if this process is killed
            outcome = perform(name, options)
        progress.record(name, outcome, time.monotonic() - started)
        print(outcome)
    print(f"The report is {KIT / 'report.md'}.")
    return 0 if all(map(progress.passed, chosen)) else 1


if __name__ == "__main__":
    sys.exit(main())
