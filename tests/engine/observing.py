"""Prints, as JSON, what Moorage learns through the C++ interface of the engine that this process loads."""

import sys
from contextlib import closing
from pathlib import Path

import msgspec

from moorage.plugins.llama.bindings import abi
from moorage.plugins.llama.bindings.native import llama
from moorage.sdk import Plain
from tests.engine import loading, tiny
from tests.engine.test_vision import picture, tile_of

TEXTS = ("How high is the tide?", "The tide is four metres high.")


def observe(folder, reranker):
    model = tiny.write_model(folder / "model.gguf")
    projector = tiny.write_projector(folder / "projector.gguf", kind="gemma4uv")
    options = {"projector": projector, "batch": 128, "context": 1024}
    with closing(loading.load(model, **options)) as loaded:
        loading.decode(loaded.session, [1, 2, 3], position=7)
        cells = abi.cell_positions(llama.llama_get_memory(loaded.session.context))
        seen = {
            "plan": loading.measure(model, **options),
            "placement": loaded.placement(),
            "positions": [list((llama.llama_pos * 4).from_address(address)) for _, address in cells],
            "image_tokens": tile_of(loaded, picture(size=(1920, 1080))).tokens,
        }
    with closing(loading.load(reranker)) as loaded:
        query, document = (loaded.tokenizer.encode([Plain(text)], add_special=False) for text in TEXTS)
        return seen | {"score": float(loaded.reranker.score([loaded.reranker.pair(query, document)])[0])}


if __name__ == "__main__":
    print(msgspec.json.encode(observe(*map(Path, sys.argv[1:]))).decode())
