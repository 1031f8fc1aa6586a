"""The shape of a family's tool calls. One description is read, written and made into a grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.notations import JsonNotation, Notation, dump, load_object
from moorage.plugins.chat.replies.parser import Output
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
from moorage.plugins.chat.templates.base import Call, Json

Schemas = Mapping[str, Json]
"""The tools' parameters, by the tools' names."""

UNKNOWN_TOOL = "names no tool of this request"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class Envelope:
    """The name and the arguments in one object: `{"name": "weather", "arguments": {...}}`."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    literals: tuple[str, ...] = ()

    def starts(self, tools: Schemas) -> tuple[str, ...]:
        return ("{",)

    def read(self, stream: Stream, tools: Schemas, end: str) -> Step[Call]:
        fields = load_object((yield from stream.bracketed()))
        name = fields.get(self.name_key)
        if not isinstance(name, str) or name not in tools:
            raise MalformedError(UNKNOWN_TOOL)
        key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
        if key is None and fields.keys() - {self.name_key, "type", "id"}:
            raise MalformedError(f'has no "{self.arguments_key}"')
        arguments = fields.get(key or "") or {}
        return Call(name, load_object(arguments if isinstance(arguments, str) else dump(arguments)))

    def write(self, call: Call) -> str:
        return dump({self.name_key: call.name, self.arguments_key: call.arguments})

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        opening = f'{{"{self.name_key}": {dump(name)}, "{self.arguments_key}": '
        return f'{lark.literal(opening)} {lark.json(schema, spaced=True)} "}}"'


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

    def read(self, stream: Stream, tools: Schemas, end: str) -> Step[Call]:
        name = yield from stream.accept(*tools)
        follows = [*atoms(self.middle)[:1], *atoms(self.before_id), "{", "(", "<"]
        if name is None or not (yield from stream.peek(*follows)):
            raise MalformedError(UNKNOWN_TOOL)
        if self.before_id and (yield from stream.accept(self.before_id)):
            yield from stream.until(self.middle)
        else:
            yield from stream.skip(self.middle)
        return Call(name, (yield from self.notation.read(stream, tools[name], end)))

    def write(self, call: Call) -> str:
        label = self.before_id and self.before_id + call.id.rpartition(":")[2]
        return call.name + label + self.middle + self.notation.write(call.arguments)

    def grammar(self, lark: Lark, name: str, schema: Json) -> str:
        if self.before_id:
            head = f"{lark.literal(name + self.before_id)} /{self.id_pattern}/ {lark.literal(self.middle)}"
        else:
            head = lark.literal(name + self.middle)
        return f"{head} {self.notation.grammar(lark, schema)}"


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are written `opening before BODY after (separator before BODY after)... closing`.

    That exact text is what a grammar enforces. Reading forgives other spacing and a missing tag.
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
            output.call((yield from self.body.read(stream, tools, next(iter(atoms(self.after)), ""))))
            yield from stream.skip(self.after + self.separator)
            more = yield from stream.peek(*starts)
            if not more:
                yield from stream.skip(self.closing)
            stream.take()
            if not more:
                return

    def write(self, calls: Sequence[Call]) -> str:
        written = (self.before + self.body.write(call) + self.after for call in calls)
        return self.opening + self.separator.join(written) + self.closing

    def grammar(self, lark: Lark, tools: Schemas, most: int) -> str:
        """An expression for what follows the trigger: from one call up to `most`."""
        body = lark.rule(" | ".join(self.body.grammar(lark, name, schema) for name, schema in tools.items()))
        call = f"{body} {lark.literal(self.after)}"
        first = (self.opening + self.before).removeprefix(self.trigger)
        more = f"({lark.literal(self.separator + self.before)} {call}){{0,{most - 1}}}" if most > 1 else ""
        return f"{lark.literal(first)} {call} {more} {lark.literal(self.closing)}"
