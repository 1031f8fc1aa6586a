"""Short facts that any chat model knows. The questions and their answers are model-labelled."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.quality.cases import Case, Json, asking, parsed, under

FACTS: tuple[tuple[str, str, Any], ...] = (
    ("capital", "What is the capital of Peru?", "Lima"),
    ("capital", "What is the capital of France?", "Paris"),
    ("capital", "What is the capital of Japan?", "Tokyo"),
    ("capital", "What is the capital of Egypt?", "Cairo"),
    ("country", "In which country is Rome?", "Italy"),
    ("language", "Which language is spoken in Brazil?", "Portuguese"),
    ("planet", "Which is the largest planet?", "Jupiter"),
    ("symbol", "What is the chemical symbol of gold?", "Au"),
    ("colour", "What colour is a ripe banana?", "yellow"),
    ("opposite", "What is the opposite of hot?", "cold"),
    ("day", "Which day comes after Monday?", "Tuesday"),
    ("month", "Which is the first month of the year?", "January"),
    ("sentiment", "Is this review positive or negative? 'I loved every minute.'", "positive"),
    ("sentiment", "Is this review positive or negative? 'It broke on the first day.'", "negative"),
    ("name", "Who is speaking here? 'Hello, my name is Ingrid.'", "Ingrid"),
    ("city", "Where is the meeting? 'We meet in Lisbon at noon.'", "Lisbon"),
    ("legs", "How many legs does a spider have?", 8),
    ("days", "How many days are there in a week?", 7),
    ("sum", "What is 12 plus 30?", 42),
    ("year", "In which year did the Second World War end?", 1945),
    ("age", "How old is she? 'My sister turned 34 today.'", 34),
    ("sides", "How many sides does a triangle have?", 3),
    ("is_mammal", "Is a dog a mammal?", True),
    ("is_even", "Is 7 an even number?", False),
)
_TYPES = {str: "string", int: "integer", bool: "boolean"}
_MOST_TOKENS = 60


def schema_for(key: str, answer: object) -> Json:
    properties = {key: {"type": _TYPES[type(answer)]}}
    return {"type": "object", "properties": properties, "required": [key], "additionalProperties": False}


def in_json(key: str, question: str) -> str:
    return f'Reply in JSON with the key "{key}". {question}'


def facts(*, mention_json: bool, with_schema: bool) -> Iterator[Case]:
    for key, question, answer in FACTS:
        shape = under(schema_for(key, answer)) if with_schema else {"type": "json_object"}
        body = asking(
            in_json(key, question) if mention_json else question, _MOST_TOKENS, response_format=shape
        )
        yield Case(question, body, partial(_is_right, key, answer))


def _is_right(key: str, answer: object, message: Json) -> bool:
    """Only case is forgiven: " Lima" is wrong."""
    value = parsed(message.get("content"))
    return isinstance(value, dict) and str(value.get(key)).lower() == str(answer).lower()
