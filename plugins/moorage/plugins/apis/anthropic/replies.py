"""From neutral events to a message, and to the stream of events that builds it."""

import secrets
from collections.abc import Collection

from moorage.plugins.apis.anthropic.wire import Json
from moorage.sdk import (
    Event,
    Finished,
    Heartbeat,
    Started,
    Text,
    Thinking,
    ToolArguments,
    ToolCallStarted,
    Usage,
    Warned,
)
from moorage.sdk.web import Answer, Part, json_object, sse_comment, sse_event

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"
"""Nothing checks it, but some clients drop thinking that has none."""


class MessageWriter:
    def __init__(self, model: str, stop_sequences: Collection[str]) -> None:
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._stop_sequences = stop_sequences
        self._index = -1
        self._open: str | None = None
        """The type of the block that is being written."""

    def encode(self, event: Event) -> bytes:
        match event:
            case Text():
                start = b"" if self._open == "text" else self._start(type="text", text="")
                return start + self._delta(type="text_delta", text=event.text)
            case Thinking():
                start = (
                    b""
                    if self._open == "thinking"
                    else self._start(type="thinking", thinking="", signature="")
                )
                return start + self._delta(type="thinking_delta", thinking=event.text)
            case ToolCallStarted():
                return self._start(type="tool_use", id=event.id, name=event.name, input={})
            case ToolArguments():
                return self._delta(type="input_json_delta", partial_json=event.text)
            case Started():
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                usage = _usage(Usage(prompt_tokens=event.prompt_tokens))
                return sse_event("message_start", message={**self._head, **empty, "usage": usage})
            case Finished():
                ending = sse_event("message_delta", delta=self._stop(event), usage=_usage(event.usage))
                return self._close() + ending + sse_event("message_stop")
            case Heartbeat():
                return sse_event("ping")
            case Warned():
                return sse_comment(f"warning: {event.message}")
        return b""

    def whole(self, answer: Answer) -> Json:
        content = [_block(part) for part in answer.parts]
        finished = answer.finished
        return {**self._head, "content": content, **self._stop(finished), "usage": _usage(finished.usage)}

    def _start(self, **block: object) -> bytes:
        events = self._close()
        self._index += 1
        self._open = str(block["type"])
        return events + sse_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return sse_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        signed = (
            self._delta(type="signature_delta", signature=_SIGNATURE) if self._open == "thinking" else b""
        )
        self._open = None
        return signed + sse_event("content_block_stop", index=self._index)

    def _stop(self, finished: Finished) -> Json:
        # A stop string of the model's own is just the end of its turn.
        if finished.reason == "stop" and finished.stop in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop}
        return {"stop_reason": _REASONS[finished.reason], "stop_sequence": None}


def _block(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    # A call that the token limit cut short has no input, so that no client runs half of it.
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": json_object(part.arguments) or {}}


def _usage(usage: Usage) -> Json:
    """Clients add the three input counts together, so cached tokens are not in `input_tokens`."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
