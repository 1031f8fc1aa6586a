"""How a model lays out a reply: thinking first, then text and tool calls."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.values import AnswerValues
from moorage.plugins.chat.replies.calls import CallSyntax, Envelope, Schemas
from moorage.plugins.chat.replies.families import ThinkingTags
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Json, Turn

Phase = Literal["start", "thinking", "thought", "answering"]
"""Where the prompt leaves off: the model may think, is thinking, has done so, or is into its answer."""


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a request wants of the reply."""

    phase: Phase = "start"
    tools: Schemas = field(default_factory=dict)
    """Those that may be called."""
    must_call: bool = False
    most_calls: int | None = None
    schema: Json | None = None
    """For the answer, where that is not a call."""
    grammar: str | None = None
    """For the same, in Lark."""
    thinks: bool = True
    """Whether the model is known to think here. If not, a bound answer leaves it no room to."""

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
    def tags(self) -> ThinkingTags | None: ...

    @property
    def literals(self) -> tuple[str, ...]:
        """The fixed text that `read` looks for. With none, the reply needs no reading."""
        ...

    def lead_in(self, prompt: str, begun: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        """What to add to `prompt` so that the model goes on from `begun`, and where that leaves it."""
        ...

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]: ...

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        """An expression for the whole reply."""
        ...


@dataclass(frozen=True)
class TagConvention:
    """Thinking and calls are set off from the text by tags. Nearly every family does it so."""

    tags: ThinkingTags | None
    syntax: CallSyntax | None

    @property
    def literals(self) -> tuple[str, ...]:
        thinking = (self.tags.opening, self.tags.closing, *self.tags.wrappers) if self.tags else ()
        return *thinking, *(self.syntax.literals if self.syntax else ())

    def lead_in(self, prompt: str, begun: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        if self.tags is None or prompt.rstrip().endswith(self.tags.closing):
            return begun.content, "answering"
        opened = prompt.rstrip().endswith(self.tags.opening)
        thought = ("" if opened else self.tags.opening + "\n") + begun.thinking
        if (typed := begun.content.lstrip()).startswith(
            self.tags.opening
        ):  # the client wrote the tags itself
            phase: Phase = "answering" if self.tags.closing in typed else "thinking"
            return typed.removeprefix(self.tags.opening if opened else ""), phase
        if skip_thinking or (begun.content and (opened or begun.thinking)):
            return f"{thought}\n{self.tags.closing}\n\n{begun.content}", "answering"
        if begun.content:
            return begun.content, "answering"
        return (thought, "thinking") if opened or begun.thinking else ("", "start")

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        if self.tags and expected.may_think:
            yield from _read_thinking(self.tags, expected.phase, stream, output)
        syntax = self.syntax if expected.tools else None
        if syntax and (not expected.is_free or not syntax.trigger):
            # Calls can only come first. A tag that comes later is in a JSON string.
            if (yield from _glance(stream, syntax.trigger or "{", unfinished=not expected.is_free)):
                yield from _read_calls(syntax, expected, stream, output)
            syntax = None
        wrappers = self.tags.wrappers if self.tags and not expected.has_format else ()
        triggers = [*filter(None, (syntax.trigger, syntax.shortcut))] if syntax else []
        while found := (yield from relay(stream, output.text, *triggers, *wrappers)):
            if syntax and found in triggers:
                yield from _read_calls(syntax, expected, stream, output)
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
        syntax, value = self.syntax, expected.formatted(lark)
        if syntax is None or not expected.tools:
            return value or lark.text(without=syntax.trigger if syntax else "")
        if (
            expected.schema
            and not (expected.must_call or syntax.trigger)
            and isinstance(body := syntax.body, Envelope)
        ):
            # Both begin with a brace, and only the compiler of schemas can keep the two open at once.
            schemas = [expected.schema, *(body.schema(*tool) for tool in expected.tools.items())]
            return f"{lark.margin} ({' | '.join(map(lark.json, schemas))}) {lark.margin}"
        calls = syntax.grammar(lark, expected.tools, expected.most_calls, amid_text=expected.is_free)
        if not expected.is_free:
            calls = f"{lark.margin} {calls}"
            return calls if expected.must_call else f"{value} | {calls}"
        if expected.most_calls is None and syntax.trigger:
            return f"({lark.passages()} {calls})* {lark.text()}"
        return f"{lark.text()} | {lark.passages()} {calls}"


def _glance(stream: Stream, marker: str, *, unfinished: bool = False) -> Step[bool]:
    """Whether `marker` comes next, or else its `unfinished` start. If not, white space is left unread."""
    if (yield from stream.peek(marker)) or (unfinished and stream.ends_within(marker)):
        return True
    stream.at = 0
    return False


def _read_thinking(tags: ThinkingTags, phase: Phase, stream: Stream, output: Output) -> Step[None]:
    """Only the start of a reply can be thinking: later on, the model is talking about the tag."""
    if (yield from _glance(stream, tags.opening)):
        yield from stream.accept(tags.opening)
        stream.take()
    elif phase == "start":
        return
    yield from relay(stream, output.thinking, tags.closing)
    yield from stream.accept(tags.closing)
    stream.take()


def _read_calls(syntax: CallSyntax, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
    try:
        yield from syntax.read(stream, output, expected.tools)
    except MalformedError as error:
        text = stream.take()
        if syntax.trigger or expected.must_call or ('"name"' in text and '"parameters"' in text):
            output.broken_call(text, error)
        else:  # an answer that happens to be JSON
            output.text(text)
