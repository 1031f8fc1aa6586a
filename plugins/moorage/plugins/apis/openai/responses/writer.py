"""From neutral events to a response object, and to the stream of events that builds it."""

import time
from collections.abc import Callable

from moorage.plugins.apis.openai.common import Json, new_id
from moorage.plugins.apis.openai.errors import describe
from moorage.plugins.apis.openai.responses.items import (
    CustomCallItem,
    Events,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    SearchCallItem,
)
from moorage.plugins.apis.openai.responses.wire import ResponsesBody
from moorage.plugins.apis.openai.tools import Toolbox
from moorage.sdk import (
    Event,
    Finished,
    Heartbeat,
    MoorageError,
    PromptTooLongError,
    Started,
    Text,
    Thinking,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
    Usage,
    Warned,
)
from moorage.sdk.web import Answer, sse_comment, sse_event


class ResponseWriter:
    """`sent` is the body as the client sent it, parts of which a response repeats.

    `keep` is given the finished response, before the client can learn that it has ended.
    """

    def __init__(
        self, body: ResponsesBody, sent: Json, toolbox: Toolbox, keep: Callable[[Json], None] | None
    ) -> None:
        self._keep = keep
        self._toolbox = toolbox
        self._items: list[Item] = []
        self._open: Item | None = None
        self._events_sent = 0
        self._response: Json = _new_response(body, sent) | {"store": keep is not None}

    def encode(self, event: Event) -> bytes:
        if isinstance(event, Warned):
            return sse_comment(f"warning: {event.message}")
        return self._announce() + self._encode(event)

    def failure(self, error: MoorageError) -> bytes:
        code = describe(error)["code"] if isinstance(error, PromptTooLongError) else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": describe(error)["message"]}}
        # The official client raises only for an event that has `error` at its top level.
        return self._announce() + self._event(
            "failed", response=self._state() | failed, error=describe(error)
        )

    def whole(self, answer: Answer) -> Json:
        """The response that the stream would have ended with."""
        for part in answer.parts:
            if isinstance(part, ToolCall):
                self._start(self._call_item(part.id, part.name))
                self._items[-1].add(part.arguments)
            else:
                self._encode(part)
        self._finish(answer.finished)
        return self._state()

    def _announce(self) -> bytes:
        return b"" if self._events_sent else self._event("created", response=self._state())

    def _encode(self, event: Event) -> bytes:
        match event:
            case Text():
                return self._continue(MessageItem) + self._of_item(
                    self._items[-1].add(event.text, event.logprobs)
                )
            case Thinking():
                return self._continue(ReasoningItem) + self._of_item(self._items[-1].add(event.text))
            case ToolCallStarted():
                return self._start(self._call_item(event.id, event.name))
            case ToolArguments():
                return self._of_item(self._items[-1].add(event.text))
            case Started():
                return self._event("in_progress", response=self._state())
            case Heartbeat():
                # An event where one is in order, since agents time out on events and not on bytes.
                return (
                    sse_comment("waiting")
                    if self._items
                    else self._event("in_progress", response=self._state())
                )
            case Finished():
                return self._finish(event) + self._event(self._response["status"], response=self._state())
        return b""

    def _call_item(self, call_id: str, name: str) -> Item:
        origin = self._toolbox.origin(name)
        if origin.search:
            return SearchCallItem(call_id)
        return CustomCallItem(call_id, origin) if origin.custom else FunctionCallItem(call_id, origin)

    def _continue(self, kind: type[MessageItem] | type[ReasoningItem]) -> bytes:
        return b"" if isinstance(self._open, kind) else self._start(kind())

    def _start(self, item: Item) -> bytes:
        events = self._close("completed")
        self._items.append(item)
        self._open = item
        events += self._event("output_item.added", output_index=len(self._items) - 1, item=item.describe())
        return events + self._of_item(item.opening())

    def _close(self, status: str) -> bytes:
        if (item := self._open) is None:
            return b""
        item.status, self._open = status, None
        events = self._of_item(item.closing())
        return events + self._event(
            "output_item.done", output_index=len(self._items) - 1, item=item.describe()
        )

    def _finish(self, finished: Finished) -> bytes:
        self._response["usage"] = _usage(finished.usage)
        if finished.reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        events = self._close(self._response["status"])
        if self._keep:
            self._keep(self._state())
        return events

    def _of_item(self, events: Events) -> bytes:
        place = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return b"".join(self._event(name, **place, **fields) for name, fields in events)

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._events_sent += 1
        return sse_event(f"response.{name}", sequence_number=self._events_sent - 1, **fields)

    def _state(self) -> Json:
        return self._response | {"output": [item.describe() for item in self._items]}


def _new_response(body: ResponsesBody, sent: Json) -> Json:
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": body.model,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "previous_response_id": body.previous_response_id or None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": body.truncation,
        "text": sent.get("text") or {"format": {"type": "text"}},
        "reasoning": sent.get("reasoning"),
        "metadata": sent.get("metadata") or {},
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
