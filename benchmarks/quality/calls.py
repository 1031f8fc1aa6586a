"""Tool calls, from the Berkeley Function Calling Leaderboard in a checkout of ShishirPatil/gorilla."""

import json
import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from benchmarks.peers.client import BenchmarkError
from benchmarks.quality.cases import Case, Json, parsed

_DATA = Path("berkeley-function-call-leaderboard", "bfcl_eval", "data")
_CATEGORIES = ("simple_python", "multiple", "parallel")
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_MOST_TOKENS = 300


def calls(checkout: Path, count: int) -> Iterator[Case]:
    """Equally many with one tool, with a choice of tools, and with several calls."""
    for category in _CATEGORIES:
        questions, answers = (
            _lines(checkout / _DATA / folder, category) for folder in ("", "possible_answer")
        )
        expected = {answer["id"]: answer["ground_truth"] for answer in answers}
        for question in random.Random(0).sample(questions, min(count // len(_CATEGORIES), len(questions))):
            tools = [{"type": "function", "function": _function(one)} for one in question["function"]]
            body = {"messages": question["question"][0], "tools": tools, "max_tokens": _MOST_TOKENS}
            yield Case(question["id"], body, partial(_are_right, expected[question["id"]]))


def _lines(folder: Path, category: str) -> list[Json]:
    path = folder / f"BFCL_v4_{category}.json"
    if not path.is_file():
        raise BenchmarkError(f"There is no {path}. Give a checkout of ShishirPatil/gorilla.")
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _function(given: Json) -> Json:
    """As an OpenAI client would send it: with JSON Schema's types, and no dot in its name."""
    return {**given, "name": given["name"].replace(".", "_"), "parameters": _schema(given["parameters"])}


def _schema(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {
        key: _TYPES.get(value, value) if key == "type" and isinstance(value, str) else _schema(value)
        for key, value in node.items()
    }


def _are_right(expected: list[Json], message: Json) -> bool:
    made = [call["function"] for call in message.get("tool_calls") or ()]
    return len(made) == len(expected) and any(
        all(map(_is_right, order, made)) for order in permutations(expected)
    )


def _is_right(expected: Json, call: Json) -> bool:
    ((name, choices),) = expected.items()
    return call["name"] == name.replace(".", "_") and _fits(choices, parsed(call["arguments"]))


def _fits(expected: Any, value: Any) -> bool:
    """An expected object lists each member's right values; an empty text among them makes it optional."""
    if isinstance(expected, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= expected.keys()
            and all(
                any(_fits(choice, value[key]) for choice in choices) if key in value else "" in choices
                for key, choices in expected.items()
            )
        )
    if isinstance(expected, list):
        return isinstance(value, list) and len(value) == len(expected) and all(map(_fits, expected, value))
    if isinstance(expected, str):
        return isinstance(value, str) and _plain(value) == _plain(expected)
    return value == expected and isinstance(value, bool) == isinstance(expected, bool)


def _plain(text: str) -> str:
    """The leaderboard forgives case, spaces and some punctuation."""
    return re.sub(r"[-\s,./_*^]", "", text).lower()
