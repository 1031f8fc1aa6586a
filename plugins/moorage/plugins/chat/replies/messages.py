"""Replies that are a series of messages, each with one of a few fixed headers."""

from collections.abc import Mapping

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.calls import UNKNOWN_TOOL, CallCodec, Schemas
from moorage.plugins.chat.replies.convention import Expectation, Phase
from moorage.plugins.chat.replies.notations import JsonNotation, copy_bracketed
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Turn
from moorage.sdk import MessageSyntax, ThinkingSyntax

_NAME = "{name}"


class MessageConvention:
    def __init__(self, syntax: MessageSyntax) -> None:
        self._syntax = syntax
        self._codec = syntax.body and CallCodec(syntax.body)
        self._next = syntax.end + syntax.turn
        self._thinking = syntax.thinking.lstrip()
        self._texts = tuple(header.lstrip() for header in (syntax.thinking, *syntax.answers) if header)
        self.tags = ThinkingSyntax(opening=self._thinking, closing=self._next) if self._thinking else None
        calls = (part for header in syntax.calls for part in header.split(_NAME))
        texts = syntax.turn, syntax.end, *self._texts, *calls, *(self._codec.literals if self._codec else ())
        self.literals = tuple(filter(None, texts))

    def lead_in(self, prompt: str, prefill: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        syntax = self._syntax
        if syntax.thinking and prompt.endswith(syntax.thinking + self._next):  # the template skips thinking
            return (syntax.answers[0] + prefill.content, "answering") if prefill.content else ("", "thought")
        turn = "" if prompt.endswith(syntax.turn) else syntax.turn
        thinks = bool(syntax.thinking and (prefill.thinking or skip_thinking))
        thought = syntax.thinking + prefill.thinking if thinks else ""
        if prefill.content:
            return turn + (thought and thought + self._next) + syntax.answers[
                0
            ] + prefill.content, "answering"
        if skip_thinking:
            return turn + thought + self._next, "thought"
        return turn + thought, "thinking" if thinks else "start"

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        syntax, calls = self._syntax, self._call_headers(expected.tools)
        headers = *self._texts, *(header.lstrip() for header in calls)
        header = {"thinking": self._thinking, "answering": self._texts[-1]}.get(expected.phase)
        turn = ""
        while stream.text or not stream.ended:
            if header is None:
                turn = (yield from stream.peek(syntax.turn)) or ""
                stream.at += len(turn)
                header = yield from stream.accept(*headers)
            may_be_prose = not syntax.end and expected.is_free
            if header is None and not may_be_prose and stream.ends_within(*headers, syntax.turn):
                return  # the token limit fell within a header
            try:
                if header is None:
                    yield from self._read_unknown(turn, expected, stream, output)
                elif header not in self._texts:
                    name = next(name for spelling, name in calls.items() if spelling.lstrip() == header)
                    yield from self._read_calls(name, expected.tools, stream, output)
                    if not (yield from stream.peek(syntax.turn)) and stream.ends_within(syntax.turn):
                        return
            except MalformedError as error:
                output.broken_call(stream.take(), error)
            stream.take()
            sink = output.thinking if header == self._thinking else output.text
            # With no `end`, the next turn may as well be in a JSON string.
            ends = filter(None, (syntax.end, syntax.turn)) if syntax.end or not expected.has_format else ()
            if (yield from relay(stream, sink, *ends)) == syntax.end:
                stream.at += len(syntax.end)
                stream.take()
            header = None

    def _read_unknown(self, turn: str, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        """A message with no known header is an answer, unless it begins as a call's header does."""
        before, _, after = self._syntax.calls[0].lstrip().partition(_NAME)
        if before and after and (yield from stream.accept(before)):
            yield from stream.until(after)
            if not self._codec:
                raise MalformedError(UNKNOWN_TOOL)
            yield from self._read_calls("", expected.tools, stream, output)
        elif not self._syntax.end:  # then `turn` may be prose, as `>>>` is in Python's prompt
            output.text(stream.take())
        elif not turn:
            stream.at = 0

    def _read_calls(self, name: str, tools: Schemas, stream: Stream, output: Output) -> Step[None]:
        if self._codec:
            yield from self._codec.read(stream, output, tools)
        else:
            output.begin_call(name)
            yield from copy_bracketed(stream, output.arguments)
            output.end_call()

    def _call_headers(self, tools: Schemas) -> Mapping[str, str]:
        """Each with the tool that it names; empty if it names none."""
        return {
            header.replace(_NAME, name): name if _NAME in header else ""
            for header in self._syntax.calls
            for name in tools
        }

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        syntax, literal = self._syntax, lark.literal
        answer = expected.formatted(lark) or lark.text()
        if expected.phase == "answering":
            return answer
        end = f"({literal(syntax.end)})?" if syntax.end else ""
        headers = f"({' | '.join(map(literal, syntax.answers))})"
        choices = [] if expected.must_call else [f"{headers} {answer} {end}"]
        passage = f"{lark.passages()} {lark.text_through(self._next)}"
        remarks = f"({headers} {passage})*" if syntax.end and expected.is_free else ""
        if expected.tools:
            call = self._call(expected, lark)
            choices.append(f"{call} {self._more_calls(call, expected, lark)} {end}")
            if expected.is_free and not syntax.end:
                choices += self._calls_after_text(headers, expected, lark)
        thoughts = {"start": f"({literal(syntax.thinking)} {passage})*", "thinking": passage}
        if expected.has_budget:  # the model may not open its thinking again
            thoughts["start"] = thoughts["start"].removesuffix("*") + "?"
        thought = thoughts.get(expected.phase, "") if syntax.thinking else ""
        return f"{thought} {remarks} ({' | '.join(choices)})"

    def _calls_after_text(self, headers: str, expected: Expectation, lark: Lark) -> list[str]:
        """Only a whole header ends the text, as `turn` alone may be prose."""
        more = self._more_calls(self._call(expected, lark), expected, lark)
        return [
            f"{headers} {lark.passages()} {lark.text_through(self._next + header, exact=True)} "
            f"{lark.space} {self._body(name, expected, lark)} {more}"
            for header, name in self._call_headers(expected.tools).items()
        ]

    def _call(self, expected: Expectation, lark: Lark) -> str:
        headers = self._call_headers(expected.tools).items()
        return lark.rule(
            " | ".join(f"{lark.literal(one)} {self._body(name, expected, lark)}" for one, name in headers)
        )

    def _more_calls(self, call: str, expected: Expectation, lark: Lark) -> str:
        most = expected.most_calls
        repeat = "*" if most is None else f"{{0,{most - 1}}}"
        return "" if most == 1 else f"({lark.space} {lark.literal(self._next)} {call}){repeat}"

    def _body(self, name: str, expected: Expectation, lark: Lark) -> str:
        tools = {name: expected.tools[name]} if name else expected.tools
        if not self._codec:
            return JsonNotation().grammar(lark, tools[name])
        most = 1 if name or not self._codec.trigger else expected.most_calls
        return self._codec.grammar(lark, tools, most, amid_text=False)
