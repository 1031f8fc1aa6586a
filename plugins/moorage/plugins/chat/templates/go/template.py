"""Gives a Go template the values that Ollama would."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from moorage.plugins.chat.templates.base import Call, Conversation, Json, Turn
from moorage.plugins.chat.templates.go.machine import FUNCTION_NAMES, Machine
from moorage.plugins.chat.templates.go.syntax import Path, Pipeline, parse
from moorage.plugins.chat.templates.go.values import Record, to_json, types_of, typescript_type

_GO_NAMES = {"reasoning_effort": "ThinkLevel"}
_RESPONSE = Pipeline(((Path("", ("Response",)),),), line=1)


class GoTemplate:
    """One that reads `.Messages` is run once. An older one is run for each exchange."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._nodes = parse(source, FUNCTION_NAMES)
        actions = " ".join(re.findall(r"\{\{(?!-?\s*/\*)(.*?)\}\}", source, re.S))
        self._fields = set(re.findall(r"\.(\w+)", actions))
        if not self._fields & {"Messages", "Response"}:
            self._nodes.append(_RESPONSE)

    def reads(self, name: str) -> bool:
        return _GO_NAMES.get(name) in self._fields

    def render(self, conversation: Conversation) -> str:
        turns = _collated(conversation.turns)
        think = True if conversation.think is None and conversation.effort else conversation.think
        shared = {
            "Think": bool(think),
            "ThinkLevel": conversation.effort or ("medium" if think else ""),
            "IsThinkSet": think is not None,
            "Response": "",
        }
        machine = Machine()
        if "Messages" in self._fields:
            whole = {
                "System": "\n\n".join(turn.content for turn in turns if turn.role == "system"),
                "Messages": [_message(turn) for turn in turns],
                "Tools": [_tool(tool) for tool in conversation.tools],
            }
            machine.run(self._nodes, shared | whole)
        else:
            *earlier, last = _exchanges(turns)
            for exchange in earlier:
                machine.run(self._nodes, shared | exchange)
            machine.run(self._nodes, shared | last, through="Response")
        return "".join(machine.output)

    def infill(self, prefix: str, suffix: str) -> str:
        machine = Machine()
        machine.run(self._nodes, {"Prompt": prefix, "Suffix": suffix, "Response": ""})
        return "".join(machine.output)


def _collated(turns: Sequence[Turn]) -> list[Turn]:
    """Templates are written for Ollama, which joins neighbours of one role, tools' results excepted."""
    collated: list[Turn] = []
    for turn in turns:
        if collated and collated[-1].role == turn.role != "tool":
            last = collated.pop()
            turn = structs.replace(
                last, content=f"{last.content}\n\n{turn.content}", calls=last.calls + turn.calls
            )
        collated.append(turn)
    return collated


def _exchanges(turns: Sequence[Turn]) -> Iterator[dict[str, str]]:
    """A new exchange begins whenever the order system, user, assistant starts over."""
    order = {"system": "System", "user": "Prompt", "assistant": "Response"}
    fields = list(order.values())
    exchange = dict.fromkeys(fields, "")
    for turn in turns:
        if name := order.get(turn.role):
            if any(exchange[later] for later in fields[fields.index(name) + 1 :]):
                yield exchange
                exchange = dict.fromkeys(fields, "")
            exchange[name] = turn.content
    yield exchange
    if exchange["Response"]:
        yield dict.fromkeys(fields, "")


def _record(**fields: Any) -> Record:
    return Record(fields, fields)


def _message(turn: Turn) -> Record:
    return _record(
        Role=turn.role,
        Content=turn.content,
        Thinking=turn.thinking,
        Images=[],
        ToolCalls=[_call(index, call) for index, call in enumerate(turn.calls)],
        ToolName=turn.answers.name if turn.answers else "",
        ToolCallID=turn.answers.id if turn.answers else "",
    )


def _call(index: int, call: Call) -> Record:
    return _record(ID=call.id, Function=_record(Index=index, Name=call.name, Arguments=call.arguments))


def _tool(tool: Json) -> Record:
    function = tool["function"]
    fields = {
        "Name": function["name"],
        "Description": function["description"],
        "Parameters": _schema(function["parameters"]),
        "String": to_json(function),
    }
    return Record({"Type": "function", "Items": None, "Function": Record(fields, function)}, tool)


def _schema(schema: Any) -> Record:
    """It prints whole, with the keywords that Ollama's own types would drop."""
    given = schema if isinstance(schema, dict) else {}
    properties, options = given.get("properties"), given.get("anyOf")
    fields = {
        "Type": types_of(given),
        "Description": given.get("description", ""),
        "Enum": given.get("enum", []),
        "Items": given.get("items"),
        "Required": given.get("required", []),
        "Defs": given.get("$defs"),
        "AnyOf": [_schema(option) for option in options] if isinstance(options, list) else [],
        "Properties": {key: _schema(item) for key, item in properties.items()}
        if isinstance(properties, dict)
        else {},
        "ToTypeScriptType": typescript_type(given),
    }
    return Record(fields, schema)
