"""Renders conversations through one template."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import msgspec
from msgspec import structs

from moorage.plugins.chat import history
from moorage.plugins.chat.capabilities import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, Capabilities
from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.escaping import Escaper, Reserved
from moorage.plugins.chat.expectations import depends_on_grammar, expect
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.normalizing import without_blanks
from moorage.plugins.chat.recognition import Syntaxes
from moorage.plugins.chat.replies.channels import ChannelConvention
from moorage.plugins.chat.replies.convention import Convention, Expectation, TagConvention
from moorage.plugins.chat.replies.messages import MessageConvention
from moorage.plugins.chat.replies.parser import Parser
from moorage.plugins.chat.replies.stream import atoms
from moorage.plugins.chat.templates.base import Json, Template, TemplateError, Turn
from moorage.sdk import (
    BadRequestError,
    ChannelSyntax,
    Chat,
    JsonFormat,
    Rendered,
    ThinkingBudget,
    Tool,
    Vocabulary,
    Warned,
)

_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TAG = re.compile(r"[^\w\s].*\w.*", re.DOTALL)
"""Matches the added tokens that look like tags. The others are runs of white space, or words."""
_FIXED_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_TOOLS_NOT_LISTED = Warned(
    "tools_in_system_prompt",
    "The chat template failed on the tools' schemas, so the tools are listed in the system prompt instead.",
)
_NO_GRAMMAR = Warned(
    "tool_schema_not_enforced",
    "The engine could not take a grammar for these tools, so calls are not held to their schemas.",
)
_BUDGET = "thinking_budget"
_EFFORT = "reasoning_effort"


class Renderer:
    def __init__(
        self, template: Template, vocabulary: Vocabulary, controls: Controls, syntaxes: Syntaxes
    ) -> None:
        self.template = template
        self.capabilities = Capabilities(template, vocabulary, syntaxes)
        self._controls = controls
        self._ends = vocabulary.ends
        self._added = vocabulary.added
        self._grammar = lru_cache(maxsize=16)(self._write_grammar)  # an agent's tools are the same each turn

    def escaper(self) -> Escaper:
        return Escaper(self._reserved)

    @cached_property
    def _reserved(self) -> Reserved:
        """A tag means something if the template writes it or looks for it, or if replies are parsed by it."""
        source, added, capabilities = self.template.source, self._added, self.capabilities
        thinking = (tag for one in capabilities.syntaxes.thinking for tag in (one.opening, one.closing))
        searched = [*_RESULT_TAGS, *thinking]  # templates look for these in messages
        literals = self._convention(uses_tools=True).literals if added else ()
        markers = {part for text in literals for part in (text.strip(), *atoms(text)) if len(part) > 1}
        tags = Controls({one: token for one, token in added.items() if one in markers or _TAG.fullmatch(one)})
        if tags.tokens:
            found = tags.within(
                source, capabilities.attempt(SYSTEM, QUESTION, ANSWER, FOLLOW_UP), *searched, *literals
            )
            tags = Controls({spelling: added[spelling] for spelling in found})
        return Reserved.of(self._controls, tags, [tag for tag in searched if tag in source])

    def render(self, chat: Chat, reply_format: JsonFormat | None) -> Rendered:
        tools = (structs.replace(tool, parameters=without_blanks(tool.parameters)) for tool in chat.tools)
        chat, capabilities = structs.replace(chat, tools=tuple(tools)), self.capabilities
        escaper, warnings = self.escaper(), self._unsupported(chat)
        chat = self._with_known_effort(chat, warnings)
        uses_tools = bool(chat.tools) or any(message.tool_calls for message in chat.messages)
        convention = self._convention(uses_tools)
        expected = expect(chat, reply_format, warnings, parallel=uses_tools and capabilities.tools.parallel)
        turns, prefill = self._turns(chat, expected, escaper)
        prompt = self._prompt(chat, turns, escaper, warnings, uses_tools=uses_tools)
        skip_thinking = chat.think is False and capabilities.thinks and self._still_thinks(prompt)
        lead_in, phase = convention.lead_in(prompt, prefill, skip_thinking=skip_thinking)
        prompt += lead_in
        if escaper.lost_images(prompt):
            warnings.append(
                Warned("image_not_shown", "The chat template left out a message that has an image.")
            )
        expected = replace(
            expected, phase=phase, thinks=expected.is_free or capabilities.thinks_when(chat.think)
        )
        read = partial(convention.read, expected)
        free = Rendered(
            segments=escaper.segments(prompt),
            parser=Parser(read) if convention.literals else None,
            markers=self._controls.within(*convention.literals),
            warnings=tuple(warnings),
            thinking_budget=_budget(chat, convention, expected),
        )
        needed = depends_on_grammar(chat, expected)
        # With channels, only a grammar keeps the model from opening its thinking again.
        if not (needed or expected.tools or (free.thinking_budget and capabilities.channels)):
            return free
        return structs.replace(
            free,
            grammar=self._grammar(msgspec.json.encode(expected), uses_tools),
            parser=free.parser and Parser(read, streams_calls=True),
            fallback=None if needed else structs.replace(free, warnings=(*warnings, _NO_GRAMMAR)),
        )

    def _with_known_effort(self, chat: Chat, warnings: list[Warned]) -> Chat:
        """The nearest effort that the template does not refuse. Adds to `warnings`."""
        arguments = dict(chat.template_arguments)
        asked = arguments.pop(_EFFORT, chat.effort)
        takes = partial(self.capabilities.attempt, QUESTION, think=chat.think)
        if (
            not (isinstance(asked, str) and self.template.reads(_EFFORT))
            or takes(effort=asked)
            or not takes()
        ):
            return chat
        chat = structs.replace(chat, effort=asked, template_arguments=arguments)
        nearest = next((effort for effort in chat.other_efforts if takes(effort=effort)), None)
        used = f'"{nearest}"' if nearest else "its default"
        message = f'This model has no effort "{asked:.40}", so {used} is used.'
        warnings.append(Warned("effort_unsupported", message))
        return structs.replace(chat, effort=nearest)

    def _write_grammar(self, expectation: bytes, uses_tools: bool) -> str:
        convention, controls = self._convention(uses_tools), self._controls
        meaningful = controls.within(*convention.literals)
        ignored_controls = {
            token for name, token in controls.tokens.items() if name not in meaningful
        } - self._ends
        lark = Lark(controls, ignored_controls)
        return lark.finish(convention.grammar(msgspec.json.decode(expectation, type=Expectation), lark))

    def _convention(self, uses_tools: bool) -> Convention:
        if channels := self.capabilities.channels:
            return (
                ChannelConvention(channels)
                if isinstance(channels, ChannelSyntax)
                else MessageConvention(channels)
            )
        return TagConvention(self.capabilities.tags, self.capabilities.tools.codec if uses_tools else None)

    def _turns(self, chat: Chat, expected: Expectation, escaper: Escaper) -> tuple[list[Turn], Turn]:
        """The finished turns, and the start of the reply if the client has prefilled one."""
        turns = history.to_turns(chat.messages, escaper, self.capabilities)
        prefill = Turn("assistant")
        if turns and turns[-1].role == "assistant" and not turns[-1].calls:
            prefill = turns.pop()
        if prefill.content and not expected.is_free:
            raise BadRequestError(
                "A format or a required tool call cannot be enforced on a reply that is already begun.",
                "Remove the last message, the assistant's.",
            )
        return turns, prefill

    def _prompt(
        self, chat: Chat, turns: list[Turn], escaper: Escaper, warnings: list[Warned], *, uses_tools: bool
    ) -> str:
        """What the template writes. Adds to `warnings`."""
        capabilities = self.capabilities
        tools = () if chat.tool_choice == "none" else tuple(escaper.value(_tool(tool)) for tool in chat.tools)
        budget = {} if chat.thinking_budget is None else {_BUDGET: chat.thinking_budget}
        conversation = structs.replace(
            capabilities.blank,
            think=chat.think,
            effort=chat.effort and escaper.text(chat.effort),
            variables=capabilities.blank.variables | budget | escaper.value(chat.template_arguments),
            arguments_as_text=uses_tools and capabilities.tools.arguments_as_text,
        )

        def write(listed: tuple[Json, ...], unlisted: tuple[Json, ...]) -> str:
            def render(adapted: list[Turn]) -> str:
                return self.template.render(structs.replace(conversation, turns=tuple(adapted), tools=listed))

            adapted = history.adapt(turns, unlisted, capabilities)
            if uses_tools and capabilities.tools.content_may_be_inserted:
                return _with_text_before_calls(
                    render, adapted, escaper.mark(), capabilities.tools.codec.trigger
                )
            return render(adapted)

        if tools and capabilities.tools.lists_tools:
            try:
                return write(tools, ())
            except TemplateError:  # some walk through each schema, and trip on as little as a nullable type
                warnings.append(_TOOLS_NOT_LISTED)
        return write((), tools)

    def _still_thinks(self, prompt: str) -> bool:
        """Whether thinking must be closed for the model, because the template did not turn it off."""
        tags = self.capabilities.tags
        opened = tags is not None and prompt.rstrip().endswith(tags.opening)
        return opened or bool(self.capabilities.channels) or not self.capabilities.has_thinking_switch

    def _unsupported(self, chat: Chat) -> list[Warned]:
        """Warn of what the request asks for and the template will not do."""
        warnings = []
        if self.capabilities.ignores_messages:
            warnings.append(Warned("messages_not_shown", "The chat template leaves the user's messages out."))
        if chat.think and not self.capabilities.may_think:
            warnings.append(
                Warned("thinking_unsupported", "This model's chat template has no thinking to turn on.")
            )
        elif chat.effort and chat.think is not False and not self.template.reads(_EFFORT):
            warnings.append(Warned("effort_unsupported", "This model has no levels of reasoning effort."))
        warnings += self._unused_arguments(chat)
        roles = (message.custom_role for message in chat.messages if message.custom_role)
        if unread := next((role for role in roles if not self.capabilities.reads_role(role)), None):
            message = (
                f'The chat template has no role "{unread:.40}", so such messages are shown as the user\'s.'
            )
            warnings.append(Warned("role_not_supported", message))
        if chat.tools and chat.tool_choice != "none" and self.capabilities.tools.unknown_syntax:
            message = (
                "This model's own syntax for tool calls is not known, so it is asked to use a generic one."
            )
            warnings.append(Warned("generic_tool_calls", message))
        if any(history.arguments_of(call) is None for past in chat.messages for call in past.tool_calls):
            message = "An earlier tool call's arguments are not a JSON object, so the model is shown none."
            warnings.append(Warned("arguments_not_shown", message))
        if any(past.tool_calls and past.text.strip() for past in chat.messages) and (
            self.capabilities.tools.drops_content and not self.capabilities.tools.content_may_be_inserted
        ):
            message = "The chat template leaves out the text that the assistant wrote beside a tool call."
            warnings.append(Warned("text_not_shown", message))
        return warnings

    def _unused_arguments(self, chat: Chat) -> Iterator[Warned]:
        for name in chat.template_arguments:
            if name in _FIXED_VARIABLES or not (self.template.reads(name) or name == _BUDGET):
                message = f'The template argument "{name}" has no effect on this chat template.'
                yield Warned("template_argument_unused", message)


def _with_text_before_calls(
    render: Callable[[list[Turn]], str], turns: list[Turn], mark: str, tag: str
) -> str:
    """Put the text that a template leaves out where the model wrote it, before the `tag` of its calls.

    The turn's position, between two marks in its first call's name, shows where the template has put it.
    """
    marked = list(turns)
    for position, turn in enumerate(turns):
        if turn.calls and turn.content.strip():
            first = structs.replace(turn.calls[0], name=f"{mark}{position}{mark}{turn.calls[0].name}")
            marked[position] = structs.replace(turn, calls=(first, *turn.calls[1:]))
    *parts, rest = render(marked).split(mark)
    written = []
    for part, number in zip(parts[::2], parts[1::2], strict=True):
        before, found, after = part.rpartition(tag)
        written += [before, turns[int(number)].content, found, after]
    return "".join([*written, rest])


def _budget(chat: Chat, convention: Convention, expected: Expectation) -> ThinkingBudget | None:
    tokens = chat.template_arguments.get(_BUDGET, chat.thinking_budget)
    if not (isinstance(tokens, int) and tokens >= 0 and convention.tags and expected.may_think):
        return None
    opening = "" if expected.phase == "thinking" else convention.tags.opening
    return ThinkingBudget(tokens=tokens, opening=opening, closing=convention.tags.closing)


def _tool(tool: Tool) -> Json:
    """Templates take `properties` for granted. In all else the schema is as the client sent it."""
    parameters = tool.parameters or {"type": "object"}
    if "properties" not in parameters:
        parameters = {**parameters, "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }
