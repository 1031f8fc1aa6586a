"""The real repository listings in llama.cpp's own test of its resolver, read from the engine's source."""

import ast
import re
from typing import NamedTuple


class Listing(NamedTuple):
    repository: str
    files: list
    plans: list
    """Each has a tag, the model's first file, its number of shards, its projector, then its draft heads."""


def read_listings(engine_source):
    text = (engine_source / "tests/test-model-resolution.cpp").read_text()
    table = re.search(r"real_repos\[\] = (\{.*?\n\});", text, re.DOTALL)[1]
    rows = ast.literal_eval(re.sub(r"(?m)^\s*//.*", "", table).translate(str.maketrans("{}", "[]")))
    return [
        Listing(repository, [name for file in files for name in _names(*file)], plans)
        for repository, files, plans, _ in rows
    ]


def _names(name, shards=0):
    return [f"{name}-{n + 1:05}-of-{shards:05}.gguf" for n in range(shards)] or [name]
