"""What a template can do, found by giving it small conversations and looking at what it writes."""

import re
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

from msgspec import structs

from moorage.plugins.chat.recognition import GENERIC, Syntaxes
from moorage.plugins.chat.replies.calls import CallCodec
from moorage.plugins.chat.templates.base import Call, Conversation, Json, Template, TemplateError, Turn
from moorage.sdk import ChannelSyntax, MessageSyntax, ThinkingSyntax, Vocabulary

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
class ToolCapabilities:
    """The defaults are those of a template that knows nothing of tools."""

    codec: CallCodec = GENERIC
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    parallel: bool = True
    arguments_as_text: bool = False
    user_may_follow_result: bool = True
    thinking_with_content: bool = True
    """Whether a turn with calls may have both thinking and content."""
    shows_content: bool = True
    """Whether the text of a turn with calls reaches the prompt."""
    shows_thinking: bool = False
    """Whether the thinking of such a turn does."""
    tags_calls: bool = False
    """Whether the calls of any turn are written once each, behind a tag that may follow text."""
    content_hides_calls: bool = False
    """Whether a turn that has text is written without its calls."""
    unknown_syntax: bool = False
    """The template has a syntax of its own for calls, which is not among the known ones."""

    @property
    def drops_content(self) -> bool:
        return not (self.shows_content or self.shows_thinking)

    @property
    def content_may_be_inserted(self) -> bool:
        """Whether the text that it drops has a place in the model's syntax: before the tag of the calls."""
        return self.drops_content and self.tags_calls


class Capabilities:
    """Each capability is probed when it is first needed, so a plain chat runs few probes."""

    def __init__(self, template: Template, vocabulary: Vocabulary, syntaxes: Syntaxes) -> None:
        self.template = template
        self.syntaxes = syntaxes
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
    def forgets_system(self) -> bool:
        """Whether it writes the system prompt only into a last turn that is the user's."""
        prompt = self.attempt(SYSTEM, QUESTION, ANSWER)
        return bool(prompt) and SYSTEM.content not in prompt

    @cached_property
    def takes_late_system(self) -> bool:
        return self._shows(QUESTION, ANSWER, SYSTEM, FOLLOW_UP) and self._shows(QUESTION, SYSTEM)

    @cached_property
    def needs_query(self) -> bool:
        """Whether a conversation must have a turn of the user's."""
        return not (self._shows(SYSTEM) and self._shows(ANSWER) and self.attempt())

    @cached_property
    def must_alternate(self) -> bool:
        return not (self._shows(QUESTION, FOLLOW_UP) and self._shows(ANSWER, FOLLOW_UP))

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self._shows(QUESTION, Turn("assistant"), FOLLOW_UP)

    @cached_property
    def channels(self) -> ChannelSyntax | MessageSyntax | None:
        """The syntax of a model whose reply is a series of messages."""
        for channels in self.syntaxes.channels:
            if channels.channel in self.template.source and self.attempt(QUESTION).endswith(channels.turn):
                return channels
        exchange = self.attempt(QUESTION, ANSWER, FOLLOW_UP)
        found = (
            one for one in self.syntaxes.messages if one.turn + one.answers[0] + ANSWER.content in exchange
        )
        return next(found, None)

    @cached_property
    def thinks(self) -> bool:
        """Whether the template itself knows of thinking."""
        return bool(
            self.channels.thinking if self.channels else self.syntaxes.thinking_in(self.template.source)
        )

    @cached_property
    def tags(self) -> ThinkingSyntax | None:
        """A model may think although its template says nothing of it; then its vocabulary shows the tags."""
        tokens = self._vocabulary.controls.keys() | self._vocabulary.added.keys()
        find = self.syntaxes.thinking_in
        return find(self.template.source) or find(self.attempt(QUESTION)) or find(tokens)

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self.attempt(QUESTION, think=True) != self.attempt(QUESTION, think=False)

    @property
    def may_think(self) -> bool:
        return (
            self.thinks
            or self.has_thinking_switch
            or self.syntaxes.thinking_in(self.attempt(QUESTION)) is not None
        )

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
        listing, unknown_syntax = self.attempt(QUESTION, tools=(_TOOL,)), False
        for as_text, id_format in product((False, True), self.syntaxes.id_formats):
            call = structs.replace(_CALL, id=id_format.format(name=_CALL.name, number=0))
            turns = QUESTION, Turn("assistant", calls=(call,)), structs.replace(_RESULT, answers=call)
            prompt = self.attempt(*turns, tools=(_TOOL,), arguments_as_text=as_text)
            if _CALL.arguments["place"] in prompt:
                codec = (
                    GENERIC if self.channels else self.syntaxes.calls_in(prompt, listing, _CALL, _PARAMETERS)
                )
                if codec:
                    return self._written(codec, listing, as_text)
                unknown_syntax = True
        if unknown_syntax:
            return ToolCapabilities(unknown_syntax=True)
        return self._unwritten(listing) if _CALL.name in listing else ToolCapabilities()

    def _written(self, codec: CallCodec, listing: str, as_text: bool) -> ToolCapabilities:
        write = partial(self.attempt, QUESTION, tools=(_TOOL,), arguments_as_text=as_text)
        two_calls = structs.replace(_CALLING, calls=(_CALL, _OTHER_CALL))
        two_results = (_RESULT, structs.replace(_RESULT, answers=_OTHER_CALL))
        with_both = structs.replace(_CALLING, content=ANSWER.content, thinking="Probe-thinking")
        with_text = write(structs.replace(with_both, thinking=""), _RESULT)
        renamed = structs.replace(_CALLING, calls=(structs.replace(_CALL, name="probe_name"),))
        later = write(renamed, _RESULT, ANSWER, FOLLOW_UP)
        return ToolCapabilities(
            codec=codec,
            shows_content=ANSWER.content in with_text,
            content_hides_calls=ANSWER.content in with_text and _CALL.arguments["place"] not in with_text,
            shows_thinking=with_both.thinking in write(structs.replace(with_both, content=""), _RESULT),
            tags_calls=bool(codec.has_tag and not self.channels and later.count("probe_name") == 1),
            lists_tools=_CALL.name in listing,
            writes_calls=True,
            writes_results=_RESULT.content in write(_CALLING, _RESULT),
            parallel=_OTHER_CALL.arguments["place"] in write(two_calls, *two_results),
            arguments_as_text=as_text,
            user_may_follow_result=bool(write(_CALLING, _RESULT, FOLLOW_UP)),
            thinking_with_content=bool(write(with_both, _RESULT)),
        )

    def _unwritten(self, listing: str) -> ToolCapabilities:
        """The template lists tools and writes no calls: look for the family's tag elsewhere."""
        if codec := self.syntaxes.calls_by_tag(listing, self._vocabulary.controls, self._vocabulary.added):
            results = self._shows(QUESTION, ANSWER, _RESULT, tools=(_TOOL,))
            return ToolCapabilities(codec=codec, lists_tools=True, writes_results=results)
        return ToolCapabilities()
