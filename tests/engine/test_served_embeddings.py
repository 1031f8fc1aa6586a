"""Prompts, limits on inputs, and Cohere's route, through a real server."""

import json
import math
import subprocess

import pytest
from gguf import PoolingType

from moorage.sdk.gguf import PROMPTS_KEY
from moorage.sdk.testing import LiveServer
from tests.core import talk
from tests.engine import tiny
from tests.engine.test_pooling import DOCUMENTS, QUERY
from tests.packages import python_with

_COHERE = """
import cohere, json, sys
client = cohere.ClientV2(api_key="none", base_url=sys.argv[1])
reply = client.rerank(model="marco", top_n=2, max_tokens_per_doc=64, priority=1, **json.loads(sys.argv[2]))
try:
    client.rerank(model="absent", query="a", documents=["b"])
except cohere.NotFoundError as error:
    print(json.dumps([[each.index for each in reply.results], reply.meta.warnings, error.body["message"]]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, rerank_model):
    home = tmp_path_factory.mktemp("home")
    own = {PROMPTS_KEY: json.dumps({"query": "Q: ", "passage": "P: ", "cluster": "C: ", "": "C: "})}
    tiny.write_model(home / "own.gguf", pooling=PoolingType.MEAN, metadata=own)
    tiny.write_model(home / "bare.gguf", pooling=PoolingType.MEAN)
    template = {"tokenizer.chat_template.rerank": "{query} {document}"}
    tiny.write_model(home / "qwen.gguf", architecture="qwen3", pooling=PoolingType.RANK, metadata=template)
    config = f"""{talk.LEAN}
        [defaults]
        threads = 1
        context = 256
        [models]
        own = {{ source = "own.gguf", prompts.query = "Asked: " }}
        bare.source = "bare.gguf"
        qwen.source = "qwen.gguf"
        marco.source = '{rerank_model}'
        strict = {{ source = '{rerank_model}', overflow = "error" }}
    """
    with LiveServer(config, home) as live:
        yield live


def embed(server, model, text, **fields):
    return server.http.post("/v1/embeddings", json={"model": model, "input": text, **fields})


def vector(reply):
    return reply.raise_for_status().json()["data"][0]["embedding"]


def rerank(server, version, **fields):
    body = {"model": "marco", "query": QUERY, "documents": DOCUMENTS} | fields
    return server.http.post(f"/{version}/rerank", json=body)


@pytest.mark.parametrize(
    ("input_type", "prompt"),
    [
        ("query", "Asked: "),
        ("search_query", "Asked: "),
        ("document", "P: "),
        ("cluster", "C: "),
        (None, "C: "),
    ],
)
def test_the_input_type_chooses_the_configs_prompt_or_else_the_models(server, input_type, prompt):
    expected = vector(embed(server, "bare", f"{prompt}boat"))
    reply = embed(server, "own", "boat", input_type=input_type)
    assert vector(reply) == expected != vector(embed(server, "bare", "boat"))
    assert "x-moorage-warning" not in reply.headers
    body = {"model": "own", "input": "boat", "input_type": input_type}
    assert server.http.post("/api/embed", json=body).json()["embeddings"] == [expected]


def test_an_input_type_with_no_prompt_is_never_passed_over_in_silence(server):
    for kind in ("query", "classification"):
        assert "has no prompts" in embed(server, "bare", "a", input_type=kind).headers["x-moorage-warning"]
    error = embed(server, "own", "a", input_type="qeury").json()["error"]
    assert error["param"] == "input_type" and '"query", "document", "passage", "cluster".' in error["message"]


@pytest.mark.parametrize(("limit", "tokens"), [(12, 12), (-1, 256), (9999, 256), (None, 0), (0, 0), (-2, 0)])
def test_truncate_prompt_tokens_limits_an_input_or_a_pair(server, limit, tokens):
    long = "boat " * 400
    for reply in (
        embed(server, "own", long, truncate_prompt_tokens=limit),
        rerank(server, "v1", documents=[long], truncate_prompt_tokens=limit),
    ):
        assert reply.status_code == (200 if tokens else 400)
        if tokens:
            assert reply.json()["usage"]["prompt_tokens"] == tokens
            assert "was cut" in reply.headers["x-moorage-warning"]


def test_a_length_that_a_request_asks_for_holds_where_the_config_refuses_overflows(server):
    asked = {"model": "strict", "documents": ["boat " * 400]}
    assert rerank(server, "v1", **asked, truncate_prompt_tokens=12).json()["usage"]["prompt_tokens"] == 12
    assert rerank(server, "v2", **asked, max_tokens_per_doc=3).status_code == 200
    assert rerank(server, "v2", **asked).status_code == 400


@pytest.mark.parametrize(
    ("model", "as_probability"), [("marco", lambda logit: 1 / (1 + math.exp(-logit))), ("qwen", float)]
)
def test_coheres_scores_are_probabilities(server, model, as_probability):
    raw, scaled = (
        rerank(server, version, model=model, top_n=2).json()["results"] for version in ("v1", "v2")
    )
    assert len(scaled) == 2 and [each["index"] for each in scaled] == [each["index"] for each in raw]
    expected = [as_probability(each["relevance_score"]) for each in raw]
    assert [each["relevance_score"] for each in scaled] == pytest.approx(expected, rel=1e-3)


def test_coheres_route_cuts_long_documents_and_says_so(server):
    cut = rerank(server, "v2", documents=["berlin is big " * 200], max_tokens_per_doc=3).json()
    short = rerank(server, "v2", documents=["berlin is big"]).json()
    assert cut["results"] == short["results"] and cut["meta"]["tokens"] == short["meta"]["tokens"]
    assert "was cut" in cut["meta"]["warnings"][0] and short["meta"]["warnings"] == []
    assert rerank(server, "v2", documents=["boat " * 400]).json()["meta"]["tokens"] == {"input_tokens": 256}
    assert "is empty" in rerank(server, "v2", documents=[]).json()["message"]


@pytest.mark.slow
def test_coheres_own_client_reranks(server):
    """It needs an older `tokenizers` than the other tests, so it has an environment of its own."""
    python = python_with("cohere>=7")
    body = json.dumps({"query": QUERY, "documents": DOCUMENTS[::-1]})
    order, warnings, error = json.loads(subprocess.check_output([*python, "-c", _COHERE, server.url, body]))
    assert (order, warnings) == ([2, 1], []) and "not found" in error
