"""Works out what a request wants of the reply, and whether that takes a grammar."""

from moorage.plugins.chat.grammars.schemas import ANY_OBJECT, arguments_schema, enforceable
from moorage.plugins.chat.replies.convention import Expectation, Phase
from moorage.plugins.chat.templates.base import Json
from moorage.sdk import BadRequestError, Chat, JsonFormat, Tool, Warned

MOST_CALLS = 16
"""In one reply under a grammar, where a small model may otherwise repeat a call until its context ends."""


def format_schema(reply_format: JsonFormat | None) -> Json | None:
    if reply_format is None:
        return None
    return enforceable(reply_format.schema or ANY_OBJECT, "The schema of the reply's format")


def expect(
    chat: Chat, reply_format: JsonFormat | None, phase: Phase, *, parallel: bool, warnings: list[Warned]
) -> Expectation:
    """`parallel` is whether the model can make several calls at once. Adds to `warnings`."""
    tools = _callable(chat)
    schema = format_schema(reply_format)
    must_call = chat.tool_choice == "required"
    if tools:
        enforced = must_call or not chat.parallel_tool_calls or any(tool.strict for tool in tools)
    else:  # the tools are hidden, but a model that sees past calls will copy them
        enforced = chat.tool_choice == "none" and any(message.tool_calls for message in chat.messages)
    enforced = enforced or schema is not None
    return Expectation(
        phase=phase,
        tools={tool.name: _arguments(tool, warnings) if enforced else tool.parameters for tool in tools},
        must_call=must_call,
        most_calls=MOST_CALLS if parallel and chat.parallel_tool_calls and not chat.tool_name else 1,
        schema=schema,
        enforced=enforced,
    )


def _callable(chat: Chat) -> list[Tool]:
    names = [tool.name for tool in chat.tools]
    if not all(name and name == name.strip() for name in names):
        raise BadRequestError("A tool's name is empty, or has space around it.", "Correct it.", field="tools")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise BadRequestError(f'Two tools are named "{twice}".', "Rename one.", field="tools")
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


def _arguments(tool: Tool, warnings: list[Warned]) -> Json:
    """Only a strict tool was promised its schema. For another, a call with any object is still a call."""
    try:
        return enforceable(arguments_schema(tool.parameters), f'The schema of the tool "{tool.name}"')
    except BadRequestError as error:
        if tool.strict:
            raise
        warnings.append(Warned("tool_schema_not_enforced", f"{error.cause} Its arguments may be any object."))
        return ANY_OBJECT
