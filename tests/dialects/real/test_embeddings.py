import numpy as np
import pytest

from tests.dialects.real import references

TEXTS = [
    "The harbour freezes in January.",
    "def area(r):\n\treturn 3.14159 * r ** 2",
    "Crème brûlée in Zürich, s'il vous plaît!",
    "東京は日本の首都です。",
    "a",
    "Boats come and go with the tide, and the gulls follow them in. " * 12,
]


def cosines(left, right):
    left, right = np.array(left), np.array(right)
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


@pytest.fixture(scope="module")
def expected():
    return references.embeddings(TEXTS)


def test_ollamas_routes_agree_with_the_reference(ollama_api, expected):
    vectors = ollama_api.embed("minilm", TEXTS).embeddings
    assert cosines(vectors, expected).min() >= 0.999
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    unscaled = ollama_api.embeddings("minilm", TEXTS[0]).embedding
    assert unscaled == pytest.approx(expected[0], abs=0.02)


def test_openais_route_agrees_with_the_reference(lax_openai_api, expected):
    whole = lax_openai_api.embeddings.create(model="minilm", input=TEXTS)
    short = lax_openai_api.embeddings.create(
        model="minilm", input=TEXTS[0], dimensions=64, encoding_format="float"
    )
    assert cosines([item.embedding for item in whole.data], expected).min() >= 0.999
    assert short.data[0].embedding == pytest.approx(
        expected[0, :64] / np.linalg.norm(expected[0, :64]), abs=0.005
    )


def test_a_long_input_is_cut_only_where_the_api_says_so(http):
    body = {"model": "minilm", "input": "word " * 600}
    cut = http.post("/api/embed", json=body).json()
    assert (cut["prompt_eval_count"], len(cut["warnings"])) == (512, 1)
    assert http.post("/api/embed", json=body | {"truncate": False}).status_code == 400
    assert http.post("/v1/embeddings", json=body).json()["error"]["code"] == "context_length_exceeded"


def test_num_ctx_limits_its_own_request_and_no_later_one(http):
    def embed(**fields):
        return http.post("/api/embed", json={"model": "cold", "input": "word " * 400, **fields})

    def counted(**fields):
        return embed(**fields).json()["prompt_eval_count"]

    assert [counted(options={"num_ctx": 100}), counted(), counted(options={"num_ctx": 3})] == [100, 402, 3]
    assert embed(options={"num_ctx": 1}).status_code == 400
    refusal = embed(options={"num_ctx": 100}, truncate=False).json()["error"]
    assert refusal.startswith("the input length exceeds the context length")


def test_more_dimensions_than_the_model_has_are_refused_except_on_ollamas_route(http):
    body = {"model": "minilm", "input": "a", "dimensions": 1000}
    reply = http.post("/api/embed", json=body).json()
    assert (len(reply["embeddings"][0]), len(reply["warnings"])) == (384, 1)
    assert http.post("/v1/embeddings", json=body).status_code == 400


def test_the_reranker_orders_as_its_reference_does(http):
    query = "How many people live in Berlin?"
    documents = [
        "Berlin is well known for its museums.",
        "Bananas are rich in potassium.",
        "Berlin has a population of 3.7 million registered inhabitants.",
        "About eight million people live in New York City.",
        "The number of people living in Berlin rose again last year.",
    ]
    expected = references.relevance(query, documents)
    body = {"model": "marco", "query": query, "documents": documents}
    results = http.post("/v1/rerank", json=body).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(expected)[::-1])
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(expected)[::-1], abs=0.1)


def test_a_model_refuses_what_it_cannot_do(http):
    assert (
        http.post("/v1/rerank", json={"model": "minilm", "query": "q", "documents": ["d"]}).status_code == 400
    )
    assert http.post("/api/generate", json={"model": "minilm", "prompt": "Hello"}).status_code == 400
