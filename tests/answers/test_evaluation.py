"""lm-evaluation-harness scores a task through Moorage as it does with its own `transformers` back end."""

import json
import random
import subprocess
from pydoc_data.topics import topics

import pytest

from moorage.sdk.testing import LiveServer
from tests.conftest import pulled
from tests.packages import python_with

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_task(folder):
    """Which of four endings goes on from a passage of Python's reference manual?"""
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for start in draw.sample(range(len(words) - 200), 50):
            end, label = start + draw.randint(5, 150), draw.randrange(4)
            starts = [end if choice == label else draw.randrange(len(words) - 6) for choice in range(4)]
            choices = [" ".join(words[at : at + 6]) for at in starts]
            print(
                json.dumps({"text": " ".join(words[start:end]), "choices": choices, "label": label}),
                file=file,
            )
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


def evaluate(folder, backend, arguments):
    """Each question's log-likelihoods."""
    task = [
        "--tasks",
        "endings",
        "--include_path",
        folder,
        "--log_samples",
        "--output_path",
        folder / backend,
    ]
    model = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", "16"]
    subprocess.run([*python_with("lm-eval[api,hf]"), "-m", "lm_eval", *task, *model], check=True)
    (samples,) = (folder / backend).glob("*/samples_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    return [[float(likelihood) for likelihood, _ in row["filtered_resps"]] for row in rows]


@pytest.mark.slow
def test_the_harness_agrees_with_its_own_back_end(tmp_path):
    write_task(tmp_path)
    source = json.dumps(str(pulled(f"hf.co/{REPOSITORY}:F16")))
    with LiveServer(f"[models.small]\nsource = {source}\n", tmp_path / "home") as server:
        served = f"model=small,base_url={server.url}/v1/completions,tokenizer={REPOSITORY}"
        ours = evaluate(tmp_path, "local-completions", served)
        ended = server.log("request_ended")
    theirs = evaluate(tmp_path, "hf", f"pretrained={REPOSITORY},dtype=float32")
    assert len(ours) == 50
    for got, wanted in zip(ours, theirs, strict=True):
        assert got == pytest.approx(wanted, abs=0.05)
        assert got.index(max(got)) == wanted.index(max(wanted))
    cached, total = (sum(line[name] for line in ended) for name in ("cached_tokens", "prompt_tokens"))
    assert cached > 0.6 * total
