"""Arguments written one tag at a time, with strings bare: `<parameter=city>Oslo</parameter>`."""

import json
from typing import Any

from moorage.plugins.chat.grammars.lark import ANY_TEXT, Lark, quote
from moorage.plugins.chat.grammars.schemas import choices_of, member_options
from moorage.plugins.chat.grammars.strings import is_bare_string
from moorage.plugins.chat.grammars.values import JsonValues, PythonValues, names_in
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
_TYPE_NAMES = sorted(set().union(*_JSON_TYPES.values()))
_CDATA, _CDATA_END = "<![CDATA[", "]]>"


class TaggedNotation:
    """Only the tool's schema can tell the string `7` from the number."""

    def __init__(self, tags: TaggedArguments) -> None:
        self.before_key, self.before_json = tags.before_key, tags.before_json.rstrip()
        self._before_json = tuple(
            dict.fromkeys(self.before_json.replace("{type}", one) for one in _TYPE_NAMES)
        )
        self._cdata = tags.cdata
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
            separator, options = ", ", member_options(schema, key, schema)
            if is_string or (options and all(map(is_bare_string, options))):
                sink('"')
                yield from self._value(stream, follows, escaping(sink))
                sink('"')
            else:
                pieces: list[str] = []
                yield from self._value(stream, follows, pieces.append)
                sink(dump(typed("".join(pieces), options)))
        sink("}")

    def _key(self, stream: Stream) -> Step[tuple[str, bool]]:
        if self.before_json:
            key, after = yield from stream.until(self.before_value, *self._before_json)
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
        if self._cdata and (yield from stream.starts_with(_CDATA)):
            stream.at += len(_CDATA)
            yield from stream.copy_until(sink, _CDATA_END)
        closing = self.after_value.strip()
        while True:
            found = yield from stream.copy_until(sink, self.trailing + closing, closing)
            start = stream.at - len(found)
            if (yield from stream.peek(*follows)) or stream.ends_within(*follows):
                return
            sink(stream.text[start : stream.at])

    def write(self, arguments: Json) -> str:
        return "".join(
            self._opening(key, value) + self._spelling(value) + self.trailing + self.after_value
            for key, value in arguments.items()
        )

    def _opening(self, key: str, value: Any) -> str:
        before_json = (
            ""
            if isinstance(value, str)
            else self.before_json.replace("{type}", max(_JSON_TYPES[type(value)]))
        )
        return self.before_key + key + (before_json or self.before_value) + self.leading

    def _spelling(self, value: Any) -> str:
        if not isinstance(value, str):
            return dump(value)
        return _CDATA + value + _CDATA_END if self._cdata and "<" in value else value

    def grammar(self, lark: Lark, schema: Json) -> str:
        """A schema that is more than a list of properties is enforced on a JSON object instead."""
        values = PythonValues(lark, schema)
        if not (forms := values.plain(schema)):
            return f"{JsonValues(lark, schema).arguments()} {lark.space}"

        def member(name: str | None, value: Any) -> str:
            key = lark.name(names_in(forms)) if name is None else lark.literal(name)
            return f"{lark.spaced(self.before_key)} {key} ({self._argument(values, value)}) {lark.space}"

        return values.members(forms, member, "")

    def _argument(self, values: JsonValues, schema: Any) -> str:
        """What follows its name. A string that no regular expression can check goes in JSON's quotes."""
        lark, options, tag = values.lark, values.options(schema), self.after_value.strip()
        leading, trailing = lark.literal(self.leading), lark.literal(self.trailing)
        spell = lark.literal if self.before_json else lark.spaced  # `_key` looks for these two whole
        as_string = f"{spell(self.before_value)} {leading}"
        closing = f"{lark.space} {lark.literal(tag)}"
        as_json = f"({' | '.join(spell(one or self.before_value) for one in self._before_json)}) {leading}"
        bare = next((option for option in options if not option or is_bare_string(option)), None)
        if bare is not None:
            body = lark.string(bare, tag)
            if body != ANY_TEXT and len(options) > 1 and not self.before_json:
                if [option for option in options if option is not bare] != [{"type": "null"}]:
                    return f"{as_json} {values.value(schema)} {closing}"
                body = f'({body} | "null" | "None")'
            body = body if body == ANY_TEXT else f"{body} {trailing}"
            if self._cdata:
                wrapped = f"{quote(_CDATA)} ({lark.string(bare, _CDATA_END)}) {quote(_CDATA_END)}"
                body = f"(({body}) & ~({lark.space} {quote(_CDATA)} {ANY_TEXT}) | {wrapped})"
            text = lark.text_through(tag, body)
            choices = [f"{as_string} {text}"]
            if not self.before_json or (bare and len(options) == 1):
                return choices[0]
        else:
            words = [choice for option in options for choice in choices_of(option) if isinstance(choice, str)]
            choices = [f"{as_string} {lark.literal(word + self.trailing + tag)}" for word in words]
        return " | ".join([*choices, f"{as_json} {values.value(schema)} {closing}"])


def typed(text: str, options: list[Json]) -> Any:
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
