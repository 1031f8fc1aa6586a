"""Each family, tiny, as real Ollama writes it, against `transformers` and the engine's converter."""

import asyncio
import base64
import contextlib
import io
import json
import subprocess
import tomllib
from pathlib import Path

import gguf
import numpy as np
import pytest
from PIL import Image

from moorage.plugins.sources.convert.external.packages import python_command
from moorage.plugins.sources.translation import families, writer
from moorage.sdk.config import StoreSettings
from moorage.sdk.gguf import read_header
from moorage.sdk.testing import LiveServer
from tests.library.real_ollama import Ollama
from tests.library.tiny.configs import CONFIGS, SEEING

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOLERANCE = dict.fromkeys(CONFIGS, 0.01) | {"gemma3": 0.04, "gpt-oss": 0.04}  # these two are in BF16


@pytest.fixture(scope="module")
def made(tmp_path_factory, engine_source, converter_settings):
    folder, root = tmp_path_factory.mktemp("families"), Path(__file__).parents[2]
    settings = StoreSettings(**tomllib.loads(converter_settings))
    python = asyncio.run(python_command(settings, engine_source, print))
    script = root / "tests/library/tiny/make.py"
    subprocess.run([*python, script, folder, engine_source], check=True)
    return folder


@pytest.fixture(scope="module")
def ollama(made, tools):
    with contextlib.closing(Ollama(tools("ollama"), made / "ollama")) as server:
        for family in CONFIGS:
            server.create(family, made / family / "checkpoint")
        yield server


@pytest.fixture(scope="module")
def server(made, ollama):
    config = '[defaults]\nthreads = 1\n[plugins]\ndisable = ["cuda", "rocm", "rpc", "registry"]\n'
    config += f"[models.converted-gemma3n]\nsource = '{made}/gemma3n/model.gguf'\n"
    for family in SEEING:
        files = f"source = '{made / family}/model.gguf'\nprojector = '{made / family}/mmproj.gguf'"
        config += f"[models.'converted-{family}']\n{files}\n"
    with LiveServer(config, made / "home", {"OLLAMA_MODELS": str(ollama.store)}) as live:
        yield live


def likeliest(server, model, prompt, **fields):
    """The length of the prompt, and the 20 likeliest tokens after it."""
    body = {"model": model, "prompt": prompt, "template": "{{ .Prompt }}", "stream": False, "keep_alive": 0}
    body |= {"logprobs": True, "top_logprobs": 20, "options": {"num_predict": 1, "temperature": 0}}
    reply = server.http.post("/api/generate", json=body | fields)
    assert reply.status_code == 200, reply.text
    top = reply.json()["logprobs"][0]["top_logprobs"]
    return reply.json()["prompt_eval_count"], [entry["token"] for entry in top], [e["logprob"] for e in top]


def check_text(server, made, family, model, tolerance):
    expected = json.loads((made / family / "expected.json").read_text())
    length, tokens, logprobs = likeliest(server, model, expected["prompt"], raw=True, template="")
    assert length == len(expected["tokens"])
    assert logprobs == pytest.approx(sorted(expected["logprobs"].values())[:-21:-1], abs=tolerance)
    named = {token: value for token, value in zip(tokens, logprobs, strict=True) if "<unused" in token}
    assert named == pytest.approx({token: expected["logprobs"][token] for token in named}, abs=tolerance)


@pytest.mark.parametrize("family", [name for name in CONFIGS if name != "gemma3n"])
def test_text_gives_the_log_probabilities_of_transformers(server, made, family):
    check_text(server, made, family, family, TOLERANCE[family])


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5", "glm-4.7-flash"])
def test_a_model_that_ollama_quantized_stays_near(server, made, ollama, family):
    ollama.create(f"{family}-q8", made / family / "checkpoint", "--quantize", "q8_0")
    check_text(server, made, family, f"{family}-q8", 0.15)


def test_gemma3n_is_as_the_converter_has_it(server, made):
    """The engine is 0.25 from `transformers` here. The converter pads the vocabulary; Ollama cuts it."""
    models = ("gemma3n", "converted-gemma3n")
    ours, theirs = (dict(zip(*likeliest(server, name, "the fox")[1:], strict=True)) for name in models)
    gaps = [ours[token] - theirs[token] for token in ours.keys() & theirs.keys() - {"\ufffd", ""}]
    assert len(gaps) > 3 and np.ptp(gaps) < 0.01


@pytest.mark.parametrize("family", SEEING)
def test_an_image_gives_what_the_converters_files_give(server, family):
    def look(model, seed):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((448, 448), Image.BILINEAR).save(png := io.BytesIO(), "png")
        return likeliest(server, model, "the", images=[base64.b64encode(png.getvalue()).decode()])[::2]

    length, logprobs = look(f"converted-{family}", 0)
    close = pytest.approx(logprobs, abs=TOLERANCE[family])
    assert look(family, 0) == (length, close)
    assert look(family, 1)[1] != close


def test_no_file_of_the_converters_is_taken_for_one_of_ollamas(made):
    found = {path: families.family_of(read_header(path)) for path in made.glob("*/*.gguf")}
    assert found and not [path for path, family in found.items() if family]


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "nemotron3"])
def test_mtp_heads_are_kept(made, ollama, tmp_path, family):
    def last_block(path):
        header = read_header(path)
        blocks = header.metadata[f"{header.architecture}.block_count"]
        assert header.metadata[f"{header.architecture}.nextn_predict_layers"] == 1
        found = (t for t in gguf.GGUFReader(path).tensors if t.name.startswith(f"blk.{blocks - 1}."))
        return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in found}

    manifest = json.loads(
        (ollama.store / f"manifests/registry.ollama.ai/library/{family}/latest").read_text()
    )
    blob = ollama.store / "blobs" / manifest["layers"][0]["digest"].replace(":", "-")
    writer.write_whole(families.translate(blob, read_header(blob)).main, tmp_path / "m.gguf", lambda _: None)
    ours, theirs = last_block(tmp_path / "m.gguf"), last_block(made / family / "model.gguf")
    assert ours.keys() == theirs.keys() and any("eh_proj" in name for name in ours)
    for name in ours:
        if not (family == "nemotron3" and ".attn_" in name):  # with no RoPE, the order of rows is free
            assert np.allclose(ours[name], theirs[name], atol=2e-3), name
