"""Works out what a request wants of the reply."""

from dataclasses import replace

from moorage.plugins.chat.grammars import gbnf
from moorage.plugins.chat.grammars.enforcing import enforceable
from moorage.plugins.chat.grammars.schemas import ANY_OBJECT, arguments_schema
from moorage.plugins.chat.replies.convention import Expectation
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import BadRequestError, Chat, Completion, JsonFormat, Tool, Warned

MOST_CALLS = 16
"""Where a call is required: a small model may otherwise repeat one until its context ends."""
_MOST_NAMED = 8


def expect_format(
    source: Chat | Completion, wanted: JsonFormat | None, warnings: list[Warned]
) -> Expectation:
    """Adds to `warnings`."""
    if wanted is None:
        return Expectation(grammar=gbnf.to_lark(source.grammar) if source.grammar else None)
    if source.grammar:
        raise BadRequestError(
            "The request has both a grammar and a JSON format.", "Leave one out.", field="grammar"
        )
    schema, loss = _enforce(wanted.schema or ANY_OBJECT, "the reply's format", strict=wanted.strict)
    if loss:
        warnings.append(Warned("schema_not_enforced", loss))
    return Expectation(schema=schema)


def expect(chat: Chat, wanted: JsonFormat | None, warnings: list[Warned], *, parallel: bool) -> Expectation:
    """`parallel` is whether the model can make several calls at once. Adds to `warnings`."""
    expected, tools = expect_format(chat, wanted, warnings), {}
    for tool in _callable(chat):
        what = f'the tool "{tool.name}"'
        tools[tool.name], loss = _enforce(arguments_schema(tool.parameters), what, strict=tool.strict)
        if loss:
            warnings.append(Warned("tool_schema_not_enforced", loss))
    expected = replace(
        expected,
        tools=tools,
        strict=tuple(tool.name for tool in chat.tools if tool.strict),
        must_call=chat.tool_choice == "required",
        has_budget=chat.template_arguments.get("thinking_budget", chat.thinking_budget) is not None,
    )
    if not chat.parallel_tool_calls or chat.tool_name:
        return replace(expected, most_calls=1)
    return expected if expected.is_free else replace(expected, most_calls=MOST_CALLS if parallel else 1)


def depends_on_grammar(chat: Chat, expected: Expectation) -> bool:
    """Whether the request was promised something that only a grammar can give."""
    if expected.tools:
        return not expected.is_free or expected.most_calls == 1 or any(tool.strict for tool in chat.tools)
    # The tools are hidden, but a model that sees past calls will copy them.
    return expected.has_format or (
        chat.tool_choice == "none" and any(past.tool_calls for past in chat.messages)
    )


def _enforce(schema: Json, what: str, *, strict: bool) -> tuple[Json, str]:
    """The schema for the grammar, and a sentence on what it lacks."""
    enforced, lost = enforceable(schema)
    if not lost:
        return enforced, ""
    loss = f"In the schema of {what}, this cannot be enforced: {', '.join(lost[:_MOST_NAMED])}."
    if strict:
        raise BadRequestError(loss, "Remove that from it, or leave `strict` off to have the rest enforced.")
    return enforced, f"{loss} The rest is."


def _callable(chat: Chat) -> list[Tool]:
    names = [tool.name for tool in chat.tools]
    if not all(name and name == name.strip() for name in names):
        raise BadRequestError("A tool's name is empty, or has space around it.", "Correct it.", field="tools")
    if chat.tool_choice == "none":
        return []
    tools = [tool for tool in chat.tools if chat.tool_name in (None, tool.name)]
    if chat.tool_choice == "required" and not tools:
        wanted = f'the tool "{chat.tool_name}"' if chat.tool_name else "a tool"
        raise BadRequestError(
            f"tool_choice asks for {wanted}, and the request has no such tool.",
            "Add it to `tools`.",
            field="tool_choice",
        )
    return tools
