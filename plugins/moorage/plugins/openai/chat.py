"""/v1/chat/completions."""

from collections.abc import Sequence

from starlette.responses import Response

from moorage.plugins.openai import chat_wire as wire
from moorage.plugins.openai.choices import Choices, Kind, variants
from moorage.plugins.openai.common import Json, chat_of, format_of, options_of, token_logprob
from moorage.plugins.openai.tools import Toolbox, custom_arguments, custom_input
from moorage.sdk import (
    Event,
    Finished,
    GenerateRequest,
    Image,
    Logprob,
    Message,
    Started,
    Text,
    Thinking,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
)
from moorage.sdk.web import Answer, Exchange, arguments_text, inline_image, paragraphs

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")


async def complete(exchange: Exchange) -> Response:
    body = exchange.read(wire.ChatBody)
    toolbox = Toolbox(exchange.fields, body.tools)
    messages = tuple(_message(turn, f"messages[{at}]") for at, turn in enumerate(body.messages))
    chat = chat_of(messages, body, body.reasoning_effort or body.reasoning.effort)
    shape = body.response_format
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = GenerateRequest(
        model=body.model,
        input=toolbox.offer(chat, body.tool_choice),
        options=options_of(exchange, body, limit),
        format=format_of(shape.json_schema if isinstance(shape, wire.SchemaFormat) else shape),
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        warnings=exchange.warnings(),
    )
    writers = [_MessageWriter(toolbox) for _ in range(body.n)]
    return await Choices(_KIND, body, writers, body.n).answer(exchange, variants(request, body.n))


def _message(turn: wire.Turn, path: str) -> Message:
    parts = (turn.content,) if isinstance(turn.content, str) else turn.content
    return Message(
        role="system" if turn.role == "developer" else turn.role,
        content=paragraphs(_part(part, f"{path}.content") for part in parts) or (turn.refusal,),
        thinking=turn.reasoning_content or turn.reasoning,
        tool_calls=tuple(_call(call) for call in turn.tool_calls),
        tool_call_id=turn.tool_call_id,
        name=turn.name,
    )


def _part(part: str | wire.TextPart | wire.ImagePart | wire.RefusalPart, path: str) -> str | Image:
    match part:
        case wire.TextPart():
            return part.text
        case wire.RefusalPart():
            return part.refusal
        case wire.ImagePart(image_url=image):
            return inline_image(image if isinstance(image, str) else image.url, path)
    return part


def _call(call: wire.FunctionCall | wire.CustomCall) -> ToolCall:
    if isinstance(call, wire.CustomCall):
        return ToolCall(id=call.id, name=call.custom.name, arguments=custom_arguments(call.custom.input))
    return ToolCall(id=call.id, name=call.function.name, arguments=arguments_text(call.function.arguments))


class _MessageWriter:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._custom: ToolCallStarted | None = None
        """A call of a custom tool, held back since its input can be unwrapped only when it is whole."""
        self._arguments: list[str] = []

    def deltas(self, event: Event) -> Sequence[Json]:
        match event:
            case Text():
                return [_choice({"content": event.text}, event.logprobs)]
            case Thinking():
                return [_choice(_thinking(event.text))]
            case Started():
                return [_choice({"role": "assistant", "content": ""})]
            case ToolCallStarted():
                return [*self._end_custom(), *self._start_call(event)]
            case ToolArguments() if self._custom:
                self._arguments.append(event.text)
            case ToolArguments():
                return [_call_delta(event.index, {"function": {"arguments": event.text}})]
            case Finished():
                return [*self._end_custom(), _choice({}, reason=event.reason)]
        return []

    def whole(self, answer: Answer) -> Json:
        calls = [self._describe(call) for call in answer.tool_calls]
        message: Json = {"role": "assistant", "content": answer.text or (None if calls else "")}
        if calls:
            message["tool_calls"] = calls
        if thinking := answer.thinking:
            message |= _thinking(thinking)
        reason = answer.finished.reason
        return {"message": message, "logprobs": _logprobs(answer.logprobs), "finish_reason": reason}

    def _start_call(self, call: ToolCallStarted) -> list[Json]:
        if self._toolbox.origin(call.name).custom:
            self._custom, self._arguments = call, []
            return []
        return [_call_delta(call.index, self._describe(ToolCall(id=call.id, name=call.name, arguments="")))]

    def _end_custom(self) -> list[Json]:
        if (call := self._custom) is None:
            return []
        self._custom = None
        whole = ToolCall(id=call.id, name=call.name, arguments="".join(self._arguments))
        return [_call_delta(call.index, self._describe(whole))]

    def _describe(self, call: ToolCall) -> Json:
        if self._toolbox.origin(call.name).custom:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


def _choice(delta: Json, logprobs: Sequence[Logprob] = (), reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": _logprobs(logprobs), "finish_reason": reason}


def _call_delta(index: int, call: Json) -> Json:
    return _choice({"tool_calls": [{"index": index, **call}]})


def _thinking(text: str) -> Json:
    """OpenAI has no field for it. Clients look for Ollama's name, or for llama-server's."""
    return {"reasoning": text, "reasoning_content": text}


def _logprobs(logprobs: Sequence[Logprob]) -> Json | None:
    return (
        {"content": [token_logprob(logprob) for logprob in logprobs], "refusal": None} if logprobs else None
    )
