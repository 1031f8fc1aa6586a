"""The channels of gpt-oss: a reply is a series of messages, each with a header that says what it is."""

import re

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.calls import UNKNOWN_TOOL
from moorage.plugins.chat.replies.convention import Expectation, Phase
from moorage.plugins.chat.replies.families import ThinkingTags
from moorage.plugins.chat.replies.notations import JsonNotation, copy_bracketed
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Turn

TURN = "<|start|>assistant"
CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_CONSTRAIN = "<|constrain|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_ANALYSIS = f"{CHANNEL}analysis{_MESSAGE}"
_FINAL = f"{CHANNEL}final{_MESSAGE}"
_NEXT = f"<|end|>{TURN}"
_HEADER_STARTS = (TURN, CHANNEL, _MESSAGE, "to=")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Harmony:
    literals: tuple[str, ...] = (TURN, CHANNEL, _MESSAGE, _CONSTRAIN, *_ENDS)
    tags = ThinkingTags(_ANALYSIS, _NEXT)

    def lead_in(self, prompt: str, begun: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        thought = _ANALYSIS + begun.thinking
        if begun.content:
            return (thought + _NEXT if begun.thinking else "") + _FINAL + begun.content, "answering"
        if skip_thinking:  # the channel is left open, as the model may yet want a tool
            return thought + _NEXT, "thought"
        return (thought, "thinking") if begun.thinking else ("", "start")

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        header = {"thinking": _ANALYSIS, "answering": _FINAL}.get(expected.phase)
        while stream.text or not stream.ended:
            try:
                header = header or (yield from _read_header(stream))
                yield from _read_message(header, expected, stream, output)
            except MalformedError as error:
                output.broken_call(_legible(stream.take()), error)
                yield from relay(stream, output.text, *_ENDS)
            yield from stream.accept(*_ENDS)
            stream.take()
            header = None

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        answer = expected.formatted(lark) or lark.text()
        if expected.phase == "answering":
            return answer
        literal = lark.literal
        body = lark.rule(f'(" " ({literal(_CONSTRAIN)})? /[a-zA-Z]{{1,8}}/)? {literal(_MESSAGE)}')
        channel = f'{literal(CHANNEL)} ("commentary" | "analysis")'
        choices = [] if expected.must_call else [f"{literal(CHANNEL + 'final')} {body} {answer}"]
        for name, schema in expected.tools.items():
            # Models put the recipient after the channel; the template puts it before.
            recipient = literal(f" to=functions.{name}")
            arguments = JsonNotation().grammar(lark, schema)
            choices.append(f"({channel} {recipient} | {recipient} {channel}) {body} {arguments}")
        passage = f"{lark.passages()} {lark.text_through(_NEXT)}"
        thought = {"start": f"({literal(_ANALYSIS)} {passage})?", "thinking": passage}.get(expected.phase, "")
        remarks = f"({literal(f'{CHANNEL}commentary{_MESSAGE}')} {passage})*" if expected.is_free else ""
        return f"{thought} {remarks} ({' | '.join(choices)})"


def _read_header(stream: Stream) -> Step[str]:
    """A model that writes no header is taken to be answering."""
    if not (yield from stream.peek(*_HEADER_STARTS)):
        if stream.ends_within(*_HEADER_STARTS):
            stream.at = len(stream.text)
        return _FINAL
    try:
        header, _ = yield from stream.until(_MESSAGE)
    except MalformedError:
        if _RECIPIENT.search(stream.text):
            raise
        return _FINAL  # the token limit fell within a header, which says nothing
    return header


def _read_message(header: str, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
    if recipient := _RECIPIENT.search(header):
        if recipient[1] not in expected.tools:
            raise MalformedError(UNKNOWN_TOOL)
        output.begin_call(recipient[1])
        yield from copy_bracketed(stream, output.arguments)
        output.end_call()
    stream.take()
    yield from relay(stream, output.thinking if f"{CHANNEL}analysis" in header else output.text, *_ENDS)


def _legible(text: str) -> str:
    return re.sub(r"(?:<\|start\|>assistant|<\|\w+\|>)+", " ", text).lstrip()
