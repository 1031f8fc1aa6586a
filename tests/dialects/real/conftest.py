"""One real server for this folder: the real models, a generated one that sees, and the toy engine."""

import pytest

from moorage.sdk.testing import LiveServer
from tests.engine import tiny
from tests.toy import Toy


@pytest.fixture(scope="session")
def server(tmp_path_factory, chat_model, embedding_model, rerank_model):
    toy = Toy(tmp_path_factory.mktemp("toy"))
    folder = tmp_path_factory.mktemp("seeing")
    config = f"""
        [defaults]
        threads = 1

        [models.smol]
        source = '{chat_model}'
        aliases = ["claude-*"]
        context = 1024
        options = {{ temperature = 0, num_predict = 48 }}

        [models.seeing]
        source = '{tiny.write_model(folder / "model.gguf")}'
        projector = '{tiny.write_projector(folder / "projector.gguf")}'
        options = {{ temperature = 0, num_predict = 1 }}

        [models.minilm]
        source = '{embedding_model}'

        [models.cold]
        source = '{embedding_model}'

        [models.marco]
        source = '{rerank_model}'
    """
    with LiveServer(config + toy.model("toy"), tmp_path_factory.mktemp("home"), toy.env) as live:
        # A stream whose model takes long to load gives up its headers for a heartbeat.
        live.http.post("/api/generate", json={"model": "smol", "keep_alive": -1}).raise_for_status()
        yield live


@pytest.fixture(scope="session")
def url(server):
    return server.url
