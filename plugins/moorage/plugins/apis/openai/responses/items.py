"""The kinds of output item, and the events by which each is opened, grown and closed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from moorage.plugins.apis.openai.common import Json, new_id, token_logprob
from moorage.plugins.apis.openai.tools import CustomInput, Origin, custom_input
from moorage.sdk import Logprob
from moorage.sdk.web import json_object

Events = list[tuple[str, Json]]
"""Each is a name, less its `response.`, and the fields that it has beside the item's id and index."""


class Item(ABC):
    def __init__(self, id_prefix: str) -> None:
        self.id = new_id(id_prefix)
        self.status = "in_progress"
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str, logprobs: Sequence[Logprob] = ()) -> Events:
        described = [token_logprob(logprob) for logprob in logprobs]
        self._pieces.append(text)
        self._logprobs += described
        return self._delta(text, described)

    def describe(self) -> Json:
        return {"id": self.id, "status": self.status, **self._fields()}

    def opening(self) -> Events:
        return []

    @abstractmethod
    def closing(self) -> Events: ...

    @abstractmethod
    def _delta(self, text: str, logprobs: list[Json]) -> Events: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class MessageItem(Item):
    def __init__(self) -> None:
        super().__init__("msg_")

    def opening(self) -> Events:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def closing(self) -> Events:
        return [
            ("output_text.done", {"content_index": 0, "text": self.text, "logprobs": self._logprobs}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]

    def _delta(self, text: str, logprobs: list[Json]) -> Events:
        return [("output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs})]

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if self._pieces else []}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self._logprobs}


class ReasoningItem(Item):
    """The whole of the thinking goes in the summary, since that is what clients show and send back."""

    def __init__(self) -> None:
        super().__init__("rs_")

    def opening(self) -> Events:
        return [("reasoning_summary_part.added", {"summary_index": 0, "part": self._part()})]

    def closing(self) -> Events:
        return [
            ("reasoning_summary_text.done", {"summary_index": 0, "text": self.text}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": self._part()}),
        ]

    def _delta(self, text: str, logprobs: list[Json]) -> Events:
        return [("reasoning_summary_text.delta", {"summary_index": 0, "delta": text})]

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [self._part()] if self._pieces else []}

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class FunctionCallItem(Item):
    def __init__(self, call_id: str, origin: Origin) -> None:
        super().__init__("fc_")
        self._call = _call_fields(call_id, origin)

    def closing(self) -> Events:
        return [("function_call_arguments.done", {"name": self._call["name"], "arguments": self.text})]

    def _delta(self, text: str, logprobs: list[Json]) -> Events:
        return [("function_call_arguments.delta", {"delta": text})]

    def _fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.text}


class CustomCallItem(Item):
    def __init__(self, call_id: str, origin: Origin) -> None:
        super().__init__("ctc_")
        self._input = CustomInput()
        self._call = _call_fields(call_id, origin)

    def closing(self) -> Events:
        done = ("custom_tool_call_input.done", {"input": custom_input(self.text)})
        return [*self._unwrapped(self._input.finish()), done]

    def _delta(self, text: str, logprobs: list[Json]) -> Events:
        return self._unwrapped(self._input.feed(text))

    def _unwrapped(self, text: str) -> Events:
        return [("custom_tool_call_input.delta", {"delta": text})] if text else []

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": custom_input(self.text)}


class SearchCallItem(Item):
    """Its arguments are an object, so they are not streamed."""

    def __init__(self, call_id: str) -> None:
        super().__init__("tsc_")
        self._call_id = call_id

    def closing(self) -> Events:
        return []

    def _delta(self, text: str, logprobs: list[Json]) -> Events:
        return []

    def _fields(self) -> Json:
        arguments = json_object(self.text) or {}
        return {
            "type": "tool_search_call",
            "call_id": self._call_id,
            "execution": "client",
            "arguments": arguments,
        }


def _call_fields(call_id: str, origin: Origin) -> Json:
    namespace = {"namespace": origin.namespace} if origin.namespace else {}
    return {"call_id": call_id, "name": origin.name, **namespace}
