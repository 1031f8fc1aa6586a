"""Parses and writes tool calls, and builds their grammar, from a `CallSyntax`."""

from collections.abc import Mapping, Sequence
from typing import Any

from moorage.plugins.chat.grammars.lark import Lark, quote
from moorage.plugins.chat.grammars.schemas import DEFINITIONS
from moorage.plugins.chat.grammars.values import JsonValues
from moorage.plugins.chat.replies.elements import ElementNotation
from moorage.plugins.chat.replies.notations import (
    BareKeysNotation,
    JsonNotation,
    Notation,
    PythonNotation,
    copy_bracketed,
    copy_string,
    dump,
    load_object,
)
from moorage.plugins.chat.replies.parser import Output
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
from moorage.plugins.chat.replies.tagged import TaggedNotation
from moorage.plugins.chat.templates.base import Call, Json
from moorage.sdk import BracketedArguments, CallSyntax, ElementArguments, JsonEnvelope, TaggedArguments

Schemas = Mapping[str, Json]
"""The tools' parameters, by the tools' names."""

UNKNOWN_TOOL = "names no tool of this request"
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_METADATA_KEYS = ("type", "id", "tool_call_id")


class Envelope:
    """The name and the arguments in one object: `{"name": "weather", "arguments": {...}}`."""

    literals: tuple[str, ...] = ()

    def __init__(self, envelope: JsonEnvelope) -> None:
        self.name_key, self.arguments_key = envelope.name_key, envelope.arguments_key
        self._argument_keys = tuple(dict.fromkeys((self.arguments_key, *ARGUMENT_KEYS)))

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return ("{",)

    def read(self, stream: Stream, output: Output, tools: Schemas, end: str) -> Step[None]:
        yield from self.read_members(stream, output, tools)

    def read_members(self, stream: Stream, output: Output, tools: Schemas) -> Step[set[str]]:
        """Read a call, and return its keys.

        Arguments that follow the name are passed on as they come. Any others wait for the object's end.
        """
        if not (yield from stream.accept("{")):
            raise stream.fault("has no arguments")
        fields: Json = {}
        called: set[str] = set()
        while (yield from stream.peek('"')):
            key = str((yield from _read_value(stream)))
            yield from stream.skip(":")
            name = fields.get(self.name_key)
            if (
                key in self._argument_keys
                and not called
                and name in tuple(tools)
                and (yield from stream.peek("{"))
            ):
                output.begin_call(str(name))
                yield from copy_bracketed(stream, output.arguments)
                output.end_call()
                called = {key}
            else:
                fields[key] = yield from _read_value(stream)
            yield from stream.skip(",")
        closed = yield from stream.accept("}")
        if not called:
            if not closed:
                raise stream.fault("is not valid JSON")
            self._call(fields, output, tools)
        return called | fields.keys()

    def _call(self, fields: Json, output: Output, tools: Schemas) -> None:
        if (name := fields.get(self.name_key)) not in tuple(tools):
            raise MalformedError(UNKNOWN_TOOL)
        key = next((key for key in self._argument_keys if key in fields), None)
        if key is None and fields.keys() - {self.name_key, *_METADATA_KEYS}:
            raise MalformedError(f'has no "{self.arguments_key}"')
        arguments = fields.get(key or "") or {}
        text = dump(load_object(arguments if isinstance(arguments, str) else dump(arguments)))
        output.begin_call(str(name))
        output.arguments(text)
        output.end_call()

    def write(self, call: Call) -> str:
        return dump({self.name_key: call.name, self.arguments_key: call.arguments})

    def schema(self, name: str, arguments: Json) -> Json:
        """The JSON Schema of a whole call."""
        properties = {self.name_key: {"const": name}, self.arguments_key: arguments}
        plain = {"type": "object", "properties": properties, "required": [*properties]}
        return (
            plain | {"additionalProperties": False} | {k: arguments[k] for k in DEFINITIONS if k in arguments}
        )

    def head(self, lark: Lark, name: str) -> str:
        """A terminal for all that comes before the arguments."""
        space, keys = lark.space, " | ".join(quote(dump(key)) for key in self._argument_keys)
        named = f'{quote(dump(self.name_key))} {space} ":" {space} {quote(dump(name))}'
        metadata = f'({_metadata(lark)} "," {space})?'
        return f'{space} "{{" {space} {metadata} {named} {space} "," {space} ({keys}) {space} ":"'

    def rest(self, lark: Lark, schema: Json) -> str:
        space, arguments = lark.space, JsonValues(lark, schema).arguments()
        return f'{space} {arguments} {space} ("," {space} {_metadata(lark)})? "}}" {space}'

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        return f"{lark.terminal(self.head(lark, name))} {self.rest(lark, schema)}"


