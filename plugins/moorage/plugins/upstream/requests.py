"""A neutral request to generate, as the body of one of OpenAI's."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from moorage.plugins.upstream.conversations import with_one_system_turn
from moorage.sdk import (
    BadRequestError,
    Chat,
    Completion,
    EmbedRequest,
    GenerateRequest,
    Image,
    Message,
    RerankRequest,
    TokenizeRequest,
    ToolCall,
    Warned,
)
from moorage.sdk.web import json_object

_LOAD_OPTIONS = ("num_ctx", "num_gpu", "num_thread", "num_batch")
_IMAGE_TYPES = {
    "png": rb"\x89PNG",
    "gif": b"GIF8",
    "webp": b"RIFF",
    "bmp": b"BM",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "avif": b"(?s)....ftypavi[fs]",
}


def generation(request: GenerateRequest) -> tuple[str, dict[str, Any]]:
    """The path and the body. Options that OpenAI lacks have the names that llama-server and vLLM share."""
    source, options = request.input, msgspec.to_builtins(request.options, str_keys=True)
    if request.prefix:
        raise unsupported("tokens before its prompt")
    if request.prompt_logprobs:
        raise unsupported('a prompt to score, as "echo" with "logprobs" asks')
    body = {name: value for name, value in options.items() if name not in (*_LOAD_OPTIONS, "think")}
    if (limit := body.pop("num_predict", -1)) >= 0 or isinstance(source, Completion):
        body["max_tokens"] = limit if limit >= 0 else None  # left out, a completion gets 16
    if "repeat_penalty" in body:
        body["repetition_penalty"] = body["repeat_penalty"]
    if body.get("seed") == -1:
        del body["seed"]
    if not request.cache_prompt:
        body["cache_prompt"] = False
    if source.grammar:
        body["grammar"] = source.grammar
    if request.format and request.format.schema is not None:
        schema = {"name": "reply", "schema": request.format.schema, "strict": request.format.strict}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.format:
        body["response_format"] = {"type": "json_object"}
    logprobs = None if request.logprobs is None else max(request.logprobs, 1)  # 0 may be taken for none
    if isinstance(source, Completion):
        return "/v1/completions", body | _completion(source, logprobs)
    return "/v1/chat/completions", body | _chat(source, logprobs)


def for_llama_server(request: GenerateRequest, path: str, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """It passes over a raw prompt's `response_format` and `suffix`, and has its own words for them."""
    if body.get("stop"):
        body["verbose"] = True  # only then does it say which one it met
    if isinstance(source := request.input, Completion):
        if request.format:
            body["json_schema"] = request.format.schema or {"type": "object"}
        if source.suffix is not None:
            return "/infill", body | {
                "prompt": "",
                "input_prefix": source.text,
                "input_suffix": source.suffix,
                "input_extra": [{"filename": name, "text": text} for name, text in source.files],
            }
    return path, body


def thinking_budget(request: GenerateRequest) -> dict[str, int]:
    """As llama-server and Moorage take it."""
    tokens = request.input.thinking_budget if isinstance(request.input, Chat) else None
    return {} if tokens is None else {"thinking_budget_tokens": tokens}


def tokenization(request: TokenizeRequest) -> dict[str, Any]:
    """In llama-server's spelling, and in vLLM's."""
    return {
        **dict.fromkeys(("content", "prompt"), request.text),
        **dict.fromkeys(("add_special", "add_special_tokens"), request.add_special),
        "parse_special": request.parse_special,
        "with_pieces": request.with_pieces,
    }


def truncation(request: EmbedRequest | RerankRequest) -> dict[str, Any]:
    """In vLLM's spelling."""
    per_document = request.max_document_tokens if isinstance(request, RerankRequest) else None
    limits = {"truncate_prompt_tokens": request.max_input_tokens, "max_tokens_per_doc": per_document}
    return {name: limit for name, limit in limits.items() if limit}


