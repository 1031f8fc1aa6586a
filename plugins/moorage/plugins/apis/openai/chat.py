"""/v1/chat/completions, and llama-server's /apply-template and token count, which take the same body."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs
from starlette.responses import Response

from moorage.plugins.apis.images import inline_image
from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.neutral import arguments_text, message_from, paragraphs, placeholder
from moorage.plugins.apis.openai import chat_wire as wire
from moorage.plugins.apis.openai.choices import Choices, Kind, variants
from moorage.plugins.apis.openai.common import Json, chat_of, options_of, token_logprob
from moorage.plugins.apis.openai.formats import constraint_of
from moorage.plugins.apis.openai.tools import CustomInput, Toolbox, custom_arguments, custom_input
from moorage.sdk import (
    BadRequestError,
    Event,
    Finished,
    GenerateRequest,
    Image,
    Logprob,
    Message,
    Started,
    Text,
    Thinking,
    Tokens,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
)
from moorage.sdk.web import Answer, Exchange, FieldReader, json_response, reply_headers

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")


async def complete(exchange: Exchange) -> Response:
    body = exchange.read(wire.ChatBody)
    toolbox = Toolbox(exchange.fields, body.tools)
    request = await _request(exchange, body, toolbox)
    writers = [_MessageWriter(toolbox) for _ in range(body.n)]
    return await Choices(_KIND, body, writers, body.n).answer(exchange, variants(request, body.n))


async def count_tokens(exchange: Exchange) -> Response:
    body = exchange.read(wire.ChatBody)
    request = await _request(exchange, body, Toolbox(exchange.fields, body.tools))
    result = await exchange.host.count_tokens(request, exchange.caller)
    reply = {"object": "response.input_tokens", "input_tokens": result.usage.prompt_tokens}
    return json_response(reply, reply_headers(result.placement, result.warnings))


async def apply_template(exchange: Exchange) -> Response:
    result = await prompt_of(exchange)
    return json_response({"prompt": result.text}, reply_headers(result.placement, result.warnings))


async def prompt_of(exchange: Exchange) -> Tokens:
    """The text and the tokens that the model would read for a chat."""
    body = exchange.read(wire.TemplateBody)
    if not body.add_generation_prompt:
        raise BadRequestError(
            "A prompt here always opens the model's reply.",
            'Leave "add_generation_prompt" out.',
            field="add_generation_prompt",
        )
    request = await _request(exchange, body, Toolbox(exchange.fields, body.tools))
    result = await exchange.host.count_tokens(structs.replace(request, return_tokens=True), exchange.caller)
    if not (isinstance(result, Tokens) and result.text):
        raise BadRequestError(f'Another program writes the prompts of model "{body.model}".', "Ask that one.")
    return result


async def _request(exchange: Exchange, body: wire.ChatBody, toolbox: Toolbox) -> GenerateRequest:
    body.model = body.model or await implied_model(exchange.host, exchange.caller, "completion")
    messages = tuple(
        _message(exchange.fields, turn, f"messages[{at}]", last=turn is body.messages[-1])
        for at, turn in enumerate(body.messages)
    )
    constraint = constraint_of(body)
    chat = chat_of(messages, body, body.reasoning_effort or body.reasoning.effort, constraint.grammar)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return GenerateRequest(
        model=body.model,
        input=toolbox.offer(chat, body.tool_choice),
        options=options_of(exchange, body, limit),
        format=constraint.format,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        cache_prompt=body.cache_prompt,
        cache_salt=body.cache_salt,
        lora=body.lora,
        warnings=exchange.warnings(),
        extra=exchange.extra,
    )


def _message(fields: FieldReader, turn: wire.ChatCompletionMessageParam, path: str, *, last: bool) -> Message:
    message = message_from(turn.role)
    role = message.role
    parts: list[str | Image] = [turn.content] if isinstance(turn.content, str) else []
    for at, given in enumerate(() if isinstance(turn.content, str) else turn.content):
        part = fields.salvage(
            partial(_part, fields, given, f"{path}.content[{at}]"), latest=last and role == "user"
        )
        parts.append(placeholder(role, given.get("type")) if part is None else part)
    older = [{"function": turn.function_call}] if turn.function_call else []
    calls = (
        fields.salvage(partial(_call, fields, call, f"{path}.tool_calls[{at}]"), latest=False)
        for at, call in enumerate(turn.tool_calls or older)
    )
    return structs.replace(
        message,
        content=paragraphs(parts) or (turn.refusal,),
        thinking=turn.reasoning_content or turn.reasoning,
        tool_calls=tuple(filter(None, calls)),
        tool_call_id=turn.tool_call_id,
        name=turn.name,
    )


def _part(fields: FieldReader, given: Json, path: str) -> str | Image:
    part: wire.AnyPart = fields.read(wire.AnyPart, given, path)  # type: ignore[arg-type]
    if isinstance(part, wire.ImagePart):
        return inline_image(part.image_url if isinstance(part.image_url, str) else part.image_url.url, path)
    return part.text if isinstance(part, wire.TextPart) else part.refusal


def _call(fields: FieldReader, given: Json, path: str) -> ToolCall:
    call: wire.AnyCall = fields.read(wire.AnyCall, given, path)  # type: ignore[arg-type]
    if isinstance(call, wire.CustomCall):
        return ToolCall(id=call.id, name=call.custom.name, arguments=custom_arguments(call.custom.input))
    return ToolCall(id=call.id, name=call.function.name, arguments=arguments_text(call.function.arguments))


class _MessageWriter:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._custom: tuple[int, CustomInput] | None = None
        """The index and the input of a call of a custom tool, while it is being written."""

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
                return _input_delta(event.index, self._custom[1].feed(event.text))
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
            self._custom = call.index, CustomInput()
        return [_call_delta(call.index, self._describe(ToolCall(id=call.id, name=call.name, arguments="")))]

    def _end_custom(self) -> list[Json]:
        custom, self._custom = self._custom, None
        return _input_delta(custom[0], custom[1].finish()) if custom else []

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


def _input_delta(index: int, text: str) -> list[Json]:
    return [_call_delta(index, {"custom": {"input": text}})] if text else []


def _thinking(text: str) -> Json:
    """OpenAI has no field for it. Clients look for Ollama's name, or for llama-server's."""
    return {"reasoning": text, "reasoning_content": text}


def _logprobs(logprobs: Sequence[Logprob]) -> Json | None:
    return (
        {"content": [token_logprob(logprob) for logprob in logprobs], "refusal": None} if logprobs else None
    )
