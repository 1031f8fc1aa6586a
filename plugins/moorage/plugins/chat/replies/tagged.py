"""Arguments written one tag at a time, with strings bare: `<parameter=city>Oslo</parameter>`."""

import json
from dataclasses import dataclass
from typing import Any

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.schemas import branches, constraints, properties_of
from moorage.plugins.chat.replies.notations import dump, load_object, python_to_json
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
from moorage.plugins.chat.templates.base import Json

_JSON_TYPES = {
    dict: {"object"},
    list: {"array"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class TaggedNotation:
    """Only the tool's schema can tell the string `7` from the number."""

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""
    """On each side of a value, and no part of it."""
    before_json: str = ""
    """Replaces `before_value` for what is not a string, in a notation that tells the two apart."""

    @property
    def literals(self) -> tuple[str, ...]:
        return self.before_key, self.before_value, self.after_value, self.before_json

    def read(self, stream: Stream, schema: Json, end: str) -> Step[Json]:
        if (yield from stream.peek("{")):
            return load_object((yield from stream.bracketed()))
        arguments: Json = {}
        while (found := (yield from stream.peek(atoms(self.before_key)[0], end))) != end:
            if found is None:
                raise MalformedError("was cut short" if stream.ended else "has text between its arguments")
            yield from stream.skip(self.before_key)
            key, is_string = yield from self._key(stream)
            text = yield from self._value(stream, end)
            arguments[key] = text if is_string else _typed(text, schema, key)
        return arguments

    def _key(self, stream: Stream) -> Step[tuple[str, bool]]:
        if self.before_json:
            key, after = yield from stream.until(self.before_value, self.before_json)
            return key, after == self.before_value
        first, *rest = atoms(self.before_value)
        key, _ = yield from stream.until(first)
        yield from stream.skip("".join(rest))
        return key.strip(), False

    def _value(self, stream: Stream, end: str) -> Step[str]:
        """A closing tag that no other tag follows is part of the value, which may be a file about XML."""
        start, closing = stream.at, self.after_value.strip()
        while True:
            yield from stream.until(closing)
            stop = stream.at - len(closing)
            if (yield from stream.peek(atoms(self.before_key)[0], end)):
                return stream.text[start:stop].removeprefix(self.padding).removesuffix(self.padding)

    def write(self, arguments: Json) -> str:
        return "".join(
            self._opening(key, isinstance(value, str))
            + (value if isinstance(value, str) else dump(value))
            + self.padding
            + self.after_value
            for key, value in arguments.items()
        )

    def _opening(self, key: str, is_string: bool) -> str:
        after_key = self.before_value if is_string else self.before_json or self.before_value
        return self.before_key + key + after_key + self.padding

    def grammar(self, lark: Lark, schema: Json) -> str:
        """A schema that is more than a list of properties is enforced on a JSON object instead."""
        properties = properties_of(schema)
        if properties is None:
            return lark.json(schema, spaced=True)
        required = schema.get("required", ())
        return " ".join(
            lark.rule(self._argument(lark, key, value)) + ("" if key in required else "?")
            for key, value in properties.items()
        )

    def _argument(self, lark: Lark, key: str, schema: Json) -> str:
        closing = self.padding + self.after_value
        as_string = lark.literal(self._opening(key, True))
        options = branches(schema, schema)
        if any(_is_free_string(option) for option in options) and not (self.before_json and options[1:]):
            tag = self.after_value.strip()
            return f"{as_string} {lark.text_through(tag)} {lark.literal(self.after_value.partition(tag)[2])}"
        if words := _words(options):
            return f"{as_string} ({' | '.join(lark.literal(word + closing) for word in words)})"
        value = lark.json(schema, spaced=True)
        return f"{lark.literal(self._opening(key, False))} {value} {lark.literal(closing)}"


def _is_free_string(schema: Json) -> bool:
    return constraints(schema) == {"type": "string"}


def _words(options: list[Json]) -> list[str]:
    """The choices, if the schema is only a choice among strings."""
    if len(options) != 1 or not constraints(options[0]).keys() <= {"type", "enum"}:
        return []
    choices = options[0].get("enum", [])
    return choices if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices) else []


def _typed(text: str, parameters: Json, key: str) -> Any:
    """The value that `text` spells, where the schema allows it; else the text itself."""
    declared = parameters.get("properties")
    options = branches(declared.get(key, {}) if isinstance(declared, dict) else {}, parameters)
    try:
        value = _load(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):  # the grammar quotes a string that it must check
        return text if any(map(_is_free_string, options)) else value
    if text in _words(options):
        return text
    types = {str(option.get("type")) for option in options}
    return text if "string" in types and not types & _JSON_TYPES[type(value)] else value


def _load(text: str) -> Any:
    """Templates print values as Python does, and models learn that from them."""
    try:
        return json.loads(text, strict=False, parse_constant=int)  # `int` refuses NaN and Infinity
    except ValueError:
        return json.loads(python_to_json(text), strict=False, parse_constant=int)
