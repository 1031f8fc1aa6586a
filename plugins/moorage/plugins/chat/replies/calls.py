"""The shape of a family's tool calls. One description is read, written and made into a grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moorage.plugins.chat.grammars.lark import Lark, quote
from moorage.plugins.chat.grammars.schemas import DEFINITIONS
from moorage.plugins.chat.grammars.values import JsonValues
from moorage.plugins.chat.replies.notations import (
    JsonNotation,
    Notation,
    copy_bracketed,
    copy_string,
    dump,
    load_object,
)
from moorage.plugins.chat.replies.parser import Output
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
from moorage.plugins.chat.templates.base import Call, Json

Schemas = Mapping[str, Json]
"""The tools' parameters, by the tools' names."""

UNKNOWN_TOOL = "names no tool of this request"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABEL_KEYS = ("type", "id", "tool_call_id")


@dataclass(frozen=True)
class Envelope:
    """The name and the arguments in one object: `{"name": "weather", "arguments": {...}}`."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    literals: tuple[str, ...] = ()

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return ("{",)

    def read(self, stream: Stream, output: Output, tools: Schemas, end: str) -> Step[None]:
        """Arguments that follow the name are passed on as they come. Any others wait for the object's end."""
        if not (yield from stream.accept("{")):
            raise stream.fault("has no arguments")
        fields: Json = {}
        called = False
        while (yield from stream.peek('"')):
            key = str((yield from _read_value(stream)))
            yield from stream.skip(":")
            name = fields.get(self.name_key)
            if (
                key in _ARGUMENT_KEYS
                and not called
                and name in tuple(tools)
                and (yield from stream.peek("{"))
            ):
                output.begin_call(str(name))
                yield from copy_bracketed(stream, output.arguments)
                output.end_call()
                called = True
            else:
                fields[key] = yield from _read_value(stream)
            yield from stream.skip(",")
        closed = yield from stream.accept("}")
        if not called:
            if not closed:
                raise stream.fault("is not valid JSON")
            self._call(fields, output, tools)

    def _call(self, fields: Json, output: Output, tools: Schemas) -> None:
        if (name := fields.get(self.name_key)) not in tuple(tools):
            raise MalformedError(UNKNOWN_TOOL)
        key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
        if key is None and fields.keys() - {self.name_key, *_LABEL_KEYS}:
            raise MalformedError(f'has no "{self.arguments_key}"')
        arguments = fields.get(key or "") or {}
        text = dump(load_object(arguments if isinstance(arguments, str) else dump(arguments)))
        output.begin_call(str(name))
        output.arguments(text)
        output.end_call()

    def write(self, call: Call) -> str:
        return dump({self.name_key: call.name, self.arguments_key: call.arguments})

    def schema(self, name: str, arguments: Json) -> Json:
        """For a whole call."""
        properties = {self.name_key: {"const": name}, self.arguments_key: arguments}
        plain = {"type": "object", "properties": properties, "required": [*properties]}
        return (
            plain | {"additionalProperties": False} | {k: arguments[k] for k in DEFINITIONS if k in arguments}
        )

    def head(self, lark: Lark, name: str) -> str:
        """A terminal for all that comes before the arguments."""
        space, keys = lark.space, " | ".join(quote(dump(key)) for key in _ARGUMENT_KEYS)
        named = f'{quote(dump(self.name_key))} {space} ":" {space} {quote(dump(name))}'
        label = f'({_label(lark)} "," {space})?'
        return f'{space} "{{" {space} {label} {named} {space} "," {space} ({keys}) {space} ":"'

    def rest(self, lark: Lark, schema: Json) -> str:
        space, arguments = lark.space, JsonValues(lark, schema).arguments()
        return f'{space} {arguments} {space} ("," {space} {_label(lark)})? "}}" {space}'

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        return f"{lark.terminal(self.head(lark, name))} {self.rest(lark, schema)}"


def _label(lark: Lark) -> str:
    """A member that some families add to a call, and that says nothing of it."""
    keys = " | ".join(quote(dump(key)) for key in _LABEL_KEYS)
    return lark.terminal(f'({keys}) {lark.space} ":" {lark.space} /"[A-Za-z0-9_-]{{1,40}}"/ {lark.space}')


def _read_value(stream: Stream) -> Step[Any]:
    pieces: list[str] = []
    if (yield from stream.accept('"')):
        yield from copy_string(stream, pieces.append, '"')
    elif (yield from stream.peek("{", "[")):
        yield from copy_bracketed(stream, pieces.append)
    else:
        yield from stream.copy_until(pieces.append, ",", "}")
        stream.at -= 1
    return load_object(f'{{"value": {"".join(pieces)}}}')["value"]


