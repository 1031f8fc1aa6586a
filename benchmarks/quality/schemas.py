"""Real-world schemas, from a checkout of guidance-ai/jsonschemabench."""

import json
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jsonschema

from benchmarks.peers.client import BenchmarkError
from benchmarks.quality.cases import Case, Json, asking, parsed, under

_SHORT_BYTES = 700
_MOST_TOKENS = 200


def accepted(checkout: Path, count: int) -> Iterator[Case]:
    """Any answer will do: a server that refuses the schema gives none."""
    for path in _sample(_files(checkout), count):
        yield Case(
            _name(path), asking("Give an example.", 2, response_format=under(_read(path))), lambda _: True
        )


def satisfied(checkout: Path, count: int) -> Iterator[Case]:
    """Short schemas, which the model is shown. The `jsonschema` package judges its reply."""
    for path in _sample([path for path in _files(checkout) if path.stat().st_size <= _SHORT_BYTES], count):
        schema = _read(path)
        prompt = f"Write a short JSON value that satisfies this schema:\n{json.dumps(schema)}"
        body = asking(prompt, _MOST_TOKENS, response_format=under(schema))
        yield Case(_name(path), body, partial(_is_valid, schema))


def _is_valid(schema: Json, message: Json) -> bool:
    value = parsed(message.get("content"))
    return value is not ... and jsonschema.validators.validator_for(schema)(schema).is_valid(value)


def _files(checkout: Path) -> list[Path]:
    if files := sorted(checkout.glob("data/*/*.json")):
        return files
    raise BenchmarkError(f"{checkout} has no data/*/*.json. Give a checkout of guidance-ai/jsonschemabench.")


def _sample(paths: list[Path], count: int) -> list[Path]:
    return random.Random(0).sample(paths, min(count, len(paths)))


def _name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes())
