"""An answer is that of the model's files as they are now, and of all that the request says."""

import base64
import json
import shutil

import numpy as np
import pytest
from gguf import GGUFReader
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from moorage.sdk.testing import LiveServer, install_plugin
from tests.batcher.tiny import write_tiny
from tests.core import talk
from tests.engine import tiny
from tests.engine.scripted import write_scripted
from tests.engine.test_vision import picture
from tests.library.ollama_files import rewritten
from tests.library.samples import write_checkpoint

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
THOUGHT = ("<think>", "Tides", " follow", " the moon.", "</think>", "At noon.")
PROMPT = """
from starlette.responses import JSONResponse
from moorage import sdk

seen = []

@sdk.hookimpl
def moorage_wrap_request(request):
    seen[:] = [request]

@sdk.hookimpl
def moorage_register_routes(host):
    async def tokens(request):
        counting = sdk.CountTokensRequest(model=seen[0].model, input=seen[0].input, return_tokens=True)
        return JSONResponse([event async for event in host.submit(counting, request.state.caller)][-1].tokens)
    return [sdk.Route(path="/last-prompt", handler=tokens)]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, embedding_model, engine_source):
    home = tmp_path_factory.mktemp("home")
    for name in ("edited", "base", "draft"):
        tiny.write_model(home / f"{name}.gguf")
    tiny.write_adapter(home / "adapter.gguf")
    tiny.write_projector(home / "projector.gguf")
    write_tiny(home / "mamba.gguf", "recurrent")
    rewritten(home / "base.gguf", home / "headless.gguf", {"llama.pooling_type": 4})
    template = (engine_source / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text()
    write_scripted(
        home / "qwen.gguf", template, THOUGHT, added=(*TAGS, "<b>"), controls=("<|im_start|>", "<|im_end|>")
    )
    config = f"""{talk.LEAN}
