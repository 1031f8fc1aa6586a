"""How a model lays out a reply: thinking first, then text and tool calls."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.values import AnswerValues
from moorage.plugins.chat.replies.calls import CallCodec, Envelope, Schemas
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Json, Turn
from moorage.sdk import ThinkingSyntax

Phase = Literal["start", "thinking", "thought", "answering"]
"""Where the prompt leaves off: the model may think, is thinking, has done so, or is into its answer."""


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a request wants of the reply."""

    phase: Phase = "start"
    tools: Schemas = field(default_factory=dict)
    """The tools that may be called."""
    must_call: bool = False
    most_calls: int | None = None
    schema: Json | None = None
    """The JSON Schema of an answer that is not a call."""
    grammar: str | None = None
    """The client's own grammar for such an answer, in Lark."""
    thinks: bool = True
    """Whether the model is known to think here. If not, a constrained answer may not begin with thinking."""

    @property
    def may_think(self) -> bool:
        return self.phase in ("start", "thinking")

    @property
    def has_format(self) -> bool:
        return self.schema is not None or self.grammar is not None

    @property
    def is_free(self) -> bool:
        """Whether the answer may be any text."""
        return not (self.has_format or self.must_call)

    def formatted(self, lark: Lark) -> str:
        """An expression for an answer in the format; empty if there is none."""
        if self.schema is not None:
            return f"{lark.margin} {AnswerValues(lark, self.schema).answer()} {lark.margin}"
        return "" if self.grammar is None else lark.nested(self.grammar)


class Convention(Protocol):
    @property
    def tags(self) -> ThinkingSyntax | None: ...

    @property
    def literals(self) -> tuple[str, ...]:
        """The fixed text that `read` looks for. With none, the reply needs no parser."""
        ...

    def lead_in(self, prompt: str, prefill: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        """What to add to `prompt` so that the model continues `prefill`, and the phase that it is then in."""
        ...

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]: ...

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        """An expression for the whole reply."""
        ...


@dataclass(frozen=True)
class TagConvention:
    """Thinking and calls are set off from the text by tags. Nearly every family does it so."""

    tags: ThinkingSyntax | None
    codec: CallCodec | None

    @property
    def literals(self) -> tuple[str, ...]:
        thinking = (self.tags.opening, self.tags.closing, *self.tags.wrappers) if self.tags else ()
        return *thinking, *(self.codec.literals if self.codec else ())

    def lead_in(self, prompt: str, prefill: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        if self.tags is None or prompt.rstrip().endswith(self.tags.closing):
            return prefill.content, "answering"
        opened = prompt.rstrip().endswith(self.tags.opening)
        thought = ("" if opened else self.tags.opening + "\n") + prefill.thinking
        if (typed := prefill.content.lstrip()).startswith(
            self.tags.opening
        ):  # the client wrote the tags itself
            phase: Phase = "answering" if self.tags.closing in typed else "thinking"
            return typed.removeprefix(self.tags.opening if opened else ""), phase
        if skip_thinking or (prefill.content and (opened or prefill.thinking)):
            return f"{thought}\n{self.tags.closing}\n\n{prefill.content}", "answering"
        if prefill.content:
            return prefill.content, "answering"
        return (thought, "thinking") if opened or prefill.thinking else ("", "start")

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        if self.tags and expected.may_think:
            yield from _read_thinking(self.tags, expected.phase, stream, output)
        codec = self.codec if expected.tools else None
        if codec and (not expected.is_free or not codec.trigger):
            # Calls can only come first. A tag that comes later is in a JSON string.
            if (yield from _starts_with(stream, codec.trigger or "{", unfinished=not expected.is_free)):
                yield from _read_calls(codec, expected, stream, output)
            codec = None
        wrappers = self.tags.wrappers if self.tags and not expected.has_format else ()
        triggers = [*filter(None, (codec.trigger, codec.syntax.shortcut))] if codec else []
        while found := (yield from relay(stream, output.text, *triggers, *wrappers)):
            if codec and found in triggers:
                yield from _read_calls(codec, expected, stream, output)
            else:
                yield from stream.accept(found)
                stream.take()

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        answer = lark.rule(self._answer(expected, lark))
        if self.tags is None or not expected.may_think:
            return answer
        thought = f"{lark.passages()} {lark.text_through(self.tags.closing)}"
        # JSON, calls and free text have room for white space of their own.
        thought += f" {lark.margin} {answer}" if expected.grammar else f" {answer}"
        if expected.is_free:
            thought += f" | {lark.text()}"
        if expected.phase == "thinking":
            return thought
        if expected.thinks or expected.is_free:
            return f"{answer} | {lark.opening_with(self.tags.opening)} ({thought})"
        return answer

    def _answer(self, expected: Expectation, lark: Lark) -> str:
        codec, value = self.codec, expected.formatted(lark)
        if codec is None or not expected.tools:
            return value or lark.text(without=codec.trigger if codec else "")
        if (
            expected.schema
            and not (expected.must_call or codec.trigger)
            and isinstance(body := codec.body, Envelope)
        ):
            # Both begin with a brace, and only the compiler of schemas can keep the two open at once.
            schemas = [expected.schema, *(body.schema(*tool) for tool in expected.tools.items())]
            return f"{lark.margin} ({' | '.join(map(lark.json, schemas))}) {lark.margin}"
        calls = codec.grammar(lark, expected.tools, expected.most_calls, amid_text=expected.is_free)
        if not expected.is_free:
            calls = f"{lark.margin} {calls}"
            return calls if expected.must_call else f"{value} | {calls}"
        if expected.most_calls is None and codec.trigger:
            return f"({lark.passages()} {calls})* {lark.text()}"
        return f"{lark.text()} | {lark.passages()} {calls}"


def _starts_with(stream: Stream, marker: str, *, unfinished: bool = False) -> Step[bool]:
    """Whether `marker` comes next, or else its `unfinished` start. If not, white space is left unread."""
    if (yield from stream.peek(marker)) or (unfinished and stream.ends_within(marker)):
        return True
    stream.at = 0
    return False


def _read_thinking(tags: ThinkingSyntax, phase: Phase, stream: Stream, output: Output) -> Step[None]:
    """Only the start of a reply can be thinking: later on, the model is talking about the tag."""
    if (yield from _starts_with(stream, tags.opening)):
        yield from stream.accept(tags.opening)
        stream.take()
    elif phase == "start":
        return
    yield from relay(stream, output.thinking, tags.closing)
    yield from stream.accept(tags.closing)
    stream.take()


def _read_calls(codec: CallCodec, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
    try:
        yield from codec.read(stream, output, expected.tools)
    except MalformedError as error:
        text = stream.take()
        if codec.trigger or expected.must_call or ('"name"' in text and '"parameters"' in text):
            output.broken_call(text, error)
        else:  # an answer that happens to be JSON
            output.text(text)