ENVELOPE = Envelope(JsonEnvelope())


class Keyed:
    """The name is an object's only key: `{"weather": {...}}`."""

    literals: tuple[str, ...] = ()

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return ("{",)

    def read(self, stream: Stream, output: Output, tools: Schemas, end: str) -> Step[None]:
        names = {dump(name): name for name in tools}
        if not ((yield from stream.accept("{")) and (key := (yield from stream.accept(*names)))):
            raise stream.fault(UNKNOWN_TOOL, *names)
        yield from stream.skip(":")
        output.begin_call(names[key])
        yield from copy_bracketed(stream, output.arguments)
        output.end_call()
        yield from stream.skip("}")

    def write(self, call: Call) -> str:
        return dump({call.name: call.arguments})

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        parts = '"{"', quote(dump(name)), '":"', JsonValues(lark, schema).arguments(), '"}"'
        return f" {lark.space} ".join(("", *parts, ""))


def _metadata(lark: Lark) -> str:
    """An extra member that some families add to a call, such as its id. The parser ignores it."""
    keys = " | ".join(quote(dump(key)) for key in _METADATA_KEYS)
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


class Named:
    """The name, some fixed text, then the arguments."""

    def __init__(self, syntax: CallSyntax, notation: Notation) -> None:
        self.after_name, self.id_pattern = syntax.after_name, syntax.id_pattern
        self.before_id, self.after_id = syntax.before_id, syntax.after_id
        self.notation = notation
        self.literals = self.after_name, self.before_id, *notation.literals, self.after_id

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return tuple(tools)

    def read(self, stream: Stream, output: Output, tools: Schemas, end: str) -> Step[None]:
        if (yield from stream.peek("{")):  # many families fall back on the commonest syntax
            yield from ENVELOPE.read(stream, output, tools, end)
            return
        if self.after_id:
            yield from stream.until(self.after_id)
        name = yield from stream.accept(*tools)
        follows = [*(tag for text in (*self.literals, end) for tag in atoms(text)[:1]), "{", "(", "<"]
        if name is None or not (yield from stream.peek(*follows)):
            raise stream.fault(
                UNKNOWN_TOOL, *(follows if name else tools), *(one.removeprefix(name or "") for one in tools)
            )
        if self.before_id and (yield from stream.accept(self.before_id)):
            yield from stream.until(self.after_name)
        elif self.before_id and stream.ends_within(self.before_id):
            raise stream.fault("has no arguments", self.before_id)
        else:
            yield from stream.skip(self.after_name)
        output.begin_call(name)
        yield from self.notation.read(stream, tools[name], end, output.arguments)
        output.end_call()

    def write(self, call: Call) -> str:
        call_id = self.before_id and self.before_id + call.id.rpartition(":")[2]
        first = self.after_id and call.id + self.after_id
        return first + call.name + call_id + self.after_name + self.notation.write(call.arguments)

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        call_id = self.before_id and f"{lark.literal(self.before_id)} /{self.id_pattern}/"
        arguments = self.notation.grammar(lark, schema)
        first = self.after_id and f"/{self.id_pattern}/ {lark.literal(self.after_id)}"
        after_name = (
            f"{lark.literal(self.after_name)} {lark.space}" if call_id else lark.spaced(self.after_name)
        )
        return f"{first} {lark.literal(name)} {call_id} {after_name} {arguments}"


def _body(syntax: CallSyntax) -> Envelope | Keyed | Named:
    match arguments := syntax.arguments:
        case JsonEnvelope():
            return Envelope(arguments) if arguments.name_key else Keyed()
        case ElementArguments():
            return Named(syntax, ElementNotation(arguments))
        case TaggedArguments():
            return Named(syntax, TaggedNotation(arguments))
        case BracketedArguments(notation="bare_keys"):
            return Named(syntax, BareKeysNotation(arguments.quote))
        case BracketedArguments(notation="python"):
            return Named(syntax, PythonNotation())
    return Named(syntax, JsonNotation())


