"""From a list of input items to a conversation."""

from collections.abc import Iterator

from msgspec import structs

from moorage.plugins.openai.responses import wire
from moorage.plugins.openai.tools import custom_arguments, flat_name
from moorage.sdk import BadRequestError, Image, Message, ToolCall
from moorage.sdk.web import inline_image, paragraphs


def messages_of(body: wire.ResponsesBody) -> tuple[Message, ...]:
    """Here an assistant's reasoning, text and calls are separate items. Templates want them as one turn."""
    items = (wire.Turn(role="user", content=body.input),) if isinstance(body.input, str) else body.input
    messages = [Message(role="system", content=(body.instructions,))] if body.instructions else []
    for at, item in enumerate(items):
        message = _message(item, f"input[{at}]")
        if messages and messages[-1].role == message.role == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
    if not messages:
        raise BadRequestError('"input" is required.', "Give a text, or a list of items.", field="input")
    return tuple(messages)


def _message(item: wire.InputItem, path: str) -> Message:
    match item:
        case wire.Turn():
            role = "system" if item.role == "developer" else item.role
            return Message(role=role, content=paragraphs(_parts(item.content, f"{path}.content")))
        case wire.ReasoningItem():
            thoughts = item.content or item.summary
            return Message(role="assistant", thinking="\n\n".join(thought.text for thought in thoughts))
        case wire.FunctionCall():
            return _calling(item, item.arguments)
        case wire.CustomCall():
            return _calling(item, custom_arguments(item.input))
    content = paragraphs(_parts(item.output, f"{path}.output"))
    name = flat_name(item.name, item.namespace) if item.name else ""
    return Message(role="tool", content=content, tool_call_id=item.call_id, name=name)


def _calling(item: wire.Call, arguments: str) -> Message:
    call = ToolCall(id=item.call_id, name=flat_name(item.name, item.namespace), arguments=arguments)
    return Message(role="assistant", tool_calls=(call,))


def _parts(content: wire.Content, path: str) -> Iterator[str | Image]:
    if isinstance(content, str):
        yield content
        return
    for part in content:
        if isinstance(part, wire.InputImage):
            yield inline_image(part.image_url, path)
        else:
            yield part.refusal if isinstance(part, wire.Refusal) else part.text


def _joined(first: Message, second: Message) -> Message:
    gap = ("\n\n",) if first.text and second.text else ()
    return structs.replace(
        first,
        content=(*first.content, *gap, *second.content),
        thinking=first.thinking + second.thinking,
        tool_calls=first.tool_calls + second.tool_calls,
    )
