"""What clients send, through a real server and the real engine."""

import base64
import gzip
import json
import sys
import zlib

import numpy as np
import pytest

from moorage.sdk import MIB
from moorage.sdk.testing import LiveServer
from tests.core import talk
from tests.dialects.clients import HELLO, WEATHER_NESTED
from tests.engine import tiny
from tests.engine.scripted import write_scripted
from tests.engine.test_vision import picture

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine_source):
    home = tmp_path_factory.mktemp("home")
    template = (engine_source / "models/templates/Qwen3.5-4B.jinja").read_text()
    write_scripted(home / "qwen.gguf", template, ["At noon."], controls=("<|im_start|>", "<|im_end|>"))
    tiny.write_model(home / "decoder.gguf")
    tiny.write_model(home / "seeing.gguf", architecture="qwen2vl")
    tiny.write_projector(home / "projector.gguf", kind="qwen2vl_merger")
    config = f"""{talk.LEAN}
[limits]
body = "2MiB"
[defaults]
threads = 1
[models]
qwen = {{ source = "qwen.gguf", options.think = false }}
last = {{ source = "decoder.gguf", pooling = "last", preload = true }}
mean = {{ source = "decoder.gguf", pooling = "mean" }}
seeing = {{ source = "seeing.gguf", projector = "projector.gguf" }}
coarse = {{ source = "seeing.gguf", projector = "projector.gguf", image_min_tokens = 64 }}
"""
    with LiveServer(config, home) as live:
        yield live


def prompt(server, messages=HELLO, model="qwen", **fields):
    reply = server.http.post("/apply-template", json={"model": model, "messages": messages, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["prompt"], reply.headers.get("x-moorage-warning", "")


def compressed(server, encoding, content):
    return server.http.post("/v1/responses", content=content, headers={"Content-Encoding": encoding})


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_within_the_limit_of_any_other(server, encoding):
    compress, body = COMPRESSORS[encoding], json.dumps({"model": "qwen", "input": "When?"}).encode()
    whole = compress(body + b" " * MIB)
    for content in (whole, [whole[:5], whole[5:40], whole[40:]], compress(body[:9]) + compress(body[9:])):
        assert "At noon." in compressed(server, encoding, content).text
    assert compressed(server, encoding, compress(body + b" " * 8 * MIB)).status_code == 413
    for damaged in (body, whole[:-3], compress(b"") * 5000):
        refused = compressed(server, encoding, damaged)
        assert refused.status_code == 400 and f"not valid {encoding}" in refused.json()["error"]["message"]


def test_an_unknown_encoding_is_named(server):
    refused = compressed(server, "br", b"{}")
    assert refused.status_code == 415 and "Use zstd, gzip or deflate" in refused.text


def test_a_system_message_alone_is_answered(server):
    body = {"model": "qwen", "messages": [{"role": "system", "content": "Say when."}], "stream": False}
    assert server.http.post("/api/chat", json=body).json()["message"]["content"] == "At noon."


def test_a_repeated_tool_is_listed_once_and_only_a_different_one_earns_a_warning(server):
    assert prompt(server, tools=[WEATHER_NESTED] * 2) == prompt(server, tools=[WEATHER_NESTED])
    other = {"type": "function", "function": {"name": "weather", "description": "Tomorrow's."}}
    text, warning = prompt(server, tools=[WEATHER_NESTED, other])
    assert text == prompt(server, tools=[other])[0] and 'Different tools are named "weather"' in warning


def test_the_option_think_holds_unless_a_request_says_otherwise(server):
    assert prompt(server)[0].endswith("</think>\n\n")
    for fields in (
        {"think": True},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ):
        assert prompt(server, **fields)[0].endswith("<think>\n")


def test_a_modelfile_sets_think(server):
    (modelfile := server.home / "Modelfile").write_text("FROM ./qwen.gguf\nPARAMETER think false\n")
    assert server.cli("create", "quiet", "-f", modelfile).returncode == 0
    assert prompt(server, model="quiet")[0].endswith("</think>\n\n")
    assert (
        "PARAMETER think false" in server.http.post("/api/show", json={"model": "quiet"}).json()["modelfile"]
    )


def test_pooling_makes_a_decoder_embed(server):
    assert server.http.post("/api/show", json={"model": "last"}).json()["capabilities"] == ["embedding"]
    last, mean = (
        server.http.post("/api/embed", json={"model": name, "input": "the tide"}).json()["embeddings"][0]
        for name in ("last", "mean")
    )
    assert len(last) == tiny.WIDTH and not np.allclose(last, mean, atol=0.01)


def test_llama_servers_other_routes_need_no_model(server):
    assert server.http.get("/v1/health").json() == server.http.get("/health").json()
    named = server.http.post("/v1/embeddings", json={"input": "the tide"}).json()
    rows = [{"index": 0, "embedding": [named["data"][0]["embedding"]]}]
    assert named["model"] == "last"
    assert server.http.post("/embedding", json={"content": "the tide"}).json() == rows
    assert server.http.post("/embeddings", json={"input": ["the tide"]}).json() == rows

    def vector(order):
        reply = server.http.post("/embedding", json={"content": "the tide", "embd_normalize": order})
        return np.array(reply.json()[0]["embedding"][0])

    raw = vector(-1)
    assert np.linalg.norm(raw) != pytest.approx(1) and np.abs(vector(0)).max() == pytest.approx(32760)
    assert np.allclose(vector(1), raw / np.abs(raw).sum(), atol=1e-6)


@pytest.mark.parametrize(("model", "kind", "least"), [("seeing", "AVIF", 1024), ("coarse", "TIFF", 64)])
def test_a_small_image_is_scaled_up_for_qwen_vl(server, model, kind, least):
    url = base64.b64encode(picture(size=(28, 28), kind=kind).data).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    reply = server.http.post("/chat/completions/input_tokens", json={"model": model, "messages": messages})
    assert least < reply.json()["input_tokens"] < least + 100
