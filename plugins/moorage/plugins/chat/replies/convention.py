"""How a model lays out a reply: thinking first, then text and tool calls."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Protocol

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.values import AnswerValues
from moorage.plugins.chat.replies.calls import CallCodec, Envelope, Schemas
from moorage.plugins.chat.replies.parser import Output, Parser, relay
from moorage.plugins.chat.replies.strays import adopt, read_bare_calls
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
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
    strict: tuple[str, ...] = ()
    """The tools whose calls are promised to be valid."""
    must_call: bool = False
    most_calls: int | None = None
    schema: Json | None = None
    """The JSON Schema of an answer that is not a call."""
    grammar: str | None = None
    """The client's own grammar for such an answer, in Lark."""
    thinks: bool = True
    """Whether the model is known to think here. If not, a constrained answer may not begin with thinking."""
    has_budget: bool = False
    """Whether the thinking may be closed for the model at any token."""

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
        if self.tags is None or prompt.rstrip().endswith((self.tags.closing, *self.tags.wrappers[:1])):
            return prefill.content, "answering" if prefill.content else "thought"
        opened = prompt.rstrip().endswith(self.tags.opening)
        thought = ("" if opened else self.tags.opening + "\n") + prefill.thinking
        if (typed := prefill.content.lstrip()).startswith(
            self.tags.opening
        ):  # the client wrote the tags itself
            phase: Phase = "answering" if self.tags.closing in typed else "thinking"
            return typed.removeprefix(self.tags.opening if opened else ""), phase
        if skip_thinking or (prefill.content and (opened or prefill.thinking)):
            return (
                f"{thought}\n{self.tags.closing}\n\n{prefill.content}",
                "answering" if prefill.content else "thought",
            )
        if prefill.content:
            return prefill.content, "answering"
        return (thought, "thinking") if opened or prefill.thinking else ("", "start")

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        tags, codec = self.tags, self.codec if expected.tools else None
        if tags and expected.phase != "answering":
            yield from self._read_start(tags, expected, stream, output)
        if codec and (not expected.is_free or not codec.trigger):
            # Calls can only come first. A tag that comes later is in a JSON string.
            first = codec.trigger or "{"
            if (yield from stream.peek(first)) or (not expected.is_free and stream.ends_within(first)):
                yield from _read_calls(codec, expected, stream, output)
            stream.at, codec = 0, None
        if expected.tools and expected.is_free and expected.phase != "answering":
            yield from _read_bare_calls(self.codec, expected, stream, output)
        dropped = () if expected.has_format else self._amid_text
        opening = atoms(tags.opening)[:1] if tags and tags.anywhere and dropped else ()
        triggers = codec.triggers if codec else ()
        while found := (yield from relay(stream, output.text, *triggers, *opening, *dropped)):
            if codec and found in triggers:
                yield from _read_calls(codec, expected, stream, output)
            elif tags and found in opening:
                while (yield from stream.peek(found)):  # some models write it twice
                    yield from stream.skip(tags.opening)
                yield from self._read_thinking(tags, expected, stream, output)
            else:
                yield from stream.accept(found)
                stream.take()

    @property
    def _amid_text(self) -> tuple[str, ...]:
        """The tags that are no part of an answer, wherever they come in it."""
        tags = self.tags
        return (*tags.wrappers, *(atoms(tags.opening)[0], tags.closing) * tags.anywhere) if tags else ()

    def _read_start(
        self, tags: ThinkingSyntax, expected: Expectation, stream: Stream, output: Output
    ) -> Step[None]:
        """Read the tags that come before the answer. A model may think even if it was told not to."""
        found = yield from stream.starts_with(tags.opening, tags.closing, *tags.wrappers)
        if expected.phase == "thinking" and found != tags.opening:
            yield from self._read_thinking(tags, expected, stream, output)
            found = yield from stream.starts_with(tags.opening, tags.closing, *tags.wrappers)
        while found:
            stream.at += len(found)
            stream.take()
            if found == tags.opening:
                yield from self._read_thinking(tags, expected, stream, output)
            elif found == tags.closing:
                output.thinking("")
            found = yield from stream.starts_with(tags.opening, tags.closing, *tags.wrappers)

    def _read_thinking(
        self, tags: ThinkingSyntax, expected: Expectation, stream: Stream, output: Output
    ) -> Step[None]:
        stream.take()
        codec = self.codec if expected.tools and self.codec and self.codec.has_tag else None
        ends = tags.closing, *tags.wrappers
        while found := (yield from relay(stream, output.thinking, *ends, *(codec.triggers if codec else ()))):
            if found in ends:
                yield from stream.accept(tags.closing)
                stream.take()
                return
            if codec and (yield from codec.begins(stream, expected.tools)):
                yield from self._read_calls_in_thinking(tags, expected, stream, output)
            else:
                stream.at += len(found)

    def _read_calls_in_thinking(
        self, tags: ThinkingSyntax, expected: Expectation, stream: Stream, output: Output
    ) -> Step[None]:
        """They count if the model stops with no answer. Otherwise they are a draft, and stay untaken."""
        try:
            yield from stream.until(tags.closing)
            end = stream.at - len(tags.closing)
            while (yield from stream.character()).isspace():
                stream.at += 1
            stream.at = end
        except MalformedError:  # the reply has ended
            written = stream.text.rstrip().removesuffix(tags.closing)
            answer = replace(expected, phase="answering", must_call=False, schema=None, grammar=None)
            parser = Parser(partial(self.read, answer))
            events = [*parser.feed(written), *parser.finish()]
            stream.text, stream.at = written, len(written)
            if not stream.is_cut and adopt(
                events, output, expected.tools, expected.strict, expected.most_calls
            ):
                stream.take()

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        answer, tags = lark.rule(self._answer(expected, lark)), self.tags
        if tags is None or not expected.may_think:
            return answer
        # JSON, calls and free text have room for white space of their own.
        ends = " | ".join(map(lark.text_through, (tags.closing, *filter(lark.has_control, tags.wrappers))))
        thought = f"({ends}) {lark.margin if expected.grammar else ''} {answer}"
        thought = f"{lark.passages()} {thought}" + (f" | {lark.text()}" if expected.is_free else "")
        if calls := self._calls_in_thinking(expected, lark):
            rest = lark.rule(thought)
            thought = f"({lark.passages()} {calls})* ({rest} | {lark.passages()} {calls})"
        if expected.phase == "thinking":
            return thought
        if expected.thinks or expected.is_free:
            return f"{answer} | {lark.opening_with(tags.opening)} ({thought})"
        return answer

    def _calls_in_thinking(self, expected: Expectation, lark: Lark) -> str:
        """Empty under a budget, which might have to close the thinking in the middle of a call."""
        if not (expected.tools and self.codec and self.codec.has_tag) or expected.has_budget:
            return ""
        calls = self.codec.grammar(
            lark, expected.tools, expected.most_calls, amid_text=True, amid_thinking=True
        )
        return calls and lark.rule(calls)

    def _answer(self, expected: Expectation, lark: Lark) -> str:
        if expected.is_free or not (self.tags and self.tags.wrappers):
            return self._unwrapped_answer(expected, lark)
        wrappers = " | ".join(map(lark.literal, self.tags.wrappers))
        return f"({wrappers}){{0,2}} ({self._unwrapped_answer(expected, lark)})"

    def _unwrapped_answer(self, expected: Expectation, lark: Lark) -> str:
        codec, value, tags = self.codec, expected.formatted(lark), self._amid_text
        if self.tags and expected.phase == "thought":  # the model may think all the same
            tags = tuple(dict.fromkeys((*tags, atoms(self.tags.opening)[0], self.tags.closing)))
        if codec is None or not expected.tools:
            return value or lark.text(codec.trigger if codec else "", tags)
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
        passages, text = lark.passages(tags=tags), lark.text(tags=tags)
        if expected.most_calls is None and codec.trigger:
            return f"({passages} {calls})* {text}"
        return f"{text} | {passages} {calls}"


def _read_bare_calls(
    codec: CallCodec | None, expected: Expectation, stream: Stream, output: Output
) -> Step[None]:
    found = Output(streams_calls=False)
    if (yield from read_bare_calls(stream, found, expected.tools, codec)) and adopt(
        found.events, output, expected.tools, expected.strict, expected.most_calls
    ):
        stream.take()
    stream.at = 0


def _read_calls(codec: CallCodec, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
    may_be_prose = expected.is_free and not codec.has_tag and stream.text.startswith(codec.trigger)
    if codec.trigger and may_be_prose and not (yield from codec.begins(stream, expected.tools)):
        stream.at = len(codec.trigger)
        return
    try:
        yield from codec.read(stream, output, expected.tools)
    except MalformedError as error:
        text = stream.take()
        if codec.trigger or expected.must_call or ('"name"' in text and '"parameters"' in text):
            output.broken_call(text, error)
        else:  # an answer that happens to be JSON
            output.text(text)