@dataclass(frozen=True)
class Named:
    """The name, some fixed text, then the arguments."""

    middle: str = ""
    notation: Notation = JsonNotation()  # noqa: RUF009 (it has no state)
    before_id: str = ""
    """Comes after the name, in a family whose models number their own calls."""
    id_pattern: str = "[0-9]{1,4}"

    @property
    def literals(self) -> tuple[str, ...]:
        return self.middle, self.before_id, *self.notation.literals

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return tuple(tools)

    def read(self, stream: Stream, output: Output, tools: Schemas, end: str) -> Step[None]:
        name = yield from stream.accept(*tools)
        follows = [*atoms(self.middle)[:1], *atoms(self.before_id), "{", "(", "<"]
        if name is None or not (yield from stream.peek(*follows)):
            raise stream.fault(
                UNKNOWN_TOOL, *(follows if name else tools), *(one.removeprefix(name or "") for one in tools)
            )
        if self.before_id and (yield from stream.accept(self.before_id)):
            yield from stream.until(self.middle)
        else:
            yield from stream.skip(self.middle)
        output.begin_call(name)
        yield from self.notation.read(stream, tools[name], end, output.arguments)
        output.end_call()

    def write(self, call: Call) -> str:
        label = self.before_id and self.before_id + call.id.rpartition(":")[2]
        return call.name + label + self.middle + self.notation.write(call.arguments)

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        label = self.before_id and f"{lark.literal(self.before_id)} /{self.id_pattern}/"
        return (
            f"{lark.literal(name)} {label} {lark.spaced(self.middle)} {self.notation.grammar(lark, schema)}"
        )


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are written `opening before BODY after (separator before BODY after)... closing`.

    A grammar enforces that text, in any spacing. Reading also forgives a missing tag.
    """

    family: str
    body: Envelope | Named = Envelope()
    opening: str = ""
    before: str = ""
    after: str = ""
    separator: str = ""
    closing: str = ""
    shortcut: str = ""
    """A later tag, with which the family's models are known to begin a call at times."""
    id_format: str = "call{number:05}"
    """For the calls in a conversation's history. Mistral's templates insist on nine letters or digits."""

    @property
    def trigger(self) -> str:
        """The tag that announces calls. With none, a reply is calls if it begins like one."""
        return next(iter(atoms(self.opening + self.before)), "")

    @property
    def literals(self) -> tuple[str, ...]:
        return self.opening, self.before, self.after, self.separator, self.closing, *self.body.literals

    def read(self, stream: Stream, output: Output, tools: Schemas) -> Step[None]:
        """Read a run of calls. After a `MalformedError`, the stream still holds the call at fault."""
        starts = atoms(self.before)[:1] or self.body.starts(tools)
        yield from stream.skip(self.opening)
        while True:
            yield from stream.skip(self.before)
            yield from self.body.read(stream, output, tools, next(iter(atoms(self.after)), ""))
            yield from stream.skip(self.after + self.separator)
            more = yield from stream.peek(*starts)
            if not more:
                yield from stream.skip(self.closing)
                if stream.ends_within(*starts):  # the next call, cut before it said anything
                    stream.at = len(stream.text)
            stream.take()
            if not more:
                return

    def write(self, calls: Sequence[Call]) -> str:
        written = (self.before + self.body.write(call) + self.after for call in calls)
        return self.opening + self.separator.join(written) + self.closing

    def grammar(self, lark: Lark, tools: Schemas, most: int | None, *, amid_text: bool) -> str:
        """An expression for one call up to `most`. With `amid_text`, free text may come before them."""
        body = lark.rule(" | ".join(self.body.grammar(lark, name, schema) for name, schema in tools.items()))
        after = lark.spaced(self.after)
        repeat = "*" if most is None else f"{{0,{most - 1}}}"
        more = "" if most == 1 else f"({lark.spaced(self.separator + self.before)} {body} {after}){repeat}"
        rest = f"{after} {more} {lark.spaced(self.closing)}"
        start = self.opening + self.before
        if not amid_text:
            return f"{lark.spaced(start)} {body} {rest}"
        if not self.trigger and isinstance(self.body, Envelope):  # any other JSON is an answer
            firsts = (
                f"{lark.trigger(self.body.head(lark, name))} {self.body.rest(lark, schema)}"
                for name, schema in tools.items()
            )
            return f"({' | '.join(firsts)}) {rest}"
        # A trigger that is a word, such as `Action:`, also occurs in prose.
        marker = self.trigger if self.trigger[0] in "<[" else self.opening
        starts = [
            f"{lark.text_through(marker)} {lark.space} {lark.spaced(start.removeprefix(marker).lstrip())}"
        ]
        starts += [lark.text_through(self.shortcut)] if self.shortcut else []
        return f"({' | '.join(starts)}) {body} {rest}"
