"""Calls that a model writes where its syntax has none, so that no grammar may have held them."""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress

from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.values import JsonValues
from moorage.plugins.chat.replies.calls import ARGUMENT_KEYS, ENVELOPE, CallCodec, Schemas
from moorage.plugins.chat.replies.notations import dump
from moorage.plugins.chat.replies.parser import Output
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import BracketedArguments, Piece, Text, Thinking, ToolArguments, ToolCallStarted, Warned

_FENCE = "```"
_ARGUMENT_KEYS = tuple(map(dump, ARGUMENT_KEYS))


def read_bare_calls(stream: Stream, output: Output, tools: Schemas, codec: CallCodec | None) -> Step[bool]:
    """Whether all the rest of the reply is calls of `tools` that lack their tags.

    They may be in the family's brackets, or be JSON, perhaps in a list or a code block.
    """
    with suppress(MalformedError):
        if codec and (yield from _lacks_trigger(codec, stream, tools)):
            while not stream.ended:
                yield
            copy = Stream()  # the codec takes what it reads
            copy.text, copy.ended, stream.at = stream.text, True, len(stream.text)
            yield from codec.read(copy, output, tools)
            return not copy.text.strip()
        yield from stream.accept(_FENCE + "json", _FENCE)
        yield from stream.accept("[")
        while (yield from _begins_call(stream, tools)):
            keys = yield from ENVELOPE.read_members(stream, output, tools)
            if keys.isdisjoint(ARGUMENT_KEYS) or "description" in keys:  # it names or defines the tool
                return False
            yield from stream.skip(f", ] {_FENCE}")
            if not (yield from stream.peek("{")) and stream.ends_within(""):
                return True
    return False


def _lacks_trigger(codec: CallCodec, stream: Stream, tools: Schemas) -> Step[bool]:
    """Whether a call in brackets comes next, without the tag that should announce it."""
    if not isinstance(codec.syntax.arguments, BracketedArguments) or (
        yield from stream.peek(*codec.triggers)
    ):
        return False
    return (yield from codec.begins(stream, tools))


def _begins_call(stream: Stream, tools: Schemas) -> Step[bool]:
    """It gives up early, so that an answer in JSON still streams."""
    start = stream.at
    key = (yield from stream.accept("{")) and (yield from stream.accept('"name"', *_ARGUMENT_KEYS))
    if key == '"name"':
        key = (yield from stream.accept(":")) and (yield from stream.peek(*map(dump, tools)))
    stream.at = start
    return key is not None


def adopt(
    events: Iterable[Piece | Warned], output: Output, tools: Schemas, strict: Container[str], most: int | None
) -> bool:
    """Pass on `events`, whose calls are whole. Refuse if they have no call, or one that breaks a promise."""
    steps: list[tuple[Callable[..., None], tuple[str, ...]]] = []
    name, calls = "", 0
    for event in events:
        match event:
            case ToolCallStarted():
                name, calls = event.name, calls + 1
            case ToolArguments(text=arguments) if calls <= (most or calls):
                if name in strict and not _satisfies(arguments, tools[name]):
                    return False
                steps.append((output.whole_call, (name, arguments)))
            case Text(text) | Thinking(text):
                steps.append((output.text if isinstance(event, Text) else output.thinking, (text,)))
            case Warned():
                steps.append((output.warn, (event.code, event.message)))
    for step, values in steps if calls else ():
        step(*values)
    return bool(calls)


def _satisfies(arguments: str, schema: Json) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    lark = Lark(Controls({}))
    matcher = LLMatcher(LLTokenizer("byte"), lark.finish(JsonValues(lark, schema).arguments()), log_level=0)
    return matcher.consume_tokens(list(arguments.encode())) and matcher.is_accepting()
