"""Prompts that no server has seen, made from a seed so that each is given the same ones."""

import ast
import inspect
import random
from functools import cache
from importlib import import_module
from pydoc_data.topics import topics

_NAMES = ("Ada", "Bruno", "Clara", "Dev", "Elif", "Farid", "Greta", "Hugo")
_TRADES = ("baker", "pilot", "teacher", "farmer", "doctor", "painter", "sailor", "miner")
_VERBS = ("found", "sold", "painted", "mended", "carried", "lost", "counted", "bought")
_QUALITIES = ("old", "heavy", "green", "narrow", "bright", "broken", "quiet", "small")
_THINGS = ("boat", "clock", "letter", "table", "engine", "basket", "window", "ladder")
_PLACES = ("harbour", "market", "bridge", "school", "station", "forest", "kitchen", "island")
_TIMES = ("on Monday", "in the spring", "after dinner", "before dawn", "last winter", "at noon")
_STRUCTURES = ("a stack", "a queue", "a linked list", "a binary search tree", "an LRU cache", "an inventory")


class Prose:
    def __init__(self, seed: str) -> None:
        self._pick = random.Random(seed).choice

    def person(self) -> str:
        return f"{self._pick(_NAMES)} the {self._pick(_TRADES)}"

    def profile(self) -> dict[str, object]:
        return {
            "first_name": self._pick(_NAMES),
            "occupation": self._pick(_TRADES),
            "age_in_years": self._pick(range(20, 80)),
            "favourite_season": self._pick(("spring", "summer", "autumn", "winter")),
            "lives_by_the_sea": self._pick((True, False)),
        }

    def thing(self) -> str:
        return f"the {self._pick(_QUALITIES)} {self._pick(_THINGS)}"

    def sentence(self) -> str:
        pick = self._pick
        return f"{self.person()} {pick(_VERBS)} {self.thing()} near the {pick(_PLACES)} {pick(_TIMES)}."

    def passage(self, words: int) -> str:
        sentences = []
        while words > 0:
            sentences.append(self.sentence())
            words -= len(sentences[-1].split())
        return " ".join(sentences)

    def paragraph(self) -> str:
        """Real prose, which a small model can copy: it loses its place among the look-alike sentences."""
        return self._pick(_paragraphs())

    def story_request(self) -> str:
        return f"Write a long story about {self.person()} and {self.thing()}."

    def program_request(self) -> str:
        return (
            f"Write a Python class for {self._pick(_STRUCTURES)} of {self._pick(_THINGS)}s, with docstrings."
        )

    def function(self) -> tuple[str, str]:
        """The name and the source of a function from Python's own library."""
        return self._pick(_functions())

    def changes(self, name: str) -> list[str]:
        first, second = self._pick(_THINGS), self._pick(_PLACES)
        return [
            f"The tests pass. Now rename `{name}` to `{name}_{first}`.",
            f"The tests failed: TypeError: unexpected keyword argument '{second}'. Please add it.",
        ]

    def question(self) -> str:
        return f"Who {self._pick(_VERBS)} {self.thing()}?"


@cache
def _paragraphs() -> list[str]:
    """From the language reference that comes with Python, of 70 to 130 words each."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n") if block[:1].isalpha())
    return sorted({" ".join(words) for block in blocks if 70 <= len(words := block.split()) <= 130})


@cache
def _functions() -> list[tuple[str, str]]:
    """Those of 250 to 450 characters, which a reply of 160 tokens can hold."""
    found = []
    for module in ("shutil", "statistics", "calendar", "inspect", "ipaddress", "mimetypes", "difflib"):
        lines = (text := inspect.getsource(import_module(module))).splitlines(keepends=True)
        functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
        found += [(node.name, "".join(lines[node.lineno - 1 : node.end_lineno])) for node in functions]
    return [(name, source) for name, source in found if 250 <= len(source) <= 450]