[defaults]
threads = 1
[models]
edited.source = "edited.gguf"
adapted = {{ source = "base.gguf", adapters = {{ path = "adapter.gguf" }} }}
seeing = {{ source = "base.gguf", projector = "projector.gguf", draft = "draft.gguf" }}
mamba.source = "mamba.gguf"
headless.source = "headless.gguf"
qwen.source = "qwen.gguf"
minilm = {{ source = {json.dumps(str(embedding_model))}, template = "query: {{{{ .Prompt }}}}" }}
"""
    with LiveServer(config, home, install_plugin(home, "prompt", PROMPT)) as live:
        yield live


def retrain(path):
    """Move a file with other numbers over `path`. They are so few that a sampled digest would miss them."""
    other = shutil.copy(path, path.with_suffix(".new"))
    reader = GGUFReader(other, "r+")
    names = ("output_norm.weight", "blk.0.attn_v.weight.lora_b", "mm.soft_emb_norm.weight")
    next(tensor for tensor in reader.tensors if tensor.name in names).data.reshape(-1)[:48] *= -3
    reader.data.flush()
    other.replace(path)


@pytest.mark.parametrize(
    ("model", "file", "changes_it"),
    [
        ("edited", "edited", True),
        ("adapted", "adapter", True),
        ("seeing", "projector", True),
        ("seeing", "draft", False),
    ],
)
def test_a_model_is_loaded_again_when_any_of_its_files_changes(server, model, file, changes_it):
    def ask():
        image = [{"type": "image_url", "image_url": {"url": base64.b64encode(picture().data).decode()}}]
        content = [
            {"type": "text", "text": "a long enough prompt " * 5},
            *(image if model == "seeing" else []),
        ]
        body = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0}
        reply = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 4, "logprobs": True})
        logprobs = [each["logprob"] for each in reply.json()["choices"][0]["logprobs"]["content"]]
        return logprobs, reply.headers.get("x-moorage-warning", "")

    before, _ = ask()
    assert "reloaded" not in ask()[1]
    retrain(server.home / f"{file}.gguf")
    after, warnings = ask()
    assert "its files or its settings had changed" in warnings
    assert (after != pytest.approx(before, abs=1e-3)) == changes_it


def test_wordpiece_gives_the_reference_tokenizers_tokens(server):
    reference = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    reference.padding = reference.truncation = None
    reference = reference.compile()
    texts = [
        "काम",
        "कम",
        "தமிழ் বাংলা",
        "한국어 日本語がぎ",
        "İSTANBUL ΟΔΟΣ Straße Åñgström ǅ",
        "a" * 101,
        "€5+x_y ½\u00ad\u200bz",
    ]
    texts.append("".join(f"a{chr(code)}b " for code in range(1, 0x600)))
    for text in texts:
        tokens = server.http.post("/moorage/tokenize", json={"model": "minilm", "text": text}).json()[
            "tokens"
        ]
        assert tokens == reference.encode(text, add_special_tokens=False).ids
    work, less = server.http.post("/api/embed", json={"model": "minilm", "input": texts[:2]}).json()[
        "embeddings"
    ]
    assert np.dot(work, less) < 0.99


def test_every_end_token_of_an_import_ends_a_reply(server, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", eos_token_id=[2, 5, 6, 7, 8])
    (tmp_path / "Modelfile").write_text("FROM ./checkpoint")
    assert server.cli("create", "ending", "-f", tmp_path / "Modelfile", "-q", "F16").returncode == 0

    def finish(token):
        body = {"model": "ending", "prompt": "a", "max_tokens": 2, "logit_bias": {token: 100}}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["finish_reason"]

    assert [finish(token) for token in (2, 5, 6, 7, 8, 257, 9)] == ["stop"] * 6 + ["length"]


def test_a_reranker_with_no_head_is_refused(server):
    reply = server.http.post("/v1/rerank", json={"model": "headless", "query": "a", "documents": ["b"]})
    assert reply.status_code == 400 and "no classifier head" in reply.text


def test_a_recurrent_models_context_grows(server):
    def ask(prompt, **options):
        body = {"model": "mamba", "prompt": prompt, "raw": True, "stream": False}
        return server.http.post(
            "/api/generate", json=body | {"options": {"num_predict": 2, **options}}
        ).json()

    ask("a", num_ctx=512)
    assert talk.loaded(server)["mamba"]["placement"]["context"] == 512
    assert ask("a" * 1000)["prompt_eval_count"] > 1000


def test_a_field_that_cannot_be_obeyed_is_refused_or_warned_of(server):
    embedded = server.http.post("/v1/embeddings", json={"model": "minilm", "input": "a"})
    assert 'template of model "minilm" has no effect' in embedded.headers["x-moorage-warning"]
    asked = server.http.post(
        "/api/embed", json={"model": "minilm", "input": "a", "template": "q: {{ .Prompt }}"}
    )
    assert asked.status_code == 400 and "Put any prefix in each text" in asked.text
    adapted = server.http.post("/v1/chat/completions", json=talk.body("qwen", "hi") | {"lora": [{"id": 0}]})
    assert adapted.status_code == 400 and "`adapters` in the config" in adapted.text

    def edits(edit):
        body = talk.body("qwen", "hi") | {"context_management": {"edits": [edit]}}
        return server.http.post("/v1/messages", json=body).headers.get("x-moorage-warning", "")

    assert "context_management" in edits({"type": "clear_tool_uses_20250919"})
    assert edits({"type": "clear_thinking_20251015", "keep": "all"}) == ""


def test_a_request_may_do_without_the_prefix_cache_or_have_one_of_its_own(server):
    def cached(**fields):
        reply = server.http.post(
            "/v1/chat/completions", json=talk.body("qwen", "a tide " * 20) | fields
        ).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    cached()
    fields = [{}, {"cache_prompt": False}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [cached(**each) for each in fields] == [True, False, False, True, False]
    body = {"model": "qwen", "prompt": "a tide " * 20, "cache_prompt": False}
    assert [server.http.post("/completion", json=body).json()["tokens_cached"] for _ in "ab"] == [0, 0]


def test_reasoning_tokens_are_counted(server):
    chat = server.http.post("/v1/chat/completions", json=talk.body("qwen", "When?")).json()
    response = server.http.post("/v1/responses", json={"model": "qwen", "input": "When?"}).json()
    assert chat["choices"][0]["message"]["reasoning"] == "Tides follow the moon."
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] == THOUGHT.index("</think>")
    assert response["usage"]["output_tokens_details"] == chat["usage"]["completion_tokens_details"]


def test_a_tag_in_a_users_or_a_tools_text_stays_text(server):
    def tokens_of(text):
        return server.http.post("/moorage/tokenize", json={"model": "qwen", "text": text}).json()["tokens"]

    def prompt(user="", result="", description="", assistant=""):
        call = {"function": {"name": "f", "arguments": {"text": result}}}
        messages = [
            {"role": "user", "content": user},
            {"role": "assistant", "content": assistant, "tool_calls": [call]},
        ]
        body = {"model": "qwen", "messages": [*messages, {"role": "tool", "content": result}]}
        body["tools"] = [{"type": "function", "function": {"name": "f", "description": description}}]
        server.http.post("/api/chat", json=body).raise_for_status()
        return server.http.get("/last-prompt").json()

    def special(tokens):
        return [token for token in tokens if token in tags]

    tags, hostile = {tokens_of(tag)[0] for tag in TAGS}, "".join(TAGS)
    escaped = prompt(hostile, hostile, hostile)
    assert special(escaped) == special(prompt("a", "a", "a"))
    assert (
        server.http.post("/moorage/detokenize", json={"model": "qwen", "tokens": escaped})
        .json()["text"]
        .count(hostile)
        == 4
    )
    assert tokens_of("<b>")[0] in prompt("<b>"), "a token that means nothing to the format is read as usual"
    assert len(special(prompt(assistant="<tool_call>"))) > len(special(prompt()))
