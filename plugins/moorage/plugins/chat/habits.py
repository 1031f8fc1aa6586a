"""What a template can do, found by giving it small conversations and looking at what it writes."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from moorage.plugins.chat.replies import harmony
from moorage.plugins.chat.replies.calls import CallSyntax
from moorage.plugins.chat.replies.convention import Expectation, TagConvention
from moorage.plugins.chat.replies.families import (
    CALL_SYNTAXES,
    HERMES,
    THINKING_TAGS,
    UNWRITTEN_SYNTAXES,
    ThinkingTags,
)
from moorage.plugins.chat.replies.notations import dump
from moorage.plugins.chat.replies.parser import Parser
from moorage.plugins.chat.templates.base import Call, Conversation, Json, Template, TemplateError, Turn
from moorage.sdk import ToolArguments, ToolCallStarted, Vocabulary

SYSTEM = Turn("system", "Probe-system")
QUESTION = Turn("user", "Probe-question")
ANSWER = Turn("assistant", "Probe-answer")
FOLLOW_UP = Turn("user", "Probe-follow-up")

_PARAMETERS: Json = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where"},
        "span": {"type": "integer", "description": "How long"},
    },
    "required": ["place"],
}
_TOOL: Json = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "Probe-description", "parameters": _PARAMETERS},
}
_CALL = Call("probe_tool", {"place": "Probe-first", "span": 7}, "call00000")
_OTHER_CALL = Call("probe_tool", {"place": "Probe-second"}, "call00001")
_CALLING = Turn("assistant", calls=(_CALL,))
_RESULT = Turn("tool", "Probe-result", answers=_CALL)


@dataclass(frozen=True, kw_only=True)
class ToolHabits:
    """The defaults are those of a template that knows nothing of tools."""

    syntax: CallSyntax = HERMES
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    parallel: bool = True
    arguments_as_text: bool = False
    user_may_follow_result: bool = True
    thinks_and_speaks: bool = True
    """Whether a turn with calls may have both thinking and content."""
    foreign: bool = False
    """The template has a syntax of its own for calls, which is not among the known ones."""


class Habits:
    """Each is found when it is first needed, so a plain chat pays for few."""

    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        self.template = template
        self._vocabulary = vocabulary
        self.blank = Conversation(variables={"bos_token": vocabulary.bos, "eos_token": vocabulary.eos})
        """A conversation of no turns, in the form that this template takes."""
        for form in ("content_as_parts", "thinking_always"):
            exchange = (QUESTION, ANSWER, FOLLOW_UP)
            if not self._shows(*exchange) and self._shows(*exchange, **{form: True}):
                self.blank = structs.replace(self.blank, **{form: True})

    def attempt(self, *turns: Turn, **settings: Any) -> str:
        """The prompt for these turns; empty if the template refuses them."""
        try:
            return self.template.render(structs.replace(self.blank, turns=turns, **settings))
        except TemplateError:
            return ""

    def _shows(self, *turns: Turn, **settings: Any) -> bool:
        """Whether the turns' contents all reach the prompt, in order."""
        pattern = ".*".join(re.escape(turn.content) for turn in turns if turn.content)
        return re.search(pattern, self.attempt(*turns, **settings), re.S) is not None

    @cached_property
    def ignores_messages(self) -> bool:
        return bool(self.attempt(QUESTION)) and not self._shows(QUESTION)

    @cached_property
    def takes_system(self) -> bool:
        return SYSTEM.content in self.attempt(SYSTEM, QUESTION)

    @cached_property
    def takes_late_system(self) -> bool:
        return self._shows(QUESTION, ANSWER, SYSTEM, FOLLOW_UP) and self._shows(QUESTION, SYSTEM)

    @cached_property
    def must_alternate(self) -> bool:
        return not (self._shows(QUESTION, FOLLOW_UP) and self._shows(ANSWER, FOLLOW_UP))

    @cached_property
    def uses_channels(self) -> bool:
        return harmony.CHANNEL in self.template.source and self.attempt(QUESTION).endswith(harmony.TURN)

    @cached_property
    def thinks(self) -> bool:
        """Whether the template itself knows of thinking."""
        return self.uses_channels or _tags_in(self.template.source) is not None

    @cached_property
    def tags(self) -> ThinkingTags | None:
        """A model may think although its template says nothing of it; then its vocabulary shows the tags."""
        tokens = self._vocabulary.controls.keys() | self._vocabulary.added.keys()
        return _tags_in(self.template.source) or _tags_in(self.attempt(QUESTION)) or _tags_in(tokens)

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self.attempt(QUESTION, think=True) != self.attempt(QUESTION, think=False)

    @property
    def may_think(self) -> bool:
        return self.thinks or self.tags is not None or self.has_thinking_switch

    @cached_property
    def tools(self) -> ToolHabits:
        listing = self.attempt(QUESTION, tools=(_TOOL,))
        for as_text in (False, True):
            prompt = self.attempt(QUESTION, _CALLING, _RESULT, tools=(_TOOL,), arguments_as_text=as_text)
            if _CALL.arguments["place"] in prompt:
                syntax = HERMES if self.uses_channels else _syntax_in(prompt, listing)
                return self._written(syntax, listing, as_text) if syntax else ToolHabits(foreign=True)
        return self._unwritten(listing) if _CALL.name in listing else ToolHabits()

    def _written(self, syntax: CallSyntax, listing: str, as_text: bool) -> ToolHabits:
        write = partial(self.attempt, QUESTION, tools=(_TOOL,), arguments_as_text=as_text)
        two_calls = structs.replace(_CALLING, calls=(_CALL, _OTHER_CALL))
        two_results = (_RESULT, structs.replace(_RESULT, answers=_OTHER_CALL))
        wordy = structs.replace(_CALLING, content=ANSWER.content, thinking="Probe-thinking")
        return ToolHabits(
            syntax=syntax,
            lists_tools=_CALL.name in listing,
            writes_calls=True,
            writes_results=_RESULT.content in write(_CALLING, _RESULT),
            parallel=_OTHER_CALL.arguments["place"] in write(two_calls, *two_results),
            arguments_as_text=as_text,
            user_may_follow_result=bool(write(_CALLING, _RESULT, FOLLOW_UP)),
            thinks_and_speaks=bool(write(wordy, _RESULT)),
        )

    def _unwritten(self, listing: str) -> ToolHabits:
        """The template lists tools and writes no calls: look for the family's tag elsewhere."""
        for place in (listing, self._vocabulary.controls, self._vocabulary.added):
            for syntax in UNWRITTEN_SYNTAXES:
                if syntax.trigger in place:
                    results = self._shows(QUESTION, ANSWER, _RESULT, tools=(_TOOL,))
                    return ToolHabits(syntax=syntax, lists_tools=True, writes_results=results)
        return ToolHabits()


