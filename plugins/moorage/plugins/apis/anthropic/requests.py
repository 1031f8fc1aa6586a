"""From a Messages body to a neutral request."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

from msgspec import structs

from moorage.plugins.apis.anthropic import wire
from moorage.plugins.apis.anthropic.tools import Toolbox
from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.neutral import (
    arguments_text,
    message_from,
    paragraphs,
    placeholder,
    token_limit,
    without_billing,
)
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
from moorage.sdk.web import Exchange, FieldReader, quoted

_REMINDER = re.compile(r"\s*<system-reminder>.*</system-reminder>\s*", re.DOTALL)
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_THINK = {"enabled": True, "disabled": False}
"""The other kinds leave it to the model."""


def read_body(exchange: Exchange) -> wire.MessagesBody:
    """Claude Code always sends a context edit that keeps all thinking, and so needs no warning."""
    match exchange.body.get("context_management"):
        case {"edits": [] | [{"keep": "all"}]}:
            del exchange.body["context_management"]
    return exchange.read(wire.MessagesBody)


def request_of(exchange: Exchange, body: wire.MessagesBody) -> GenerateRequest:
    toolbox = Toolbox(exchange.fields, body.tools)
    turns = [
        message
        for at, turn in enumerate(body.messages)
        for message in _messages(
            exchange.fields, toolbox, turn, f"messages[{at}]", last=turn is body.messages[-1]
        )
    ]
    toolbox.load(body.tool_choice.name)
    tools = toolbox.offered
    configs = [*(turn.output_config for turn in reversed(body.messages)), body.output_config]
    effort = next((config.effort for config in configs if config.effort), None)
    chat = Chat(
        messages=without_billing((*_system(body.system), *turns)),
        tools=tools,
        tool_choice=_CHOICES[body.tool_choice.type],
        tool_name=_tool_name(body.tool_choice, tools),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        think=_THINK.get(body.thinking.type) if body.thinking else False,
        # "high" is this API's default, which Claude Code always spells out.
        effort=None if effort == "high" else effort,
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
    )
    shape = next((config.format for config in configs if config.format), body.output_format)
    return GenerateRequest(
        model=body.model,
        input=chat,
        options=_options(exchange.fields, body),
        format=JsonFormat(shape.schema) if shape else None,
        lora=body.lora,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )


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
    text = "\n\n".join(filter(None, texts))
    return [Message(role="system", content=(text,))] if text else []


def _messages(
    fields: FieldReader, toolbox: Toolbox, turn: wire.MessageParam, path: str, *, last: bool
) -> Iterator[Message]:
    """Here tool results are blocks of a user's turn. Templates want each as a turn, ahead of the rest."""
    message = message_from(turn.role)
    if isinstance(turn.content, str):
        yield structs.replace(message, content=(turn.content,))
        return
    blocks = _blocks(fields, toolbox, wire.AnyBlock, turn.content, path, message.role, last=last)
    results = [block for block in blocks if isinstance(block, wire.ToolResultBlock)]
    others = [block for block in blocks if not isinstance(block, wire.ToolResultBlock)]
    # Claude Code's reminders are not the user speaking, at which templates drop the thinking of a tool loop.
    only_reminds = all(isinstance(block, str) and _REMINDER.fullmatch(block) for block in others)
    for result in results:
        given = result.content
        content = (
            [given]
            if isinstance(given, str)
            else _blocks(fields, toolbox, wire.Material, given, path, "tool")
        )
        content += others if only_reminds and result is results[-1] else []
        failed = ("Error: ",) if result.is_error else ()
        yield Message(role="tool", content=failed + paragraphs(content), tool_call_id=result.tool_use_id)
    if results and only_reminds:
        return
    yield structs.replace(
        message,
        content=paragraphs(block for block in blocks if isinstance(block, str | Image)),
        thinking="".join(block.thinking for block in blocks if isinstance(block, wire.ThinkingBlock)),
        tool_calls=tuple(
            ToolCall(id=block.id, name=block.name, arguments=arguments_text(block.input))
            for block in blocks
            if isinstance(block, wire.ToolUseBlock)
        ),
    )


def _blocks(
    fields: FieldReader,
    toolbox: Toolbox,
    kind: Any,
    given: Iterable[wire.Json],
    path: str,
    role: str,
    *,
    last: bool = False,
) -> list[Any]:
    """Texts and images, and the blocks that are more than those."""

    def read(block: wire.Json, place: str) -> list[Any]:
        known = fields.read(kind, block, place)
        if isinstance(known, wire.ToolChange):
            return [toolbox.change(known, place)]
        if isinstance(known, wire.ToolReferenceBlock | wire.ToolUseBlock):
            toolbox.load(known.name if isinstance(known, wire.ToolUseBlock) else known.tool_name)
        return _parts(known, place) if isinstance(known, wire.Material) else [known]

    return [
        part
        for at, block in enumerate(given)
        for part in fields.salvage(
            partial(read, block, f"{path}.content[{at}]"), latest=last and role == "user"
        )
        or [placeholder(role, block.get("type"))]
    ]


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
