"""The channels of gpt-oss: a reply is a series of messages, each with a header that says what it is."""

import re

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.calls import UNKNOWN_TOOL
from moorage.plugins.chat.replies.convention import Expectation, Phase
from moorage.plugins.chat.replies.notations import load_object
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream
from moorage.plugins.chat.templates.base import Call, Turn

TURN = "<|start|>assistant"
CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_ANALYSIS = f"{CHANNEL}analysis{_MESSAGE}"
_FINAL = f"{CHANNEL}final{_MESSAGE}"
_NEXT = f"<|end|>{TURN}"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Harmony:
    literals: tuple[str, ...] = (TURN, CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS)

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
                output.malformed(_legible(stream.take()), error)
                yield from relay(stream, output.text, *_ENDS)
            yield from stream.accept(*_ENDS)
            stream.take()
            header = None

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        answer = lark.text() if expected.schema is None else lark.json(expected.schema)
        if expected.phase == "answering":
            return answer
        choices = [] if expected.must_call else [f"{lark.literal(_FINAL)} {answer}"]
        for name, schema in expected.tools.items():
            # Models put the recipient after the channel; the template puts it before.
            headers = (
                f"{CHANNEL}commentary to=functions.{name} <|constrain|>json{_MESSAGE}",
                f" to=functions.{name}{CHANNEL}commentary json{_MESSAGE}",
            )
            choices.append(f"({' | '.join(map(lark.literal, headers))}) {lark.json(schema, spaced=True)}")
        thought = lark.text_through(_NEXT) if expected.may_think else ""
        if expected.phase == "start":
            thought = f"({lark.literal(_ANALYSIS)} {thought})?"
        return f"{thought} ({' | '.join(choices)})"


def _read_header(stream: Stream) -> Step[str]:
    """A model that writes no header is taken to be answering."""
    if not (yield from stream.peek(TURN, CHANNEL, _MESSAGE, "to=")):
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
        output.call(Call(recipient[1], load_object((yield from stream.bracketed()))))
    stream.take()
    yield from relay(stream, output.thinking if f"{CHANNEL}analysis" in header else output.text, *_ENDS)


def _legible(text: str) -> str:
    return re.sub(r"(?:<\|start\|>assistant|<\|\w+\|>)+", " ", text).lstrip()
