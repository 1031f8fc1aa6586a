"""From a Messages body to a neutral request."""

from collections.abc import Iterable, Iterator
from typing import Literal

from moorage.plugins.anthropic import wire
from moorage.sdk import (
    BadRequestError,
    Chat,
    GenerateRequest,
    Image,
    JsonFormat,
    Message,
    Options,
    Tool,
    ToolCall,
)
from moorage.sdk.web import (
    Exchange,
    FieldReader,
    arguments_text,
    inline_image,
    paragraphs,
    quoted,
    token_limit,
)

_BILLING = "x-anthropic-billing-header:"
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_THINK = {"enabled": True, "disabled": False}
"""The other kinds leave it to the model."""


def request_of(exchange: Exchange, body: wire.MessagesBody) -> GenerateRequest:
    tools = tuple(_tools(exchange.fields, body.tools))
    turns = (
        message for at, turn in enumerate(body.messages) for message in _messages(turn, f"messages[{at}]")
    )
    chat = Chat(
        messages=(*_system(body.system), *turns),
        tools=tools,
        tool_choice=_CHOICES[body.tool_choice.type],
        tool_name=_tool_name(body.tool_choice, tools),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        think=_THINK.get(body.thinking.type) if body.thinking else False,
        # "high" is this API's default, which Claude Code always spells out.
        effort=None if body.output_config.effort == "high" else body.output_config.effort,
        template_arguments=_budget(body),
    )
    shape = body.output_config.format or body.output_format
    return GenerateRequest(
        model=body.model,
        input=chat,
        options=_options(exchange.fields, body),
        format=JsonFormat(shape.schema) if shape else None,
        warnings=exchange.warnings(),
    )


def _budget(body: wire.MessagesBody) -> wire.Json:
    """Only a template can pass a budget on to the model. One that `max_tokens` enforces needs no passing."""
    budget = body.thinking.budget_tokens if body.thinking and body.thinking.type != "disabled" else None
    if budget is None or (body.max_tokens is not None and body.max_tokens <= budget + 1):
        return {}
    return {"thinking_budget": budget}


def _options(fields: FieldReader, body: wire.MessagesBody) -> Options:
    """A limit beyond the context is no error: the reply ends where the context does."""
    given = {
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_k": body.top_k,
        "stop": [stop for stop in body.stop_sequences if stop],
        "num_predict": token_limit(body.max_tokens),
    }
    return fields.read(Options, given)


def _system(given: str | tuple[wire.TextBlock, ...]) -> list[Message]:
    texts = [given] if isinstance(given, str) else [block.text for block in given]
    # Claude Code's billing line differs in each request, and would defeat the prefix cache from token one.
    kept = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    text = "\n\n".join(text for text in kept if text)
    return [Message(role="system", content=(text,))] if text else []


def _messages(turn: wire.Turn, path: str) -> Iterator[Message]:
    """Here tool results are blocks of a user's turn. Templates want each as a turn, ahead of the rest."""
    if isinstance(turn.content, str):
        yield Message(role=turn.role, content=(turn.content,))
        return
    results = [block for block in turn.content if isinstance(block, wire.ToolResultBlock)]
    for result in results:
        content = _content(result.content, path)
        failed = ("Error: ",) if result.is_error else ()
        yield Message(role="tool", content=failed + content, tool_call_id=result.tool_use_id)
    if results and len(results) == len(turn.content):
        return
    yield Message(
        role=turn.role,
        content=_content([block for block in turn.content if isinstance(block, wire.Material)], path),
        thinking="".join(block.thinking for block in turn.content if isinstance(block, wire.ThinkingBlock)),
        tool_calls=tuple(
            ToolCall(id=block.id, name=block.name, arguments=arguments_text(block.input))
            for block in turn.content
            if isinstance(block, wire.ToolUseBlock)
        ),
    )


def _content(blocks: str | Iterable[wire.Material], path: str) -> tuple[str | Image, ...]:
    if isinstance(blocks, str):
        return (blocks,)
    return paragraphs(part for block in blocks for part in _parts(block, path))


def _parts(block: wire.Material, path: str) -> list[str | Image]:
    match block:
        case wire.TextBlock():
            return [block.text]
        case wire.ImageBlock(source=source):
            return [inline_image(source.url if isinstance(source, wire.UrlSource) else source.data, path)]
        case wire.SearchResultBlock():
            return [block.title, block.source, *(text.text for text in block.content)]
        case wire.ToolReferenceBlock():
            return [f"The tool {block.tool_name} is available."]
    inner = block.source.data if isinstance(block.source, wire.TextSource) else block.source.content
    parts = [inner] if isinstance(inner, str) else [part for each in inner for part in _parts(each, path)]
    return [block.title, block.context, *parts]


def _tools(fields: FieldReader, given: Iterable[wire.Json]) -> Iterator[Tool]:
    for at, entry in enumerate(given):
        if (kind := entry.get("type") or "custom") != "custom":
            message = f"The tool of type {quoted(kind)} was left out: only Anthropic's models know it."
            fields.warn("hosted_tool", message)
            continue
        tool = fields.read(wire.ClientTool, entry, f"tools[{at}]")
        examples = (f"Example input: {arguments_text(each)}" for each in tool.input_examples)
        description = "\n".join((tool.description, *examples))
        yield Tool(name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict)


def _tool_name(choice: wire.ToolChoice, tools: tuple[Tool, ...]) -> str | None:
    if choice.type == "any" and not tools:
        raise BadRequestError(
            '"tool_choice" requires a call, but the request has no tool with an input_schema.',
            'Add one, or use "auto".',
            field="tool_choice",
        )
    if choice.type == "tool" and all(tool.name != choice.name for tool in tools):
        raise BadRequestError(
            f'"tool_choice" names {quoted(choice.name)}, which is not among the tools with an input_schema.',
            "Name one of them.",
            field="tool_choice",
        )
    return choice.name if choice.type == "tool" else None
