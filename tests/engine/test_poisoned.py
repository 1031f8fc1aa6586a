"""A model in which one token's row is NaN fails the requests that hold that token, and no other."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.core import talk
from tests.engine import tiny


def test_one_bad_input_fails_by_its_own_index_and_no_other_request(serve, embedding_model, tmp_path):
    model = tiny.poison(shutil.copy(embedding_model, tmp_path / "m.gguf"), "▁zebra")
    server = serve(f'{talk.LEAN}[models.m]\nsource = "{model}"\nthreads = 1')

    def embed(texts):
        return server.http.post("/api/embed", json={"model": "m", "input": texts})

    (alone,) = embed(["a cat"]).json()["embeddings"]
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(embed, [["a cat", "a dog", "a zebra"], ["a cat"], ["a cat"]] * 15))
    assert all("for input 2." in reply.text for reply in replies[::3])
    for reply in (*replies[1::3], *replies[2::3]):
        assert np.allclose(reply.json()["embeddings"][0], alone, atol=1e-3)


def test_one_bad_prompt_spoils_no_other_reply(serve, tmp_path):
    model = tiny.poison(tiny.write_model(tmp_path / "m.gguf"), "<0x7E>")
    server = serve(f'{talk.LEAN}[models.m]\nsource = "{model}"\nthreads = 1\ncontext = 512')

    def generate(prompt):
        options = {"temperature": 0, "num_predict": 12}
        body = {"model": "m", "prompt": prompt, "raw": True, "stream": False, "options": options}
        return server.http.post("/api/generate", json=body).json().get("response")

    alone = generate("a cat")
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(generate, ["a ~", "a cat"] * 6))
    assert replies == [None, alone] * 6 and generate("a cat") == alone
