"""What Moorage has stored or made does not depend on another program's files, or on which plugins it has."""

import shutil
from pathlib import Path

import pytest

from moorage.sdk.testing import install_plugin
from tests.core import talk
from tests.engine import tiny
from tests.library.ollama_files import put_in_store

NO_HARD_LINKS = """
import os

def link(*_, **__):
    raise PermissionError(1, "Operation not permitted")

os.link = link
"""
"""As the kernel answers for a file of another user's, or on another disk."""


@pytest.mark.parametrize("stored_as", ["nothing", "a symbolic link"])
def test_a_copy_outlives_the_original_where_no_hard_link_can_be_made(serve, tmp_path, stored_as):
    server = serve(talk.LEAN, install_plugin(tmp_path, "unlinkable", NO_HARD_LINKS))
    ollama = server.home / "ollama"
    put_in_store(ollama, "theirs", tiny.write_model(tmp_path / "m.gguf"))
    if stored_as == "a symbolic link":  # as earlier releases made it
        (server.home / "models/blobs").mkdir(parents=True)
        for blob in ollama.glob("blobs/*"):
            (server.home / "models/blobs" / blob.name).symlink_to(blob)
    server.http.post("/api/copy", json={"source": "theirs", "destination": "mine"}).raise_for_status()
    shutil.rmtree(ollama)
    body = {"model": "mine", "prompt": "a", "max_tokens": 1}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 1


def test_the_engine_that_can_quantise_is_the_one_that_does(serve, toy, tmp_path):
    server = serve(talk.LEAN, toy.env)
    backends = [each["name"] for each in server.http.get("/moorage/devices").json()["backends"]]
    assert backends.index("toy") < backends.index("cpu")
    (tmp_path / "Modelfile").write_text(f"FROM {tiny.write_model(tmp_path / 'm.gguf')}")
    assert server.cli("create", "small", "-f", tmp_path / "Modelfile", "-q", "Q8_0").returncode == 0
    (model,) = server.http.get("/moorage/models").json()["models"]
    assert model["details"]["quantization"] == "Q8_0" and Path(model["files"][0]).exists()
