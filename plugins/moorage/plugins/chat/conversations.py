"""Renders conversations through one template."""

from collections.abc import Iterator
from functools import partial

from msgspec import structs

from moorage.plugins.chat import history
from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.expectations import expect
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.grammars.schemas import without_nulls
from moorage.plugins.chat.habits import Habits
from moorage.plugins.chat.replies.convention import Convention, TagConvention
from moorage.plugins.chat.replies.families import THINKING_TAGS
from moorage.plugins.chat.replies.harmony import Harmony
from moorage.plugins.chat.replies.parser import Parser
from moorage.plugins.chat.shield import Shield, risky_characters
from moorage.plugins.chat.templates.base import Json, Template, TemplateError, Turn
from moorage.sdk import BadRequestError, Chat, JsonFormat, Rendered, Tool, Vocabulary, Warned

_LEGIBLE_TAGS = (
    "<tool_response>",
    "</tool_response>",
    *(tag for tags in THINKING_TAGS for tag in (tags.opening, tags.closing)),
)
_FIXED_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_TOOLS_NOT_LISTED = Warned(
    "tools_in_system_prompt",
    "The chat template failed on the tools' schemas, so the tools are listed in the system prompt instead.",
)
_NO_BUDGET = Warned(
    "thinking_budget_unsupported",
    "This model takes no budget for thinking, and may spend the whole token limit on it. "
    "Raise that limit, or turn thinking off.",
)


class Renderer:
    def __init__(self, template: Template, vocabulary: Vocabulary, controls: Controls) -> None:
        self.template = template
        self.habits = Habits(template, vocabulary)
        self._controls = controls
        self._risky = risky_characters(controls, [tag for tag in _LEGIBLE_TAGS if tag in template.source])

    def shield(self) -> Shield:
        return Shield(self._controls, self._risky)

    def render(self, chat: Chat, reply_format: JsonFormat | None) -> Rendered:
        tools = (structs.replace(tool, parameters=without_nulls(tool.parameters)) for tool in chat.tools)
        chat = structs.replace(chat, tools=tuple(tools))
        shield, warnings = self.shield(), self._unheeded(chat)
        uses_tools = bool(chat.tools) or any(message.tool_calls for message in chat.messages)
        convention = self._convention(uses_tools)
        turns, begun = self._turns(chat, reply_format, shield)
        prompt = self._prompt(chat, turns, shield, warnings, uses_tools=uses_tools)
        skip_thinking = chat.think is False and self.habits.thinks and self._still_thinks(prompt)
        lead_in, phase = convention.lead_in(prompt, begun, skip_thinking=skip_thinking)
        prompt += lead_in
        if shield.lost_images(prompt):
            warnings.append(
                Warned("image_not_shown", "The chat template left out a message that has an image.")
            )
        parallel = uses_tools and self.habits.tools.parallel
        expected = expect(chat, reply_format, phase, parallel=parallel, warnings=warnings)
        lark = Lark(self._controls)
        return Rendered(
            segments=shield.segments(prompt),
            grammar=lark.finish(convention.grammar(expected, lark)) if expected.enforced else None,
            parser=Parser(partial(convention.read, expected)) if convention.literals else None,
            markers=self._controls.within(*convention.literals),
            warnings=tuple(warnings),
        )

    def _convention(self, uses_tools: bool) -> Convention:
        if self.habits.uses_channels:
            return Harmony()
        return TagConvention(self.habits.tags, self.habits.tools.syntax if uses_tools else None)

    def _turns(self, chat: Chat, reply_format: JsonFormat | None, shield: Shield) -> tuple[list[Turn], Turn]:
        """The turns that are over, and as much of the reply as the client has written itself."""
        turns = history.to_turns(chat.messages, shield, self.habits)
        begun = Turn("assistant")
        if turns and turns[-1].role == "assistant" and not turns[-1].calls:
            begun = turns.pop()
        if begun.content and (reply_format or chat.tool_choice == "required"):
            raise BadRequestError(
                "A format or a required tool call cannot be enforced on a reply that is already begun.",
                "Remove the last message, the assistant's.",
            )
        return turns, begun

    def _prompt(
        self, chat: Chat, turns: list[Turn], shield: Shield, warnings: list[Warned], *, uses_tools: bool
    ) -> str:
        """What the template writes. Adds to `warnings`."""
        habits = self.habits
        tools = () if chat.tool_choice == "none" else tuple(shield.value(_tool(tool)) for tool in chat.tools)
        conversation = structs.replace(
            habits.blank,
            think=chat.think,
            effort=chat.effort and shield.text(chat.effort),
            variables=habits.blank.variables | shield.value(chat.template_arguments),
            arguments_as_text=uses_tools and habits.tools.arguments_as_text,
        )

        def write(listed: tuple[Json, ...], unlisted: tuple[Json, ...]) -> str:
            adapted = tuple(history.adapt(turns, unlisted, habits))
            return self.template.render(structs.replace(conversation, turns=adapted, tools=listed))

        if tools and habits.tools.lists_tools:
            try:
                return write(tools, ())
            except TemplateError:  # some walk through each schema, and trip on as little as a nullable type
                warnings.append(_TOOLS_NOT_LISTED)
        return write((), tools)

    def _still_thinks(self, prompt: str) -> bool:
        """Whether thinking must be closed for the model, because the template did not turn it off."""
        tags = self.habits.tags
        opened = tags is not None and prompt.rstrip().endswith(tags.opening)
        return opened or self.habits.uses_channels or not self.habits.has_thinking_switch

    def _unheeded(self, chat: Chat) -> list[Warned]:
        """Warn of what the request asks for and the template will not do."""
        warnings = []
        if self.habits.ignores_messages:
            warnings.append(Warned("messages_not_shown", "The chat template leaves the user's messages out."))
        if chat.think and not self.habits.may_think:
            warnings.append(
                Warned("thinking_unsupported", "This model does not think, so it answers directly.")
            )
        elif chat.effort and chat.think is not False and not self.template.reads("reasoning_effort"):
            warnings.append(Warned("effort_unsupported", "This model has no levels of reasoning effort."))
        warnings += self._unused_arguments(chat)
        if chat.tools and chat.tool_choice != "none" and self.habits.tools.foreign:
            message = (
                "This model's own syntax for tool calls is not known, so it is asked to use a generic one."
            )
            warnings.append(Warned("generic_tool_calls", message))
        if any(history.arguments_of(call) is None for past in chat.messages for call in past.tool_calls):
            message = "An earlier tool call's arguments are not a JSON object, so the model is shown none."
            warnings.append(Warned("arguments_not_shown", message))
        return warnings

    def _unused_arguments(self, chat: Chat) -> Iterator[Warned]:
        for name in chat.template_arguments:
            if name not in _FIXED_VARIABLES and self.template.reads(name):
                continue
            if name != "thinking_budget":
                message = f'The template argument "{name}" has no effect on this chat template.'
                yield Warned("template_argument_unused", message)
            elif chat.think is not False and self.habits.may_think:
                yield _NO_BUDGET


def _tool(tool: Tool) -> Json:
    """Templates take `properties` for granted. In all else the schema is as the client sent it."""
    parameters = tool.parameters or {"type": "object"}
    if "properties" not in parameters:
        parameters = {**parameters, "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }
