"""From a list of input items to a conversation."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import structs

from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.neutral import arguments_text, message_from, paragraphs, placeholder
from moorage.plugins.apis.openai.common import Json
from moorage.plugins.apis.openai.responses import wire
from moorage.plugins.apis.openai.responses.store import Store
from moorage.plugins.apis.openai.tools import SEARCH, Toolbox, custom_arguments, flat_name
from moorage.sdk import BadRequestError, Image, Message, ToolCall
from moorage.sdk.web import Exchange, FieldReader, quoted

_GONE = "Stored responses are kept in memory, for as long as there is room, and each API key has its own."


class PreviousResponseError(BadRequestError):
    code = "previous_response_not_found"


async def items_of(exchange: Exchange, body: wire.ResponsesBody, store: Store) -> list[Json]:
    """The whole conversation: that of the previous response, then the input with its references resolved."""
    key, items = exchange.caller.key, []
    if body.previous_response_id:
        previous = await store.find(key, body.previous_response_id) or {}
        if "response" not in previous:
            raise PreviousResponseError(
                f"There is no stored response {quoted(body.previous_response_id)}. {_GONE}",
                'Send the whole conversation in "input".',
                field="previous_response_id",
            )
        items = [*previous["input"], *previous["response"]["output"]]
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
        if item.get("type") != "item_reference" and item.keys() - {"type"} != {"id"}:
            items.append(item)
        elif stored := await store.find(key, str(item.get("id"))):
            items.append(stored)
        else:
            message = f'An item that "input" refers to is not stored, and was left out of the prompt. {_GONE}'
            exchange.fields.warn("content_left_out", message)
    return items


def messages_of(
    fields: FieldReader, body: wire.ResponsesBody, toolbox: Toolbox, items: Sequence[Json]
) -> tuple[Message, ...]:
    """Here an assistant's reasoning, text and calls are separate items. Templates want them as one turn.

    An item that brings tools or settings changes `toolbox` or `body`.
    """

    def read(given: Json, path: str) -> list[Message]:
        item: wire.InputItem = fields.read(wire.InputItem, given, path)  # type: ignore[arg-type]
        if isinstance(item, wire.AdditionalTools):
            toolbox.add(item.tools, f"{path}.tools")
        elif isinstance(item, wire.ConfigurationUpdate):
            if (given.get("tools") or {}).get("replace") is not None:  # an empty list leaves no tool
                toolbox.remove(None)
            toolbox.remove(item.tools.remove)
            toolbox.update((*item.tools.replace, *item.tools.add), f"{path}.tools")
            body.reasoning.effort = item.reasoning.effort or body.reasoning.effort
            body.text.format = item.text.format or body.text.format
        else:
            return [_message(fields, toolbox, item, path, last=given is items[-1])]
        return []

    messages = [Message(role="system", content=(body.instructions,))] if body.instructions else []
    for at, item in enumerate(items):
        kind = str(item.get("type"))
        is_result = kind.endswith("_output")
        found = fields.salvage(
            partial(read, item, f"input[{at}]"), latest=item is items[-1] and not is_result
        )
        if found is None and is_result:
            found = [Message(role="tool", content=(placeholder("tool", kind),))]
        for message in found or ():
            continues = messages and messages[-1].role == message.role == "assistant"
            messages.append(_joined(messages.pop(), message) if continues else message)
    if not messages:
        raise BadRequestError('"input" is required.', "Give a text, or a list of items.", field="input")
    return tuple(messages)


def _message(fields: FieldReader, toolbox: Toolbox, item: wire.Item, path: str, *, last: bool) -> Message:
    match item:
        case wire.InputMessage():
            message = message_from(item.role)
            latest = last and message.role == "user"
            parts = _parts(fields, item.content, f"{path}.content", message.role, latest=latest)
            return structs.replace(message, content=paragraphs(parts))
        case wire.AgentMessage():
            parts = _parts(fields, item.content, f"{path}.content", "user", latest=False)
            return Message(role="user", content=paragraphs((f"From the agent {item.author}:", *parts)))
        case wire.ReasoningItem():
            thoughts = item.content or item.summary
            return Message(role="assistant", thinking="\n\n".join(thought.text for thought in thoughts))
        case wire.FunctionCall() | wire.CustomCall():
            toolbox.load(name := flat_name(item.name, item.namespace))
            arguments = custom_arguments(item.input) if isinstance(item, wire.CustomCall) else item.arguments
            return _calling(item.call_id, name, arguments)
        case wire.SearchCall():
            return _calling(item.call_id, SEARCH, arguments_text(item.arguments))
        case wire.SearchOutput():
            for name in (names := toolbox.add(item.tools, f"{path}.tools")):
                toolbox.load(name)
            text = f"These tools are now available: {', '.join(names)}." if names else "No tool was found."
            return Message(role="tool", content=(text,), tool_call_id=item.call_id, name=SEARCH)
    assert isinstance(item, wire.Output)
    content = paragraphs(_parts(fields, item.output, f"{path}.output", "tool", latest=False))
    name = flat_name(item.name, item.namespace) if item.name else ""
    return Message(role="tool", content=content, tool_call_id=item.call_id, name=name)


def _calling(call_id: str, name: str, arguments: str) -> Message:
    return Message(role="assistant", tool_calls=(ToolCall(id=call_id, name=name, arguments=arguments),))


def _parts(
    fields: FieldReader, content: wire.Content, path: str, role: str, *, latest: bool
) -> Iterator[str | Image]:
    if isinstance(content, str):
        yield content
        return
    for at, given in enumerate(content):
        part = fields.salvage(partial(_part, fields, given, f"{path}[{at}]"), latest=latest)
        yield placeholder(role, given.get("type")) if part is None else part


def _part(fields: FieldReader, given: Json, path: str) -> str | Image:
    part: wire.Part = fields.read(wire.Part, given, path)  # type: ignore[arg-type]
    if isinstance(part, wire.InputImage):
        return inline_image(part.image_url, path)
    return part.refusal if isinstance(part, wire.Refusal) else part.text


def _joined(first: Message, second: Message) -> Message:
    gap = ("\n\n",) if first.text and second.text else ()
    return structs.replace(
        first,
        content=(*first.content, *gap, *second.content),
        thinking=first.thinking + second.thinking,
        tool_calls=first.tool_calls + second.tool_calls,
    )
