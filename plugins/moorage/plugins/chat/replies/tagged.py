"""Arguments written one tag at a time, with strings bare: `<parameter=city>Oslo</parameter>`."""

import json
from typing import Any

from moorage.plugins.chat.grammars.lark import ANY_TEXT, Lark
from moorage.plugins.chat.grammars.schemas import branches, choices_of, is_bare_string
from moorage.plugins.chat.grammars.values import JsonValues, PythonValues
from moorage.plugins.chat.replies.notations import copy_bracketed, dump, escaping, python_to_json
from moorage.plugins.chat.replies.stream import MalformedError, Sink, Step, Stream, atoms
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import TaggedArguments

_JSON_TYPES = {
    dict: {"object"},
    list: {"array"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


class TaggedNotation:
    """Only the tool's schema can tell the string `7` from the number."""

    def __init__(self, tags: TaggedArguments) -> None:
        self.before_key, self.before_json = tags.before_key, tags.before_json.rstrip()
        self.before_value, self.after_value = tags.before_value.rstrip(), tags.after_value.lstrip()
        self.leading = tags.before_value.removeprefix(self.before_value) + tags.padding
        self.trailing = tags.padding + tags.after_value.removesuffix(self.after_value)
        """This and `leading` are the white space around a value that is no part of it."""
        self.literals: tuple[str, ...] = (
            self.before_key,
            self.before_value,
            self.after_value,
            self.before_json,
        )

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        if (yield from stream.peek("{")):
            yield from copy_bracketed(stream, sink)
            return
        sink("{")
        follows, separator = (atoms(self.before_key)[0], end), ""
        while (found := (yield from stream.peek(*follows))) != end:
            if found is None:
                raise stream.fault("has text between its arguments", *follows)
            yield from stream.skip(self.before_key)
            key, is_string = yield from self._key(stream)
            sink(f"{separator}{dump(key)}: ")
            separator, options = ", ", _options(schema, key)
            if is_string or (options and all(map(is_bare_string, options))):
                sink('"')
                yield from self._value(stream, follows, escaping(sink))
                sink('"')
            else:
                pieces: list[str] = []
                yield from self._value(stream, follows, pieces.append)
                sink(dump(_typed("".join(pieces), options)))
        sink("}")

    def _key(self, stream: Stream) -> Step[tuple[str, bool]]:
        if self.before_json:
            key, after = yield from stream.until(self.before_value, self.before_json)
            return key, after == self.before_value
        first, *rest = atoms(self.before_value)
        key, _ = yield from stream.until(first)
        yield from stream.skip("".join(rest))
        return key.strip(), False

    def _value(self, stream: Stream, follows: tuple[str, str], sink: Sink) -> Step[None]:
        """A closing tag that no other tag follows is part of the value, which may be a file about XML."""
        for space in self.leading:
            if (yield from stream.character()) == space:
                stream.at += 1
        closing = self.after_value.strip()
        while True:
            found = yield from stream.copy_until(sink, self.trailing + closing, closing)
            start = stream.at - len(found)
            if (yield from stream.peek(*follows)) or stream.ends_within(*follows):
                return
            sink(stream.text[start : stream.at])

    def write(self, arguments: Json) -> str:
        return "".join(
            self._opening(key, isinstance(value, str))
            + (value if isinstance(value, str) else dump(value))
            + self.trailing
            + self.after_value
            for key, value in arguments.items()
        )

    def _opening(self, key: str, is_string: bool) -> str:
        after_key = self.before_value if is_string else self.before_json or self.before_value
        return self.before_key + key + after_key + self.leading

    def grammar(self, lark: Lark, schema: Json) -> str:
        """A schema that is more than a list of properties is enforced on a JSON object instead."""
        values = PythonValues(lark, schema)
        if (members := values.plain(schema)) is None:
            return f"{JsonValues(lark, schema).arguments()} {lark.space}"

        def member(name: str | None, value: Any) -> str:
            key = lark.name([*members.required, *members.optional]) if name is None else lark.literal(name)
            return f"{lark.spaced(self.before_key)} {key} ({self._argument(values, value)}) {lark.space}"

        return values.members(members, member, "")

    def _argument(self, values: JsonValues, schema: Any) -> str:
        """What follows its name. A string with a pattern or a format is held to it inside JSON's quotes."""
        lark, options, tag = values.lark, values.options(schema), self.after_value.strip()
        leading, trailing = lark.literal(self.leading), lark.literal(self.trailing)
        as_string = f"{lark.spaced(self.before_value)} {leading}"
        closing = f"{lark.space} {lark.literal(tag)}"
        as_json = f"{lark.spaced(self.before_json or self.before_value)} {leading}"
        bare = next((option for option in options if not option or is_bare_string(option)), None)
        if bare is not None:
            body = lark.string(bare, tag)
            if body != ANY_TEXT and len(options) > 1 and not self.before_json:
                if [option for option in options if option is not bare] != [{"type": "null"}]:
                    return f"{as_json} {values.value(schema)} {closing}"
                body = f'({body} | "null" | "None")'
            text = lark.text_through(tag, body if body == ANY_TEXT else f"{body} {trailing}")
            choices = [f"{as_string} {text}"]
            if not self.before_json or (bare and len(options) == 1):
                return choices[0]
        else:
            words = [choice for option in options for choice in choices_of(option) if isinstance(choice, str)]
            choices = [f"{as_string} {lark.literal(word + self.trailing + tag)}" for word in words]
        return " | ".join([*choices, f"{as_json} {values.value(schema)} {closing}"])


def _options(parameters: Json, key: str) -> list[Json]:
    declared = parameters.get("properties")
    is_listed = isinstance(declared, dict) and key in declared
    return branches(
        parameters["properties"][key] if is_listed else parameters.get("additionalProperties"), parameters
    )


def _typed(text: str, options: list[Json]) -> Any:
    """The value that `text` spells, where the schema allows it; else the text itself."""
    if any(text in choices_of(option) for option in options):
        return text
    try:
        value = _load(text)
    except (ValueError, RecursionError, MalformedError):
        return text
    if isinstance(value, str):  # the grammar quotes a string that it must check
        return text if {"type": "string"} in options else value
    types = {str(option.get("type")) for option in options}
    return text if "string" in types and not types & _JSON_TYPES[type(value)] else value


def _load(text: str) -> Any:
    """Templates print values as Python does, and models learn that from them."""
    return json.loads(
        python_to_json(text), strict=False, parse_constant=int
    )  # `int` refuses NaN and Infinity