def warnings(request: GenerateRequest, body: dict[str, Any]) -> Iterator[Warned]:
    """For what `body` does not carry of the request."""
    ignored = [name for name in _LOAD_OPTIONS if getattr(request.options, name) is not None]
    if isinstance(request.input, Completion) and request.input.files and "input_extra" not in body:
        ignored.append("the other files")
    if thinking_budget(request).keys() - body.keys():
        ignored.append("a thinking budget")
    if ignored:
        message = f"Another program serves this model, so these have no effect: {', '.join(ignored)}."
        yield Warned("option_overridden", message)
    messages = request.input.messages if isinstance(request.input, Chat) else ()
    if any(json_object(call.arguments) is None for past in messages for call in past.tool_calls):
        message = "An earlier tool call's arguments are not a JSON object, so the model is shown none."
        yield Warned("arguments_not_shown", message)
    if request.input.grammar:
        message = "The grammar was passed to the program that serves this model. Not every one obeys it."
        yield Warned("option_overridden", message)


def _completion(source: Completion, logprobs: int | None) -> dict[str, Any]:
    if source.images:
        raise unsupported("images outside a chat")
    given = {"prompt": source.text, "suffix": source.suffix, "logprobs": logprobs}
    return {name: value for name, value in given.items() if value is not None}


def _chat(chat: Chat, logprobs: int | None) -> dict[str, Any]:
    if chat.template:
        raise unsupported("a template")
    body: dict[str, Any] = {"messages": with_one_system_turn(list(_messages(chat.messages)))}
    if chat.messages and chat.messages[-1].role == "assistant" and not chat.messages[-1].tool_calls:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    # A named tool is required, and offered alone: not every server takes a name as the choice.
    if tools := [tool for tool in chat.tools if chat.tool_name in (None, tool.name)]:
        body["tools"] = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools]
        body |= {"tool_choice": chat.tool_choice, "parallel_tool_calls": chat.parallel_tool_calls}
    if variables := ({} if chat.think is None else {"enable_thinking": chat.think}) | chat.template_arguments:
        body["chat_template_kwargs"] = variables
    if chat.effort:
        body["reasoning_effort"] = chat.effort
    if logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": logprobs}
    return body


def _messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Ollama's clients give calls no ids, so a result with none answers the oldest open call of its tool."""
    unanswered: dict[str, str] = {}
    for number, message in enumerate(messages):
        turn: dict[str, Any] = {"role": message.custom_role or message.role, "content": _content(message)}
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            calls = {call.id or f"c{number:04}{i:04}": call for i, call in enumerate(message.tool_calls)}
            unanswered = {identifier: call.name for identifier, call in calls.items()}
            turn["tool_calls"] = [
                {
                    "id": identifier,
                    "type": "function",
                    "function": {"name": c.name, "arguments": _arguments(c)},
                }
                for identifier, c in calls.items()
            ]
        if message.role == "tool":
            fitting = (identifier for identifier, name in unanswered.items() if message.name in ("", name))
            turn["tool_call_id"] = message.tool_call_id or next(fitting, "")
            unanswered.pop(turn["tool_call_id"], None)
        yield turn


def _arguments(call: ToolCall) -> str:
    """Servers refuse a conversation that holds a call which was cut short."""
    return call.arguments if json_object(call.arguments) else "{}"


def _content(message: Message) -> object:
    if all(isinstance(part, str) for part in message.content):
        return message.text
    return [_image(p) if isinstance(p, Image) else {"type": "text", "text": p} for p in message.content]


def _image(image: Image) -> object:
    kind = next((kind for kind, start in _IMAGE_TYPES.items() if re.match(start, image.data)), "jpeg")
    data = base64.b64encode(image.data).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{data}"}}


def unsupported(what: str) -> BadRequestError:
    return BadRequestError(
        f"Another program serves this model, and cannot be given {what}.", "Leave that out."
    )
