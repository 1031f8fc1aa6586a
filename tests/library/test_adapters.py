"""A folder that PEFT saved imports as it is."""

import hashlib
import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from moorage.plugins.sources.convert import Checkpoint
from moorage.plugins.sources.convert.peft import write_adapter
from moorage.plugins.sources.convert.writer import write_gguf
from moorage.sdk import BadRequestError
from moorage.sdk.testing import LiveServer
from tests.conftest import CACHE
from tests.core import talk
from tests.engine.loading import decode, load
from tests.library.samples import llama_tensors, write_checkpoint, write_safetensors
from tests.packages import python_with

RANK, ALPHA, TOKENS = 4, 6, list(range(40, 60))
TABLE, QUERIES = "model.embed_tokens", "model.layers.0.self_attn.q_proj"


def write_peft(folder, seed=0, *, modules=None, more=None, **config):
    """Return the weights that merging it into `llama_tensors` gives."""
    merged, random, saved = llama_tensors(288), np.random.default_rng(seed), {}
    for module in modules or [name.removesuffix(".weight") for name in merged if "norm" not in name]:
        weights = merged[f"{module}.weight"].T if module == TABLE else merged[f"{module}.weight"]
        a, b = (random.normal(0, 0.1, shape) for shape in ((RANK, weights.shape[1]), (len(weights), RANK)))
        weights += ALPHA / RANK * b @ a
        names = ("embedding_A", "embedding_B") if module == TABLE else ("A.weight", "B.weight")
        saved |= {f"base_model.model.{module}.lora_{n}": each for n, each in zip(names, (a, b), strict=True)}
    folder.mkdir(exist_ok=True)
    saved = {name: values.astype("f4") for name, values in (saved | (more or {})).items()}
    write_safetensors(folder / "adapter_model.safetensors", saved, "F32")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def checkpoint_in(folder):
    return Checkpoint(folder.name, {file.name: str(file) for file in folder.iterdir()})


def write_model(path, tensors=None, **config):
    folder = write_checkpoint(path.with_suffix(".checkpoint"), **config)
    if tensors:
        write_safetensors(folder / "model.safetensors", tensors, "F32")
    write_gguf(checkpoint_in(folder), path, "F32", lambda *_: None)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_model(home / "base.gguf")
    write_model(home / "tied.gguf", tie_word_embeddings=True)
    write_model(home / "merged.gguf", write_peft(home / "peft"))
    write_peft(home / "training")
    write_peft(home / "abandoned")
    write_peft(home / "table", modules=[TABLE])
    config = f"""{talk.LEAN}
[defaults]
threads = 1
[models]
base.source = "base.gguf"
merged.source = "merged.gguf"
training = {{ source = "base", adapters = {{ path = "training" }} }}
abandoned = {{ source = "base", adapters = {{ path = "abandoned" }} }}
tied = {{ source = "tied.gguf", adapters = {{ path = "table" }} }}
"""
    with LiveServer(config, home) as live:
        yield live