class CallCodec:
    """The grammar enforces the syntax's text, in any spacing. The parser also tolerates a missing tag."""

    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        self.body = _body(syntax)
        self.trigger = next(iter(atoms(syntax.opening + syntax.before)), "")
        """The tag that announces calls. Without one, calls are recognised only at the start of a reply."""
        self.triggers = tuple(filter(None, (self.trigger, syntax.shortcut)))
        framing = syntax.opening, syntax.before, syntax.after, syntax.separator, syntax.closing
        self.literals = *framing, syntax.shortcut, *self.body.literals

    def read(self, stream: Stream, output: Output, tools: Schemas) -> Step[None]:
        """Read a run of calls. After a `MalformedError`, the stream still holds the call at fault."""
        syntax = self.syntax
        starts = atoms(syntax.before)[:1] or self.body.starts(tools)
        yield from stream.skip(syntax.opening)
        while True:
            if not (syntax.shortcut and (yield from stream.accept(syntax.shortcut))):
                yield from stream.skip(syntax.before)
            yield from self.body.read(stream, output, tools, next(iter(atoms(syntax.after)), ""))
            yield from stream.skip(syntax.after + syntax.separator)
            more = yield from stream.peek(*starts)
            if not more:
                yield from stream.skip(syntax.closing or syntax.after)  # some models write `after` twice
                if stream.ends_within(*starts):  # the reply ended within the first tag of the next call
                    stream.at = len(stream.text)
            stream.take()
            if not more:
                return

    @property
    def has_tag(self) -> bool:
        """If not, the trigger is a word, such as `Action:`, which also occurs in prose."""
        return self.trigger.startswith(("<", "[", "]"))

    def begins(self, stream: Stream, tools: Schemas) -> Step[bool]:
        """Whether the trigger that comes next goes on as a call does. Nothing is read."""
        start = stream.at
        yield from stream.skip(self.syntax.opening + self.syntax.before)
        found = yield from stream.peek(*self.body.starts(tools))
        stream.at = start
        return found is not None

    def write(self, calls: Sequence[Call]) -> str:
        syntax = self.syntax
        written = (syntax.before + self.body.write(call) + syntax.after for call in calls)
        return syntax.opening + syntax.separator.join(written) + syntax.closing

    def grammar(
        self, lark: Lark, tools: Schemas, most: int | None, *, amid_text: bool, amid_thinking: bool = False
    ) -> str:
        """An expression for one call up to `most`. With `amid_text`, free text may come before them.

        With `amid_thinking` too, that text may mention the trigger. The expression is then empty if
        nothing tells a mention from a call.
        """
        syntax = self.syntax
        body = lark.rule(" | ".join(self.body.grammar(lark, name, schema) for name, schema in tools.items()))
        after = lark.spaced(syntax.after)
        repeat = "*" if most is None else f"{{0,{most - 1}}}"
        more = (
            "" if most == 1 else f"({lark.spaced(syntax.separator + syntax.before)} {body} {after}){repeat}"
        )
        rest = f"{after} {more} {lark.spaced(syntax.closing)}"
        start = (syntax.opening + syntax.before).lstrip()
        if not amid_text:
            return f"{lark.spaced(start)} {body} {rest}"
        if not self.trigger and isinstance(self.body, Envelope):  # any other JSON is an answer
            firsts = (
                f"{lark.trigger(self.body.head(lark, name))} {self.body.rest(lark, schema)}"
                for name, schema in tools.items()
            )
            return f"({' | '.join(firsts)}) {rest}"
        if amid_thinking and not lark.has_control(self.trigger):
            return "" if start == self.trigger else f"{lark.text_through(start, exact=True)} {body} {rest}"
        marker = self.trigger if self.has_tag else syntax.opening.strip() or start.strip()
        starts = [
            f"{lark.text_through(marker)} {lark.space} {lark.spaced(start.removeprefix(marker).lstrip())}"
        ]
        starts += [lark.text_through(syntax.shortcut)] if syntax.shortcut else []
        return f"({' | '.join(starts)}) {body} {rest}"
