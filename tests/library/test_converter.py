"""Imports by llama.cpp's converter."""

import base64
import io
import json
import re
import sys

import pytest
from PIL import Image, ImageDraw

from moorage.plugins.sources.convert import Checkpoint
from moorage.plugins.sources.convert.external import converter, packages
from moorage.sdk import MoorageError
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages import _installers, engine_cache
from moorage.sdk.packages._installers import Installer
from moorage.sdk.testing import LiveServer, run_cli
from tests.library.samples import files_in, write_checkpoint

QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}}


def with_own_code(folder, **fields):
    write_checkpoint(folder, **fields, **OWN_CODE)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(b"a pickle")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | OWN_CODE))
    return folder


def test_the_converter_is_shown_no_code_and_no_setting_that_names_any(tmp_path):
    files = {path.name: str(path) for path in with_own_code(tmp_path / "m", **QWEN).iterdir()}
    staged = files_in(converter._stage(Checkpoint("m", files), tmp_path / "staged"))
    assert files.keys() - staged.keys() == {"own.py", "pytorch_model.bin"}
    assert not any(b"auto_map" in content for content in staged.values())


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("use_converter = false", "Qwen3ForCausalLM"),
        ("converter_python = '/no/python'", "/no/python cannot be run"),
        (f"converter_python = '{sys.executable}'", "No module named"),
    ],
)
def test_a_converter_that_is_off_or_broken_is_explained(tmp_path, setting, complaint):
    (tmp_path / "Modelfile").write_text(f"FROM {write_checkpoint(tmp_path / 'm', **QWEN)}")
    config = f"[plugins.library]\n{setting}"
    done = run_cli("create", "m", "-f", str(tmp_path / "Modelfile"), home=tmp_path / "home", config=config)
    assert done.returncode == 1 and complaint in done.stderr
    assert not list(tmp_path.glob("home/models/blobs/*"))


async def test_the_packages_are_announced_then_installed_once_and_whole(tmp_path, monkeypatch):
    said = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_installers, "installers", lambda: [Installer("pip", (sys.executable, "-c", script))])
    script, settings = "import sys; sys.exit('no network')", StoreSettings(torch_index="")
    with pytest.raises(MoorageError, match="pip: no network"):
        await packages.python_command(settings, tmp_path, said.append)
    assert "torch==" in said[0].status and not any(path.is_dir() for path in engine_cache().iterdir())
    script = "import os, sys; os.mkdir(sys.argv[sys.argv.index('--target') + 1])"
    for _ in range(2):
        await packages.python_command(settings, tmp_path, said.append)
    assert len(said) == 2


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_real_model_with_a_projector_is_imported_and_sees(tmp_path, converter_settings):
    model = "hf.co/HuggingFaceTB/SmolVLM-256M-Instruct"
    config = f"[defaults]\nthreads = 1\n[plugins.library]\n{converter_settings}"
    assert run_cli("pull", model, home=tmp_path, config=config, seconds=500).returncode == 0
    with LiveServer(config, tmp_path) as server:
        assert {"red", "circle"} <= words_for(server, model, "ellipse", "red")
        assert {"blue", "square"} <= words_for(server, model, "rectangle", "blue")


def words_for(server, model, shape, color):
    picture = Image.new("RGB", (256, 256), "white")
    getattr(ImageDraw.Draw(picture), shape)((48, 48, 208, 208), fill=color)
    picture.save(png := io.BytesIO(), "png")
    body = {"model": model, "images": [base64.b64encode(png.getvalue()).decode()], "stream": False}
    body |= {"options": {"temperature": 0, "num_predict": 32}}
    answers = [
        server.http.post("/api/generate", json=body | {"prompt": prompt}, timeout=None).json()["response"]
        for prompt in ("Describe the shape in one sentence.", "What color is the shape?")
    ]
    print(answers)
    return set(re.findall(r"\w+", " ".join(answers).lower()))


@pytest.mark.slow
def test_a_repositorys_own_code_never_runs(tmp_path, converter_settings):
    folder = with_own_code(tmp_path / "m", architectures=["Qwen3ForCausalLM"], model_type="own")
    (tmp_path / "Modelfile").write_text(f"FROM {folder}")
    config = f"[plugins.library]\n{converter_settings}"
    command = ("create", "m", "-f", str(tmp_path / "Modelfile"))
    done = run_cli(*command, home=tmp_path / "home", config=config, seconds=590)
    assert "llama.cpp's converter" in done.stdout + done.stderr and not (folder / "ran").exists()