def score(server, model, tokens=TOKENS):
    body = {"model": model, "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]


def create(server, name, base, adapter):
    (server.home / "Modelfile").write_text(f"FROM {base}\nADAPTER {adapter}")
    done = server.cli("create", name, "-f", server.home / "Modelfile")
    assert done.returncode == 0, done.stderr


def test_an_imported_folder_answers_as_the_merged_model_does_on_the_weights_of_its_base(server):
    create(server, "tuned", "base", "./peft")
    merged = pytest.approx(score(server, "merged"), abs=0.03)
    assert score(server, "base") != merged == score(server, "tuned")
    pids = {row["name"]: row["pid"] for row in server.http.get("/api/ps").json()["models"]}
    assert pids["tuned:latest"] == pids["base"] != pids["merged"]


def test_ollamas_clients_can_upload_one(server):
    digests = {}
    for file in (server.home / "peft").iterdir():
        digests[file.name] = f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
        server.http.post(f"/api/blobs/{digests[file.name]}", content=file.read_bytes()).raise_for_status()
    body = {"model": "uploaded", "from": "base", "adapters": digests, "stream": False}
    server.http.post("/api/create", json=body).raise_for_status()
    assert score(server, "uploaded") == pytest.approx(score(server, "merged"), abs=0.03)


def test_a_folder_in_the_config_is_converted_again_when_it_is_saved_again(server):
    merged = pytest.approx(score(server, "merged"), abs=0.03)
    assert score(server, "training") == merged
    write_peft(server.home / "training", seed=1)
    assert score(server, "training") != merged


def test_a_conversion_removes_the_copies_of_folders_that_are_gone(server):
    def copies():
        return {path.parent.name for path in server.home.glob("cache/adapters/*/*.gguf")}

    score(server, "training")
    kept = copies()
    score(server, "abandoned")
    assert len(copies() - kept) == 1
    shutil.rmtree(server.home / "abandoned")
    write_peft(server.home / "training", seed=2)
    score(server, "training")
    assert copies() == kept


def test_show_lists_a_tables_adapters(server):
    assert str(server.home / "training") in server.cli("show", "training").stdout


def test_a_folder_that_is_not_yet_saved_whole_is_refused_by_the_name_of_what_it_lacks(server):
    config = server.home / "training/adapter_config.json"
    aside = config.rename(server.home / "aside.json")
    reply = server.http.post("/v1/completions", json={"model": "training", "prompt": "hi"})
    aside.rename(config)
    assert reply.status_code == 400 and "has no adapter_config.json" in reply.text


def test_a_model_that_is_made_from_a_table_says_that_it_lacks_the_tables_adapters(server):
    assert "does not get the `adapters`" in server.cli("cp", "training", "snapshot").stderr
    made = server.http.post("/api/create", json={"model": "snapshot", "from": "training"})
    assert "does not get the `adapters`" in made.text


def test_an_adapter_on_which_the_engine_would_abort_is_refused(server):
    reply = server.http.post("/v1/completions", json={"model": "tied", "prompt": "hi"})
    assert reply.status_code == 400 and "the output layer too" in reply.text


def test_moorages_kernels_take_it_up_and_give_the_same_logits_in_any_batch(server, tmp_path):
    base, adapter = str(server.home / "base.gguf"), tmp_path / "a.gguf"
    write_adapter(checkpoint_in(server.home / "peft"), [base], adapter)
    with closing(load(base, kernels="moorage", speculation=False)) as loaded:
        plain = decode(loaded.session, TOKENS, sequence=0)
        loaded.session.use_adapters(((loaded.load_adapter(str(adapter)), 1.0),))
        assert {(k.work, k.by) for k in loaded.placement().kernels} >= {
            ("F32", "moorage"),
            ("F16", "moorage"),
        }
        whole = decode(loaded.session, TOKENS, sequence=1)
        steps = [decode(loaded.session, [token], sequence=2, position=at) for at, token in enumerate(TOKENS)]
        loaded.keep_adapters(())
        assert np.array_equal(whole, steps[-1]) and not np.allclose(whole, plain, atol=0.1)
        assert np.array_equal(decode(loaded.session, TOKENS, sequence=3), plain)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"use_dora": True}, "trained with use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa"}, "changed the base model"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is not valid"),
        ({"more": {"base_model.model.lm_head.weight": np.ones((288, 64))}}, "no matrix of a LoRA"),
        ({"more": {f"base_model.model.{QUERIES}.lora_A.weight": np.ones((RANK, 32))}}, "on another model"),
        ({"more": {f"base_model.model.{QUERIES}.lora_A.weight": np.ones((2, 64))}}, "no pair"),
        ({"more": {f"base_model.model.{QUERIES}.lora_A.weight": np.full((RANK, 64), np.nan)}}, "cannot hold"),
        ({"more": {f"vision.lora_{part}.weight": np.ones((2, 2)) for part in "AB"}}, "adapts vision, which"),
    ],
)
def test_what_would_not_answer_as_it_was_trained_to_is_refused(server, tmp_path, changes, complaint):
    write_peft(tmp_path / "peft", **changes)
    with pytest.raises(BadRequestError, match=complaint):
        write_adapter(checkpoint_in(tmp_path / "peft"), [str(server.home / "base.gguf")], tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_agrees_with_peft_on_a_trained_model_and_on_each_family(serve, tmp_path, engine_source):
    wanted = ["*.json", "model.safetensors"]
    smol = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted, cache_dir=CACHE / "hub"
    )
    script = Path(__file__).with_name("tiny") / "make_adapters.py"
    python = python_with("peft", "sentencepiece", "protobuf")
    subprocess.run([*python, script, tmp_path, engine_source, smol], check=True)
    write_gguf(checkpoint_in(Path(smol)), tmp_path / "trained/model.gguf", "F16", lambda *_: None)
    server = serve(f"{talk.LEAN}[defaults]\nthreads = 1\ncontext = 256")
    for folder in tmp_path.iterdir():
        create(server, folder.name, folder / "model.gguf", folder / "adapter")
        expected = json.loads((folder / "expected.json").read_text())
        got = score(server, folder.name, expected["tokens"])
        assert got == pytest.approx(expected["logprobs"], abs=0.02), folder.name

    trained = json.loads((tmp_path / "trained/expected.json").read_text())
    body = {"model": "trained", "prompt": trained["question"], "temperature": 0, "max_tokens": 32}
    replies = [
        server.http.post("/v1/completions", json=body | {"lora": [{"id": 0, "scale": s}]}) for s in (1, 0)
    ]
    tuned, plain = (reply.json()["choices"][0]["text"] for reply in replies)
    assert tuned == trained["answer"] and "heron" in tuned and "heron" not in plain
