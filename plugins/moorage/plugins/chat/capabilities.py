"""What a template can do, found by giving it small conversations and looking at what it writes."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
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
_ID_FORMATS = tuple(dict.fromkeys(syntax.id_format for syntax in CALL_SYNTAXES))
"""Some templates write a call's id in place of its name."""


@dataclass(frozen=True, kw_only=True)
class ToolCapabilities:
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


class Capabilities:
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
        return self.thinks or self.has_thinking_switch or _tags_in(self.attempt(QUESTION)) is not None

    def thinks_when(self, think: bool | None) -> bool:
        """Whether the prompt invites thinking. Tags that are only in the vocabulary do not."""
        if think is False or not self.may_think:
            return False
        return think or not self.has_thinking_switch or self._thinks_by_default

    @cached_property
    def _thinks_by_default(self) -> bool:
        return self.attempt(QUESTION) != self.attempt(QUESTION, think=False)

    def reads_role(self, role: str) -> bool:
        return self.names_role(role) or self._shows_any_role

    def names_role(self, role: str) -> bool:
        """A role may carry a label after its first word, as in `document 7`."""
        word = re.match("[A-Za-z_]*", role)[0]  # type: ignore[index]
        return re.search(rf"""(?i:role).{{0,24}}["']{word}["']""", self.template.source) is not None and bool(
            word
        )

    @cached_property
    def _shows_any_role(self) -> bool:
        turn = Turn("probe_role", "Probe-content")
        return self._shows(turn, QUESTION) and turn.role in self.attempt(turn, QUESTION)

    @cached_property
    def tools(self) -> ToolCapabilities:
        listing, foreign = self.attempt(QUESTION, tools=(_TOOL,)), False
        for as_text, id_format in product((False, True), _ID_FORMATS):
            call = structs.replace(_CALL, id=id_format.format(name=_CALL.name, number=0))
            turns = QUESTION, Turn("assistant", calls=(call,)), structs.replace(_RESULT, answers=call)
            prompt = self.attempt(*turns, tools=(_TOOL,), arguments_as_text=as_text)
            if _CALL.arguments["place"] in prompt:
                if syntax := HERMES if self.uses_channels else _syntax_in(prompt, listing):
                    return self._written(syntax, listing, as_text)
                foreign = True
        if foreign:
            return ToolCapabilities(foreign=True)
        return self._unwritten(listing) if _CALL.name in listing else ToolCapabilities()

    def _written(self, syntax: CallSyntax, listing: str, as_text: bool) -> ToolCapabilities:
        write = partial(self.attempt, QUESTION, tools=(_TOOL,), arguments_as_text=as_text)
        two_calls = structs.replace(_CALLING, calls=(_CALL, _OTHER_CALL))
        two_results = (_RESULT, structs.replace(_RESULT, answers=_OTHER_CALL))
        wordy = structs.replace(_CALLING, content=ANSWER.content, thinking="Probe-thinking")
        return ToolCapabilities(
            syntax=syntax,
            lists_tools=_CALL.name in listing,
            writes_calls=True,
            writes_results=_RESULT.content in write(_CALLING, _RESULT),
            parallel=_OTHER_CALL.arguments["place"] in write(two_calls, *two_results),
            arguments_as_text=as_text,
            user_may_follow_result=bool(write(_CALLING, _RESULT, FOLLOW_UP)),
            thinks_and_speaks=bool(write(wordy, _RESULT)),
        )

    def _unwritten(self, listing: str) -> ToolCapabilities:
        """The template lists tools and writes no calls: look for the family's tag elsewhere."""
        for place in (listing, self._vocabulary.controls, self._vocabulary.added):
            for syntax in UNWRITTEN_SYNTAXES:
                if syntax.trigger in place:
                    results = self._shows(QUESTION, ANSWER, _RESULT, tools=(_TOOL,))
                    return ToolCapabilities(syntax=syntax, lists_tools=True, writes_results=results)
        return ToolCapabilities()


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


def _likeness(syntax: CallSyntax, prompt: str) -> tuple[bool, bool, int]:
    written = syntax.write([_CALL])
    closing = len(syntax.closing) if syntax.closing in prompt else 0
    return written in prompt, "".join(written.split()) in "".join(prompt.split()), closing


def _starts(syntax: CallSyntax, prompt: str, listing: str) -> Iterator[int]:
    """Where the call may begin. With no trigger, that is where the assistant's turn does, after any tags."""
    if syntax.trigger:
        return (found.start() for found in re.finditer(re.escape(syntax.trigger), prompt))
    cue = listing.rstrip()[-24:]
    return (found.end() for found in re.finditer(rf"{re.escape(cue)}(\s*<\|\w+\|>)*", prompt))


def _reads_back(syntax: CallSyntax, reply: str) -> bool:
    expected = Expectation(tools={_CALL.name: _PARAMETERS})
    parser = Parser(partial(TagConvention(None, syntax).read, expected))
    match [*parser.feed(reply), *parser.finish()]:
        case [ToolCallStarted(), ToolArguments(text=arguments), *_]:
            return arguments == dump(_CALL.arguments)
    return False
