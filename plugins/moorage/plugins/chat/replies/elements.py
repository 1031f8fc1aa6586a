"""Arguments written as nested elements: `<city>Oslo</city><days><item>1</item></days>`."""

from typing import Any

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.schemas import branches, choices_of, is_scalar, member_options
from moorage.plugins.chat.grammars.strings import is_bare_string
from moorage.plugins.chat.grammars.values import PythonValues, names_in
from moorage.plugins.chat.replies.notations import copy_bracketed, dump, escaping
from moorage.plugins.chat.replies.stream import MalformedError, Sink, Step, Stream
from moorage.plugins.chat.replies.tagged import typed
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import ElementArguments

_ITEM = "item"
_MOST_DEPTH = 32
_LAID_OUT_DEPTH = 5
"""A grammar takes what is nested deeper as JSON, which bounds a schema that refers to itself."""


class ElementNotation:
    """The tool's schema tells a string from a number, and an empty array from an empty object."""

    def __init__(self, elements: ElementArguments) -> None:
        self._open, self._close = elements.prefix + "<", elements.prefix + "</"
        self.literals = (elements.prefix,)

    def _ending(self, key: str) -> str:
        """What ends a value. With a prefix, any closing tag is markup, so its name does not matter."""
        return f"</{key}>" if self._close == "</" else self._close

    def read(self, stream: Stream, schema: Json, end: str, sink: Sink) -> Step[None]:
        if (yield from stream.peek("{")):
            yield from copy_bracketed(stream, sink)
        else:
            yield from self._children(stream, [schema], schema, sink, depth=0, is_array=False)

    def _children(
        self, stream: Stream, options: list[Json], root: Json, sink: Sink, *, depth: int, is_array: bool
    ) -> Step[None]:
        if depth > _MOST_DEPTH:
            raise MalformedError("is nested too deeply")
        sink("[" if is_array else "{")
        separator = ""
        while (found := (yield from stream.peek(self._open, self._close))) != self._close:
            if found is None:
                raise stream.fault("has text between its arguments", self._close)
            stream.at += len(found)
            key, _ = yield from stream.until(">")
            sink(separator if is_array else f"{separator}{dump(key)}: ")
            inner = [
                one
                for option in options
                if option.get("type") in (None, "array" if is_array else "object")
                for one in (
                    branches(option.get("items"), root) if is_array else member_options(option, key, root)
                )
            ]
            yield from self._value(stream, key, inner, root, sink, depth)
            separator = ", "
        sink("]" if is_array else "}")

    def _value(
        self, stream: Stream, key: str, options: list[Json], root: Json, sink: Sink, depth: int
    ) -> Step[None]:
        closing = self._ending(key)
        if options and all(map(is_bare_string, options)):
            sink('"')
            yield from stream.copy_until(escaping(sink), closing)
            sink('"')
        else:
            yield from self._other_value(stream, closing, options, root, sink, depth)
        if closing == self._close:
            yield from stream.until(">")

    def _other_value(
        self, stream: Stream, closing: str, options: list[Json], root: Json, sink: Sink, depth: int
    ) -> Step[None]:
        kinds, item = {str(option.get("type")) for option in options}, f"{self._open}{_ITEM}>"
        start = stream.at
        found = yield from stream.peek(self._open, self._close, item)
        is_empty = found == self._close
        if found and (not is_empty or kinds & {"array", "object"}):
            is_array = (
                "array" in kinds
                if is_empty
                else found == item and ("array" in kinds or "object" not in kinds)
            )
            yield from self._children(stream, options, root, sink, depth=depth + 1, is_array=is_array)
            yield from stream.until(closing)
        else:
            stream.at = start
            text, _ = yield from stream.until(closing)
            sink(dump(typed(text, options)))

    def write(self, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, dict) else ((_ITEM, one) for one in arguments)
        return "".join(f"{self._open}{key}>{self._content(value)}{self._close}{key}>" for key, value in pairs)

    def _content(self, value: Any) -> str:
        if value and isinstance(value, dict | list):
            return self.write(value)
        return value if isinstance(value, str) else dump(value)

    def grammar(self, lark: Lark, schema: Json) -> str:
        """A schema that is more than a list of properties is enforced on a JSON object instead."""
        values = PythonValues(lark, schema)
        return self._members(values, schema, 0) or f"{lark.json(schema)} {lark.space}"

    def _members(self, values: PythonValues, schema: Json, depth: int) -> str:
        if not (forms := values.plain(schema)):
            return ""
        lark = values.lark

        def member(name: str | None, value: Any) -> str:
            if name is not None:
                return self._element(values, name, value, depth)
            # A grammar cannot make the two tags agree for a property that the schema does not name.
            key = f'{lark.name(names_in(forms))} ">"'
            is_text = values.options(value) in ([{}], [{"type": "string"}])
            content = (
                lark.text_through(self._close)
                if is_text
                else f"{values.value(value)} {lark.literal(self._close)}"
            )
            return f"{lark.literal(self._open)} {key} {content} {key} {lark.space}"

        return values.members(forms, member, "") or '""'

    def _element(self, values: PythonValues, name: str, schema: Any, depth: int) -> str:
        lark, closing = values.lark, f"{self._close}{name}>"
        options, end, ending = values.options(schema), lark.literal(closing), self._ending(name)
        rest_of_tag = lark.literal(closing.removeprefix(ending))
        choices = [
            f"{lark.text_through(ending, lark.string(option, ending))} {rest_of_tag}"
            for option in options
            if not option or is_bare_string(option)
        ]
        choices += (
            lark.literal(word + closing)
            for option in options
            for word in choices_of(option)
            if isinstance(word, str)
        )
        choices += [f"{values.value(schema)} {end}"] if not all(map(is_bare_string, options)) else []
        for option in options if depth < _LAID_OUT_DEPTH else ():
            if not is_scalar(option) and (children := self._children_grammar(values, option, depth + 1)):
                choices.append(f"{lark.space} {children} {end}")
        return f"{lark.literal(f'{self._open}{name}>')} ({' | '.join(choices)}) {lark.space}"

    def _children_grammar(self, values: PythonValues, schema: Json, depth: int) -> str:
        if schema.get("type") != "array":
            return self._members(values, schema, depth)
        if schema.keys() - {"type", "items", "minItems", "maxItems"} or not values.options(
            schema.get("items")
        ):
            return ""
        item = values.lark.rule(self._element(values, _ITEM, schema.get("items"), depth))
        return f"{item}{{{schema.get('minItems', 0)},{schema.get('maxItems', '')}}}"
