"""Holds each plan's predicted speeds against `moorage bench`. Run with `python -m benchmarks.predictions`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.programs import find_model
from moorage.sdk.testing import run_cli

_MODELS = [
    f"hf.co/HuggingFaceTB/SmolLM2-{size}-Instruct:{quantisation}"
    for size in ("135M", "360M", "1.7B")
    for quantisation in ("Q8_0", "Q4_K_M")
]
_MOST_ERROR = 0.25


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help="GGUF files, or names to pull")
    parser.add_argument("--rounds", default="3")
    arguments, errors = parser.parse_args(), []
    print(
        "| model | tokens/s | predicted | error | prompt tokens/s | predicted | error |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory(prefix="moorage-predictions-") as home:
        for model in arguments.models:
            command = "bench", str(find_model(model)), "--json", "--no-streams", "--rounds", arguments.rounds
            done = run_cli(*command, home=Path(home), seconds=3600)
            if done.returncode:
                sys.exit(done.stderr)
            speeds, cells = json.loads(done.stdout), [model.rpartition("/")[2]]
            for key in ("tokens_per_second", "prompt_tokens_per_second"):
                measured, predicted = speeds[key], speeds[f"predicted_{key}"] or 0
                errors.append(predicted / measured - 1)
                cells += [f"{measured:.3g}", f"{predicted:.3g}", f"{errors[-1]:+.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(max(map(abs, errors)) > _MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
