"""Each example is built, installed and run."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from moorage.sdk.testing import run_cli
from moorage.sdk.testing.hollow import write_hollow
from moorage.sdk.testing.rig import Card
from tests.conftest import CACHE
from tests.core import talk


def download(repository, *files):
    return Path(snapshot_download(repository, allow_patterns=list(files), cache_dir=CACHE / "hub"))


def test_the_observer_and_its_route(install_example, serve, conforms):
    env = install_example("recent")
    conforms("recent", env=env)
    server = serve(talk.LEAN + talk.TOY_ONLY, env)
    talk.chat(server, "absent", "hi")
    (event,) = server.http.get("/recent").json()["events"]
    assert (event["type"], event["outcome"]) == ("request_ended", "not_found")


def test_the_planner_spreads_what_would_fit_on_one_simulated_card(install_example, rig, conforms, tmp_path):
    env = install_example("spread")
    conforms("spread", env=env)
    rig.plug(Card(total=48 * 2**30), Card(total=24 * 2**30))
    rig.add_backend()
    model = write_hollow(tmp_path / "model.gguf", "qwen2-32b")
    result = run_cli("plan", model, "--json", home=tmp_path, config=rig.config, env=env | rig.environment)
    layers = {use["id"]: use["layers"] for use in json.loads(result.stdout)["devices"] if use["layers"]}
    assert layers == {"cuda:0": 44, "cuda:1": 21}


def test_the_tokenizer_serves_the_real_model(install_example, serve, conforms, chat_model):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", "tokenizer_config.json")
    config = f"""{talk.LEAN}
[models.smol]
source = "{chat_model}"
context = 256
threads = 1
options = {{ temperature = 0, num_predict = 12 }}

[plugins.hf-tokenizer.files]
smol = "{folder}/tokenizer.json"
"""
    env = install_example("hf-tokenizer")
    conforms("hf-tokenizer", config, env, model="smol")
    server = serve(config, env)
    assert "Paris" in talk.text_of(talk.chat(server, "smol", "What is the capital of France?"))
    maps = Path(f"/proc/{talk.loaded(server)['smol']['pid']}/maps").read_text()
    assert "/tokenizers/" in maps


@pytest.mark.slow
def test_the_onnx_engine_agrees_with_the_built_in_one(install_example, serve, conforms, embedding_model):
    folder = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json", "config.json")
    config = f"""{talk.LEAN}
[defaults]
threads = 1
[models.onnx]
source = "{folder}/onnx/model.onnx"
[models.gguf]
source = "{embedding_model}"
"""
    env = install_example("onnx")
    conforms("onnx", config, env, model="onnx")
    server = serve(config, env)
    texts = ["A short one.", "The harbour was full of boats that had come in from the storm."]
    onnx, gguf = (
        np.array(server.http.post("/api/embed", json={"model": model, "input": texts}).json()["embeddings"])
        for model in ("onnx", "gguf")
    )
    assert (onnx * gguf).sum(axis=1) == pytest.approx(1, abs=0.001)
    (use,) = talk.loaded(server)["onnx"]["placement"]["devices"]
    assert (use["backend"], use["kv_bytes"]) == ("onnx", 0)
    assert "cannot generate text" in talk.chat(server, "onnx", "hi")[-1]["cause"]
