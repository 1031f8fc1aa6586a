"""Replies that are a series of messages, each with a header that names its channel, as those of gpt-oss."""

import re

from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.replies.calls import UNKNOWN_TOOL
from moorage.plugins.chat.replies.convention import Expectation, Phase
from moorage.plugins.chat.replies.notations import JsonNotation, copy_bracketed
from moorage.plugins.chat.replies.parser import Output, relay
from moorage.plugins.chat.replies.stream import MalformedError, Step, Stream, atoms
from moorage.plugins.chat.templates.base import Turn
from moorage.sdk import ChannelSyntax, ThinkingSyntax


class ChannelConvention:
    def __init__(self, syntax: ChannelSyntax) -> None:
        self._syntax = syntax
        self._ends = syntax.end, *syntax.other_ends
        self._thinking, self._answer = self._header(syntax.thinking), self._header(syntax.answer)
        self._next = syntax.end + syntax.turn
        tags = syntax.turn, syntax.channel, syntax.message, syntax.content_type, *self._ends
        self.literals = tuple(filter(None, tags))
        self.tags = ThinkingSyntax(opening=self._thinking, closing=self._next)
        # Models sometimes leave out the namespace that follows the equals sign.
        key, sign, namespace = syntax.recipient.partition("=")
        self._header_starts = atoms(syntax.turn)[0], syntax.channel, syntax.message, key + sign
        self._recipient = re.compile(rf"(?<!\w){re.escape(key + sign)}(?:{re.escape(namespace)})?(\S+)")
        self._is_thinking = re.compile(rf"{re.escape(syntax.channel)} *{re.escape(syntax.thinking)}").search
        self._any_tags = re.compile(f"(?:{'|'.join(map(re.escape, self.literals))})+")

    def lead_in(self, prompt: str, prefill: Turn, *, skip_thinking: bool) -> tuple[str, Phase]:
        thought = self._thinking + prefill.thinking
        if prefill.content:
            return (
                thought + self._next if prefill.thinking else ""
            ) + self._answer + prefill.content, "answering"
        if skip_thinking:  # the next channel is left to the model, which may still call a tool
            return thought + self._next, "thought"
        return (thought, "thinking") if prefill.thinking else ("", "start")

    def read(self, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        header = {"thinking": self._thinking, "answering": self._answer}.get(expected.phase)
        while stream.text or not stream.ended:
            try:
                header = header or (yield from self._read_header(stream))
                yield from self._read_message(header, expected, stream, output)
            except MalformedError as error:
                output.broken_call(self._without_tags(stream.take()), error)
                yield from relay(stream, output.text, *self._ends)
            yield from stream.accept(*self._ends)
            stream.take()
            header = None

    def grammar(self, expected: Expectation, lark: Lark) -> str:
        answer = expected.formatted(lark) or lark.text()
        if expected.phase == "answering":
            return answer
        syntax = self._syntax

        def tags(*texts: str) -> str:
            """Some tokenizers put a space after each control token."""
            parts = (part for text in texts for part in atoms(text))
            return " ".join(lark.literal(part) + ' " "?' * lark.has_control(part) for part in parts)

        content_type = syntax.content_type and f'({tags(syntax.content_type)} " "?)?'
        body = lark.rule(f'(" " {content_type} /[a-zA-Z]{{1,8}}/)? {lark.literal(syntax.message)}')
        channel = f"{tags(syntax.channel)} ({tags(syntax.calls)} | {tags(syntax.thinking)})"
        choices = [] if expected.must_call else [f"{tags(syntax.channel, syntax.answer)} {body} {answer}"]
        calls = []
        for name, schema in expected.tools.items():
            # Models put the recipient after the channel; the template puts it before.
            recipient = lark.literal(f" {syntax.recipient}{name}")
            arguments = JsonNotation().grammar(lark, schema)
            calls.append(f'({channel} {recipient} | {recipient} {channel}) {body} " "? {arguments}')
        if calls:
            call = lark.rule(" | ".join(calls))
            choices.append(call if expected.most_calls else f"{call} ({tags(self._next)} {call})*")
        passage = f"{lark.passages()} {lark.text_through(syntax.end)} {tags(syntax.turn)}"
        thinking, remark = (
            f"{tags(syntax.channel, name)} {lark.literal(syntax.message)} {passage}"
            for name in (syntax.thinking, syntax.calls)
        )
        thoughts = {"start": f"({thinking})?", "thinking": passage}
        remarks = f"({remark})*" if expected.is_free else ""
        return f"{thoughts.get(expected.phase, '')} {remarks} ({' | '.join(choices)})"

    def _header(self, channel: str) -> str:
        return self._syntax.channel + channel + self._syntax.message

    def _read_header(self, stream: Stream) -> Step[str]:
        """A model that writes no header is taken to be answering."""
        if not (yield from stream.peek(*self._header_starts)):
            if stream.ends_within(*self._header_starts):
                stream.at = len(stream.text)
            return self._answer
        try:
            header, _ = yield from stream.until(self._syntax.message)
        except MalformedError:
            if self._recipient.search(self._without_tags(stream.text)):
                raise
            return self._answer  # the token limit fell within a header, so no content is lost
        return header

    def _read_message(self, header: str, expected: Expectation, stream: Stream, output: Output) -> Step[None]:
        channel = self._syntax.channel
        recipient = self._recipient.search(self._without_tags(header))
        if header.count(channel) > 1 and not (recipient and recipient[1] in expected.tools):
            header = channel + header.rpartition(channel)[2]  # the model began its header again
            recipient = self._recipient.search(self._without_tags(header))
        if recipient:
            if recipient[1] not in expected.tools:
                raise MalformedError(UNKNOWN_TOOL)
            output.begin_call(recipient[1])
            yield from copy_bracketed(stream, output.arguments)
            output.end_call()
        elif channel + " " in header:  # the tokenizer puts a space after each control token
            while stream.at == len(stream.text) and not stream.ended:
                yield
            stream.at += stream.text.startswith(" ", stream.at)
        stream.take()
        is_thinking = self._is_thinking(header)
        yield from relay(stream, output.thinking if is_thinking else output.text, *self._ends)

    def _without_tags(self, text: str) -> str:
        return self._any_tags.sub(" ", text).lstrip()
