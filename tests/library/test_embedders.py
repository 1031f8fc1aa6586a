"""An embedding model's prompts, from its checkpoint to its vectors."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from moorage.sdk import MoorageError
from moorage.sdk.testing import LiveServer, run_cli
from tests.library.samples import files_in, write_checkpoint
from tests.library.test_import import MULTILINGUAL
from tests.packages import python_with

GRANITE = "ibm-granite/granite-embedding-small-english-r2"
SETTINGS = "config_sentence_transformers.json"
TEXTS = [
    "How many people live in Berlin?",
    "Où est le café ? Zoë demande, 猫在睡觉。 Кошка спит.",
    "The accents of this cafe\u0301 are combining characters.",
    "def add(a, b):\n    return a + b  # sums\n\n\tprint(add(12, 345))",
    " ".join(f"Boat {number} left the harbour at dawn." for number in range(150)),
]

_REFERENCE = """
import json, sys
from sentence_transformers import SentenceTransformer
folder, prompts, texts = json.load(sys.stdin)
model = SentenceTransformer(folder, device="cpu", prompts=prompts).float()
ways = {"": model.encode, "query": model.encode_query, "document": model.encode_document}
vectors = {kind: encode(texts, normalize_embeddings=True).tolist() for kind, encode in ways.items()}
print(json.dumps([model.max_seq_length, vectors]))
"""


async def test_a_checkpoints_prompts_survive_a_pull_and_a_copy(machine, hub, tmp_path):
    files = files_in(write_checkpoint(tmp_path / "m"))
    settings = {"prompts": {"query": "Q: ", "passage": "P: "}, "default_prompt_name": "passage"}
    await machine.pull(name := hub.publish("a/m", files | {SETTINGS: json.dumps(settings).encode()}))
    await machine.copy(name, "copy")
    assert (await machine.find("copy")).details.prompts == {"query": "Q: ", "passage": "P: ", "": "P: "}
    with pytest.raises(MoorageError, match="no prompt named 'gone'"):
        await machine.pull(hub.publish("a/bad", files | {SETTINGS: b'{"default_prompt_name": "gone"}'}))


def sentence_transformers(folder, prompts):
    """Its limit on tokens, and its vectors by input type."""
    own = os.environ.get("SENTENCE_TRANSFORMERS_PYTHON")
    command = [*([own] if own else python_with("sentence-transformers")), "-c", _REFERENCE]
    return json.loads(
        subprocess.check_output(command, input=json.dumps([str(folder), prompts, TEXTS]).encode())
    )


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("repository", "configured", "own", "architecture"),
    [
        ("intfloat/e5-small-v2", {"query": "query: ", "document": "passage: "}, None, None),
        (GRANITE, None, {"prompts": {"query": "Find: "}}, None),
        (GRANITE, None, {"prompts": {"query": "Find: "}}, "ModernBertForMaskedLM"),
        (
            MULTILINGUAL,
            None,
            {"prompts": {"query": "Frage: ", "document": "文本: "}, "default_prompt_name": "query"},
            None,
        ),
    ],
)
def test_an_embedder_matches_sentence_transformers(
    tmp_path, converter_settings, repository, configured, own, architecture
):
    """None of these is published with prompts in its files, so two are given some.

    Under another `architecture`, a model goes through llama.cpp's converter.
    """
    original, folder = (
        Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])),
        tmp_path / "m",
    )
    for path in filter(Path.is_file, original.rglob("*")):
        (link := folder / path.relative_to(original)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    (folder / SETTINGS).unlink(missing_ok=True)
    (folder / SETTINGS).write_text(json.dumps({"__version__": {}} | (own or {})))
    if architecture:
        shape = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").unlink()
        (folder / "config.json").write_text(json.dumps(shape | {"architectures": [architecture]}))
    (tmp_path / "Modelfile").write_text(f"FROM {folder}")
    table = "".join(f"prompts.{kind} = '{prompt}'\n" for kind, prompt in (configured or {}).items())
    config = f"[plugins.library]\n{converter_settings}[defaults]\nthreads = 1\n{table}"
    created = run_cli("create", "m", "-f", tmp_path / "Modelfile", home=tmp_path, config=config, seconds=900)
    assert created.returncode == 0, created.stderr
    assert ("llama.cpp's converter" in created.stderr) == bool(architecture)
    limit, expected = sentence_transformers(folder, configured)
    with LiveServer(config, tmp_path) as server:
        cosines = {}
        for kind, theirs in expected.items():
            body = {"model": "m", "input": TEXTS, "input_type": kind, "truncate_prompt_tokens": limit}
            rows = server.http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
            cosines[kind] = (np.array([row["embedding"] for row in rows]) * theirs).sum(axis=1)
    print(repository, cosines)
    assert np.min(list(cosines.values())) > 0.9999
    assert np.dot(expected["query"][0], expected["document"][0]) < 0.999
