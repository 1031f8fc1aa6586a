"""Trained models and Nomic BERT, as real Ollama creates them, answer from its store as Ollama answers."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from moorage.sdk.testing import LiveServer, run_cli
from tests.library.real_ollama import Ollama
from tests.library.samples import TEXTS, write_safetensors
from tests.library.test_import import MULTILINGUAL, expected_tokens
from tests.library.test_translation import QUICK

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHECKPOINT = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
MODELS = {
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", CHECKPOINT),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        (*CHECKPOINT, "modules.json", "1_Pooling/config.json"),
    ),
}


def test_bert_with_a_unigram_tokenizer_is_imported_and_matches_sentences_across_languages(tmp_path):
    model, config = f"hf.co/{MULTILINGUAL}", "[plugins.library]\nuse_converter = false"
    assert run_cli("pull", model, home=tmp_path, config=config, seconds=800).returncode == 0
    original = json.loads(Path(hf_hub_download(MULTILINGUAL, "tokenizer.json")).read_bytes())
    sentences = ["The cat is asleep.", "Die Katze schläft.", "猫在睡觉。", "Interest rates rose in May."]
    with LiveServer(config, tmp_path) as server:
        for text, tokens in zip(TEXTS, expected_tokens(original, tmp_path / "tokenizer.json"), strict=True):
            answer = server.http.post(
                "/tokenize", json={"model": model, "content": text, "add_special": True}
            )
            assert answer.json()["tokens"] == tokens
        answer = server.http.post("/api/embed", json={"model": model, "input": sentences})
    english, *others = np.array(answer.json()["embeddings"])
    german, chinese, unrelated = others @ english
    assert min(german, chinese) > 0.9 and unrelated < 0.2


def random_nomic_bert(path):
    """A config and weights, under the names that Ollama reads, for MiniLM's tokenizer."""
    config = {"architectures": ["NomicBertMoEModel"], "vocab_size": 30522, "max_position_embeddings": 512}
    config |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_every_n_layers": 2}
    config |= {"layer_norm_eps": 1e-5, "rope_theta": 1e4}
    shapes = {"embeddings.word_embeddings": (30522, 64), "embeddings.token_type_embeddings": (2, 64)}
    shapes["embeddings.LayerNorm"] = (64,)
    shared = {"attention.self.qkv": (192, 64), "attention.output.dense": (64, 64)}
    shared |= {"attention.output.LayerNorm": (64,), "output.LayerNorm": (64,)}
    dense = {"mlp.up": (128, 64), "mlp.down": (64, 128)}
    sparse = {"mlp.router": (4, 64), "mlp.experts.up": (4, 128, 64), "mlp.experts.down": (4, 64, 128)}
    for block, own in enumerate((dense, sparse)):
        shapes |= {f"encoder.layer.{block}.{name}": shape for name, shape in (shared | own).items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(len(shape) == 1, 0.15, shape)
        if not re.search("_embeddings|router|experts", name):
            tensors[f"{name}.bias"] = random.normal(0, 0.1, shape[:1])
    write_safetensors(path, tensors)
    return {"config.json": json.dumps(config).encode(), "model.safetensors": path.read_bytes()}


@pytest.fixture(scope="module")
def both(tools, tmp_path_factory):
    """Sends one request to Ollama and to Moorage, and gives the two replies."""
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.closing(Ollama(tools("ollama"), folder / "ollama")) as ollama:
        checkpoints = {
            name: {file: Path(hf_hub_download(repository, file)).read_bytes() for file in files}
            for name, (repository, files) in MODELS.items()
        }
        checkpoints["nomic"] = checkpoints["minilm"] | random_nomic_bert(folder / "nomic.safetensors")
        for name, files in checkpoints.items():
            ollama.upload(name, files)
        with LiveServer(QUICK, folder / "home", {"OLLAMA_MODELS": str(ollama.store)}) as server:

            def ask(path, **body):
                body["options"] = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_thread": 1}
                clients = (ollama.http, server.http)
                return [http.post(path, json=body).raise_for_status().json() for http in clients]

            yield ask


def test_a_chat_gives_ollamas_answer_and_log_probabilities(both):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France? Zoë asked in 2024."},
    ]
    theirs, ours = both("/api/chat", model="smol", messages=messages, stream=False, logprobs=True)
    assert ours["prompt_eval_count"] == theirs["prompt_eval_count"]
    assert "Paris" in ours["message"]["content"] == theirs["message"]["content"]
    gaps = [a["logprob"] - b["logprob"] for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True)]
    print(ours["message"], np.abs(gaps).max())
    assert np.abs(gaps).max() < 0.05


def test_an_embedding_is_ollamas_but_for_accents(both):
    """The makers' tokenizer strips accents, and Ollama's does not."""
    texts = ["The quick brown fox.", "def add(a, b): return a + b", "Ou est le cafe ?", "Où est le café ?"]
    replies = both("/api/embed", model="minilm", input=texts)
    theirs, ours = (np.array(reply["embeddings"]) for reply in replies)
    print((ours * theirs).sum(axis=1))
    assert (ours * theirs[[0, 1, 2, 2]]).sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_nomic_bert_embeds_as_in_ollama(both):
    replies = both("/api/embed", model="nomic", input=["The quick brown fox.", "def add(a, b): return a + b"])
    theirs, ours = (np.array(reply["embeddings"]) for reply in replies)
    print(ours @ theirs.T)
    assert (ours * theirs).sum(axis=1) == pytest.approx(1, abs=1e-4) and ours[0] @ ours[1] < 0.99
