"""From Ollama's bodies to neutral requests."""

from typing import Any, Literal, TypeVar

from msgspec import structs

from moorage.plugins.ollama import wire
from moorage.sdk import (
    BadRequestError,
    Chat,
    Completion,
    JsonFormat,
    Message,
    Options,
    Request,
    Tool,
    ToolCall,
)
from moorage.sdk.quantities import parse_seconds
from moorage.sdk.web import Exchange, arguments_text, inline_image, quoted, token_limit

_L = TypeVar("_L", bound=wire.Loading)

_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def read(exchange: Exchange, kind: type[_L]) -> tuple[_L, Request]:
    """The body, and the part of it that every request for a loaded model has."""
    _gather_options(exchange)
    body = exchange.read(kind)
    if not body.options.use_mmap:
        exchange.fields.warn("unsupported_field", '"options.use_mmap" has no effect. Weights are mapped.')
    options = Options(**{name: getattr(body.options, name) for name in Options.__struct_fields__})
    return body, Request(model=model_name(body), options=options, keep_alive=_keep_alive(body.keep_alive))


def model_name(body: wire.Named) -> str:
    if not (name := body.model or body.name):
        raise BadRequestError('"model" is required.', "Name one that /api/tags lists.", field="model")
    return name


def _gather_options(exchange: Exchange) -> None:
    """Move options that were put at the top level to where they belong, however that is capitalised."""
    key = max((key for key in exchange.body if key.lower() == "options"), default="options")
    options = exchange.body.get(key) or {}
    if not isinstance(options, dict):
        return
    for name in Options.__struct_fields__:
        if (value := exchange.body.pop(name, None)) in (None, "", [], {}):
            continue
        outcome = "was applied" if options.get(name) is None else "yielded to the one there"
        exchange.fields.warn("misplaced_option", f'"{name}" belongs in "options". It {outcome}.')
        if options.get(name) is None:
            options[name] = value
    _settle_spellings(options)
    exchange.body[key] = options


def _settle_spellings(options: dict[str, Any]) -> None:
    if isinstance(options.get("num_predict"), int):
        options["num_predict"] = token_limit(options["num_predict"])
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if isinstance(options.get("stop"), list):
        options["stop"] = [stop for stop in options["stop"] if stop != ""]
    for name in ("num_ctx", "num_batch", "num_thread"):
        if options.get(name) in (0, -1):  # how clients spell "the default"
            del options[name]


def _keep_alive(value: float | str | None) -> float | None:
    try:
        return None if value is None else parse_seconds(value)
    except BadRequestError as error:
        raise BadRequestError(
            f'"keep_alive" is {quoted(value)}, which is not a duration.',
            'Give seconds, or text such as "10m"; 0 unloads at once, and -1 keeps the model for ever.',
            field="keep_alive",
        ) from error


def prompt_of(body: wire.GenerateBody) -> Chat | Completion:
    images = tuple(inline_image(image, "images") for image in body.images)
    if body.raw and (body.system or body.template or body.context):
        raise BadRequestError(
            'A "raw" prompt takes no "system", "template" or "context".', "Leave those out.", field="raw"
        )
    if body.raw or body.suffix:
        return Completion(text=body.prompt, raw=body.raw, suffix=body.suffix, images=images)
    system = [Message(role="system", content=(body.system,))] if body.system else []
    user = Message(role="user", content=(*images, body.prompt))
    return _with_thinking(Chat(messages=(*system, user), template=body.template), body)


def conversation_of(body: wire.ChatBody) -> Chat:
    messages = tuple(_message(turn, f"messages[{at}]") for at, turn in enumerate(body.messages))
    tools = tuple(Tool(**structs.asdict(tool.function)) for tool in body.tools)
    return _with_thinking(Chat(messages=messages, tools=tools), body)


def format_of(body: wire.Generating) -> JsonFormat | None:
    if body.format is None:
        return None
    return JsonFormat(body.format if isinstance(body.format, dict) else None)


def logprobs_of(body: wire.Generating) -> int | None:
    return body.top_logprobs if body.logprobs or body.top_logprobs else None


def _with_thinking(chat: Chat, body: wire.Generating) -> Chat:
    if isinstance(body.think, str):
        return structs.replace(chat, think=True, effort=body.think)
    return structs.replace(chat, think=body.think)


def _message(turn: wire.Turn, path: str) -> Message:
    if (role := _ROLES.get(turn.role.lower())) is None:
        raise BadRequestError(
            f'"{path}.role" is {quoted(turn.role)}.',
            'Use "system", "user", "assistant" or "tool".',
            field=f"{path}.role",
        )
    images = (inline_image(image, f"{path}.images") for image in turn.images)
    return Message(
        role=role,
        content=(*images, turn.content),
        thinking=turn.thinking,
        tool_calls=tuple(_call(call) for call in turn.tool_calls),
        tool_call_id=turn.tool_call_id,
        name=turn.tool_name or turn.name,
    )


def _call(call: wire.Call) -> ToolCall:
    return ToolCall(id=call.id, name=call.function.name, arguments=arguments_text(call.function.arguments))