def _tags_in(place: Container[str]) -> ThinkingTags | None:
    return next((tags for tags in THINKING_TAGS if tags.opening in place or tags.closing in place), None)


def _syntax_in(prompt: str, listing: str) -> CallSyntax | None:
    """Of the syntaxes that read the probe's call back, the one that would also have written it so."""
    readers = [
        syntax
        for syntax in CALL_SYNTAXES
        if any(_reads_back(syntax, prompt[start:]) for start in _starts(syntax, prompt, listing))
    ]
    return max(readers, key=lambda syntax: _likeness(syntax, prompt), default=None)


def _likeness(syntax: CallSyntax, prompt: str) -> tuple[bool, bool]:
    written = syntax.write([_CALL])
    return written in prompt, "".join(written.split()) in "".join(prompt.split())


def _starts(syntax: CallSyntax, prompt: str, listing: str) -> Iterator[int]:
    """Where the call may begin. With no trigger, that is right where the assistant's turn does."""
    if syntax.trigger:
        return (found.start() for found in re.finditer(re.escape(syntax.trigger), prompt))
    cue = listing.rstrip()[-24:]
    return (found.end() for found in re.finditer(re.escape(cue), prompt))


def _reads_back(syntax: CallSyntax, reply: str) -> bool:
    expected = Expectation(tools={_CALL.name: _PARAMETERS}, enforced=True)
    parser = Parser(partial(TagConvention(None, syntax).read, expected))
    match [*parser.feed(reply), *parser.finish()]:
        case [ToolCallStarted(), ToolArguments(text=arguments), *_]:
            return arguments == dump(_CALL.arguments)
    return False
