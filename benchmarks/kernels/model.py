"""Whole steps of a model on both sets of kernels, and how far each is from F32.

Run with `python -m benchmarks.kernels.model MODEL...`. Each is a GGUF file, or a name to pull. The table goes
to standard output, and the engine's log to standard error.
"""

import argparse
import ctypes
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from msgspec import structs

from benchmarks.kernels import limits
from benchmarks.peers.programs import CACHE, find_model
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.engine import LlamaEngine
from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.kernels.choice import GeneratedKernels, runnable_instruction_sets
from moorage.plugins.llama.kernels.codegen.targets import TARGETS
from moorage.plugins.llama.kernels.settings import KernelSettings
from moorage.sdk import CPU, Backend, Floats, Layout, ModelSettings, Plain
from moorage.sdk.batcher import Span
from moorage.sdk.gguf import describe

_TEXT = Path(__file__).parents[2] / "CONTRIBUTING.md"
_DEPTH, _BATCHES, _SCORED, _ROWS = 128, (1, 4, 8, 256), 512, 32


class Subject:
    """A loaded model. The process computes with the kernels of whichever stepped last."""

    def __init__(self, engine: LlamaEngine, path: Path, kernels: str, threads: int) -> None:
        settings = ModelSettings(speculation=False, kernel_trials=False, extra={"kernels": kernels})
        model = structs.replace(describe(path.stem, [path]), settings=settings)
        self.loaded = engine.load(model, Layout(context=1024, threads=threads), {CPU: engine.devices()[0]})
        self._activate = partial(engine.cpu_kernels.activate, self.loaded.placement().kernels)
        self._decoder = LlamaDecoder(self.loaded.session)
        self._tokens = self.loaded.tokenizer.encode([Plain(_TEXT.read_text())], add_special=True)

    def close(self) -> None:
        self.loaded.close()

    def step(self, start: int, count: int) -> Floats:
        self._activate()
        self._decoder.rewind(0, start)
        return self._decoder.decode(
            [Span(0, self._tokens[start : start + count], count if count <= _ROWS else 1)]
        )

    def log_probabilities(self) -> Floats:
        logits = np.concatenate([self.step(start, _ROWS).astype(float) for start in range(0, _SCORED, _ROWS)])
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def in_turns(actions: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """By action and round. Each is the better of two, as the first may meet the last action's threads."""
    return np.array(
        [[min(timeit.repeat(action, number=1, repeat=2)) for action in actions] for _ in range(rounds)]
    ).T


def as_f32(path: Path, folder: Path) -> Path:
    """The same weights, so that only the arithmetic differs."""
    params, target = llama.llama_model_quantize_default_params(), folder / "f32.gguf"
    params.ftype, params.allow_requantize = llama.LLAMA_FTYPE_ALL_F32, True
    if llama.llama_model_quantize(bytes(path), bytes(target), ctypes.byref(params)):
        raise SystemExit(f"{path} could not be written as F32.")
    return target


def cells(engine: LlamaEngine, path: Path, arguments: argparse.Namespace) -> Iterator[str]:
    with ExitStack() as held:

        def load(file: Path, kernels: str) -> Subject:
            return held.enter_context(closing(Subject(engine, file, kernels, arguments.threads)))

        both = load(path, "moorage"), load(path, "engine")
        read = held.enter_context(
            limits.reading(TARGETS[arguments.instructions], np.memmap(path, mode="r"), arguments.threads)
        )
        for subject in both:
            subject.step(0, _DEPTH)
        for tokens in _BATCHES:
            steps = [partial(subject.step, _DEPTH, tokens) for subject in both]
            ours, theirs, memory = in_turns([*steps, read], arguments.rounds if tokens <= _ROWS else 1)
            if tokens == 1 and both[0].loaded.session.weights.has_experts:  # A token reads few of them.
                yield from (f"{1000 * statistics.median(ours):.1f}", "", "")
            elif tokens == 1:
                yield from (
                    f"{1000 * statistics.median(ours):.1f}",
                    f"{statistics.median(memory / ours):.0%}",
                )
                yield f"{statistics.median(theirs / memory):.2f}"
            yield f"{statistics.median(theirs / ours):.2f}"
        if arguments.error:
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="moorage-kernels-")))
            exact = load(as_f32(path, folder), "engine").log_probabilities()
            for subject in both:
                yield f"{np.mean(np.sum(np.exp(exact) * (exact - subject.log_probabilities()), axis=1)):.2g}"


def main() -> None:
    runnable = runnable_instruction_sets()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels.model", description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--instructions", choices=runnable, default=next(iter(runnable), None))
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--error", action="store_true", help="also the KL divergence from the weights in F32")
    arguments = parser.parse_args()
    engine = LlamaEngine(Backend(name="cpu", engine="llama", kind="cpu", devices=(CPU,)))
    engine.cpu_kernels = GeneratedKernels(str(CACHE), KernelSettings(instructions=arguments.instructions), 60)
    headings = [
        "model",
        "ms a token",
        "of memory's speed",
        "most that memory allows",
        *(f"gain at {n}" for n in _BATCHES),
    ]
    headings += ["KL", "the engine's KL"] * arguments.error
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for model in arguments.models:
        print(f"| {model} | {' | '.join(cells(engine, find_model(model), arguments))} |", flush=True)


if __name__ == "__main__":
    main()
