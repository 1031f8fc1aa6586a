"""Picks, from the syntaxes that plugins have registered, those that a template uses."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TypeVar

from moorage.plugins.chat.families import HERMES
from moorage.plugins.chat.replies.calls import CallCodec
from moorage.plugins.chat.replies.convention import Expectation, TagConvention
from moorage.plugins.chat.replies.notations import dump
from moorage.plugins.chat.replies.parser import Parser
from moorage.plugins.chat.templates.base import Call, Json
from moorage.sdk import (
    CallSyntax,
    ChannelSyntax,
    MessageSyntax,
    Syntax,
    ThinkingSyntax,
    ToolArguments,
    ToolCallStarted,
)

_S = TypeVar("_S")

GENERIC = CallCodec(HERMES)


class Syntaxes:
    """`by_plugin` is in calling order. Where two syntaxes fit a template, the earlier plugin's wins."""

    def __init__(self, by_plugin: Mapping[str, Sequence[Syntax]]) -> None:
        self._by_plugin = by_plugin
        self.thinking = [syntax for _, syntax in self._of_kind(ThinkingSyntax)]
        self.channels = [syntax for _, syntax in self._of_kind(ChannelSyntax)]
        self.messages = [syntax for _, syntax in self._of_kind(MessageSyntax)]
        formats = (syntax.id_format for _, syntax in self._of_kind(CallSyntax))
        self.id_formats = tuple(dict.fromkeys((HERMES.id_format, *formats)))
        """Each is tried in a probe, because some templates write a call's id in place of its name."""

    def thinking_in(self, place: Container[str]) -> ThinkingSyntax | None:
        """The first syntax with both of its tags in `place`, or else the first with one."""
        found = (tags for tags in self.thinking if tags.opening in place or tags.closing in place)
        return max(found, key=lambda tags: tags.opening in place and tags.closing in place, default=None)

    def calls_by_tag(self, *places: Container[str]) -> CallCodec | None:
        """For a template that writes no calls: a syntax whose first tag is in the earliest of `places`."""
        codecs = [codec for codec in self._codecs if codec.syntax.match_by_tag]
        return next((codec for place in places for codec in codecs if codec.trigger in place), None)

    def calls_in(self, prompt: str, before_call: str, call: Call, schema: Json) -> CallCodec | None:
        """Of the syntaxes that parse `call` out of `prompt`, the one that fits best.

        `before_call` is the prompt of the turns before the call. Parsers tolerate a missing tag, so a syntax
        that would write the same tags as the template goes first, whichever plugin's it is.
        """

        def fit(codec: CallCodec) -> tuple[bool, int, bool, int]:
            written, closing = codec.write([call]), codec.syntax.closing
            same_tags = "".join(written.split()) in "".join(prompt.split())
            return same_tags, -self._codecs[codec], written in prompt, len(closing) * (closing in prompt)

        parsing = (
            codec
            for codec in self._codecs
            if any(_parses(codec, prompt[at:], call, schema) for at in _starts(codec, prompt, before_call))
        )
        return max(parsing, key=fit, default=None)

    @cached_property
    def _codecs(self) -> dict[CallCodec, int]:
        """Each with its plugin's position."""
        return {CallCodec(syntax): position for position, syntax in self._of_kind(CallSyntax)}

    def _of_kind(self, kind: type[_S]) -> Iterator[tuple[int, _S]]:
        for position, syntaxes in enumerate(self._by_plugin.values()):
            yield from ((position, syntax) for syntax in syntaxes if isinstance(syntax, kind))


def _starts(codec: CallCodec, prompt: str, before_call: str) -> Iterator[int]:
    """Where the call may begin. With no trigger, that is where the assistant's turn does, after any tags."""
    if codec.trigger:
        return (found.start() for found in re.finditer(re.escape(codec.trigger), prompt))
    cue = before_call.rstrip()[-24:]
    return (found.end() for found in re.finditer(rf"{re.escape(cue)}(\s*<\|\w+\|>)*", prompt))


def _parses(codec: CallCodec, reply: str, call: Call, schema: Json) -> bool:
    parser = Parser(partial(TagConvention(None, codec).read, Expectation(tools={call.name: schema})))
    match [*parser.feed(reply), *parser.finish()]:
        case [ToolCallStarted(), ToolArguments(text=arguments), *_]:
            return arguments == dump(call.arguments)
    return False
