"""From neutral events to Ollama's objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from moorage.plugins.apis.neutral import describe_token
from moorage.sdk import (
    Event,
    Finished,
    Heartbeat,
    Logprob,
    Text,
    Thinking,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
    Usage,
    Warned,
)
from moorage.sdk.web import Answer, json_line, json_object

Json = dict[str, Any]

_CUT_SHORT = Warned(
    "tool_call_incomplete", "A tool call ended before its arguments were whole, so it is given as text."
)


class Writer(ABC):
    """Writes one reply, as lines or as a single object."""

    def __init__(self, model: str) -> None:
        self.warnings: list[Warned] = []
        self._model = model
        self._call: ToolCallStarted | None = None
        self._arguments: list[str] = []
        self._calls_made = 0

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: list[Json]) -> Json:
        """The fields that hold what the model wrote."""

    def encode(self, event: Event) -> bytes:
        match event:
            case Text():
                return self._end_call() + json_line(self._object(event.text, logprobs=event.logprobs))
            case Thinking():
                return self._end_call() + json_line(self._object(thinking=event.text))
            case ToolCallStarted():
                line, self._call = self._end_call(), event
                return line
            case ToolArguments():
                self._arguments.append(event.text)
            case Warned():
                self.warnings.append(event)
            case Heartbeat():
                return json_line(self._object())
            case Finished():
                return self._end_call() + json_line(self._object() | self._ending(event))
        return b""

    def whole(self, answer: Answer, warnings: Iterable[Warned]) -> Json:
        self.warnings += warnings
        content = self._object(answer.text, answer.thinking, answer.tool_calls, answer.logprobs)
        return content | self._ending(answer.finished)

    def notice(self, reason: str, warnings: Iterable[Warned]) -> Json:
        """The answer to a request that only loads or unloads."""
        return self._object() | {"done": True, "done_reason": reason} | listed(warnings)

    def _end_call(self) -> bytes:
        """A call's arguments are an object here, so it goes out only once it is whole."""
        if self._call is None:
            return b""
        call = ToolCall(id=self._call.id, name=self._call.name, arguments="".join(self._arguments))
        self._call, self._arguments = None, []
        return json_line(self._object(calls=[call]))

    def _object(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[ToolCall] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> Json:
        whole_calls = []
        for call in calls:
            if (arguments := json_object(call.arguments)) is None:
                text += f"{call.name} {call.arguments}"
                self.warnings.append(_CUT_SHORT)
            else:
                function = {"index": self._calls_made, "name": call.name, "arguments": arguments}
                whole_calls.append({"id": call.id, "function": function})
                self._calls_made += 1
        content = self._content(text, thinking, whole_calls)
        result = {"model": self._model, "created_at": datetime.now(UTC), **content, "done": False}
        if logprobs:
            result["logprobs"] = [_logprob(logprob) for logprob in logprobs]
        return result

    def _ending(self, finished: Finished) -> Json:
        usage = finished.usage
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            **({"context": finished.tokens} if finished.tokens else {}),
            **prompt_metrics(usage),
            "prompt_eval_duration": _nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(usage.completion_seconds),
            **listed(self.warnings),
        }


class GenerateWriter(Writer):
    def _content(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return _with_extras({"response": text}, thinking, calls)


class ChatWriter(Writer):
    def _content(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return {"message": _with_extras({"role": "assistant", "content": text}, thinking, calls)}


def listed(warnings: Iterable[Warned]) -> Json:
    """The `warnings` field, if there are any."""
    messages = list(dict.fromkeys(warning.message for warning in warnings))
    return {"warnings": messages} if messages else {}


def prompt_metrics(usage: Usage) -> Json:
    return {
        "total_duration": _nanoseconds(usage.total_seconds),
        "load_duration": _nanoseconds(usage.load_seconds),
        "prompt_eval_count": usage.prompt_tokens,
    }


def _nanoseconds(seconds: float) -> int:
    """Never 0: clients divide by it."""
    return max(1, round(seconds * 1e9))


def _with_extras(content: Json, thinking: str, calls: list[Json]) -> Json:
    if thinking:
        content["thinking"] = thinking
    if calls:
        content["tool_calls"] = calls
    return content


def _logprob(logprob: Logprob) -> Json:
    result = describe_token(logprob)
    if logprob.top:
        result["top_logprobs"] = [_logprob(other) for other in logprob.top]
    return result
