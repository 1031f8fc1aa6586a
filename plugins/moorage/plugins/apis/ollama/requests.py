"""From Ollama's bodies to neutral requests."""

from functools import partial
from typing import TypeVar

from msgspec import structs

from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.neutral import arguments_text, message_from, placeholder, without_billing
from moorage.plugins.apis.ollama import wire
from moorage.plugins.apis.ollama.options import gather_options
from moorage.sdk import (
    BadRequestError,
    Chat,
    Completion,
    Image,
    JsonFormat,
    Message,
    Options,
    Request,
    Tool,
    ToolCall,
)
from moorage.sdk.config import parse_seconds
from moorage.sdk.web import Exchange, FieldReader, quoted

_L = TypeVar("_L", bound=wire.Loading)


def read(exchange: Exchange, kind: type[_L]) -> tuple[_L, Request]:
    """The body, and the part of it that every request for a loaded model has."""
    gather_options(exchange)
    body = exchange.read(kind)
    if not body.options.use_mmap:
        exchange.fields.warn("unsupported_field", '"options.use_mmap" has no effect. Weights are mapped.')
    options = Options(**{name: getattr(body.options, name) for name in Options.__struct_fields__})
    return body, Request(
        model=model_name(body), options=options, keep_alive=_keep_alive(body.keep_alive), extra=exchange.extra
    )


def model_name(body: wire.Named) -> str:
    if not (name := body.model or body.name):
        raise BadRequestError('"model" is required.', "Name one that /api/tags lists.", field="model")
    return name


def _keep_alive(value: float | str | None) -> float | None:
    try:
        return None if value is None else parse_seconds(value)
    except BadRequestError as error:
        raise BadRequestError(
            f'"keep_alive" is {quoted(value)}, which is not a duration.',
            'Give seconds, or text such as "10m"; 0 unloads at once, and -1 keeps the model for ever.',
            field="keep_alive",
        ) from error


def prompt_of(fields: FieldReader, body: wire.GenerateBody) -> Chat | Completion:
    images = tuple(filter(None, (_image(fields, image, "images", latest=True) for image in body.images)))
    if body.raw and (body.system or body.template or body.context):
        raise BadRequestError(
            'A "raw" prompt takes no "system", "template" or "context".', "Leave those out.", field="raw"
        )
    if body.raw or body.suffix:
        return Completion(
            text=body.prompt, raw=body.raw, suffix=body.suffix, images=images, grammar=body.grammar
        )
    system = [Message(role="system", content=(body.system,))] if body.system else []
    user = Message(role="user", content=(*images, body.prompt))
    messages = without_billing((*system, user))
    return _with_thinking(Chat(messages=messages, template=body.template, grammar=body.grammar), body)


def conversation_of(fields: FieldReader, body: wire.ChatBody) -> Chat:
    messages = without_billing(
        _message(fields, turn, f"messages[{at}]", last=turn is body.messages[-1])
        for at, turn in enumerate(body.messages)
    )
    tools = tuple(Tool(**structs.asdict(tool.function)) for tool in body.tools)
    return _with_thinking(Chat(messages=messages, tools=tools, grammar=body.grammar), body)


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


def _image(fields: FieldReader, text: str, path: str, *, latest: bool) -> Image | None:
    """Clients send an empty one for none."""
    return fields.salvage(partial(inline_image, text, path), latest=latest and bool(text))


def _message(fields: FieldReader, turn: wire.ChatMessage, path: str, *, last: bool) -> Message:
    message = message_from(turn.role)
    role = message.role
    images = (
        _image(fields, image, f"{path}.images", latest=last and role == "user") or placeholder(role, "image")
        for image in turn.images
    )
    return structs.replace(
        message,
        content=(*images, turn.content),
        thinking=turn.thinking,
        tool_calls=tuple(_call(call) for call in turn.tool_calls),
        tool_call_id=turn.tool_call_id,
        name=turn.tool_name or turn.name,
    )


def _call(call: wire.Call) -> ToolCall:
    return ToolCall(id=call.id, name=call.function.name, arguments=arguments_text(call.function.arguments))
