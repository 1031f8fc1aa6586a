"""Reads the sample replies, and what is expected of each, out of llama.cpp's and Ollama's own tests."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import pairwise
from unittest.mock import ANY

from moorage.sdk import Tool

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\((?P<raw>.*?)\)\1"|`(?P<ticked>[^`]*)`|"(?P<quoted>(?:\\.|[^"\\\n])*)"|"""
    r"""(?P<other>'(?:\\.|[^'\\])'|-?\d[\d.]*(?:e[+-]?\d+)?|\w+|\S)""",
    re.DOTALL,
)
_CLOSING = {"(": ")", "{": "}", "[": "]"}


class Literal(str):
    """A string in the source, as opposed to a name or an operator."""


class UnreadableError(Exception):
    """The sample is computed in a way that is not followed here."""


@dataclass
class Sample:
    template: str
    reply: str
    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    tools: tuple = ()
    think: bool | None = None
    controls: tuple = ()
    schema: dict | None = None

    @property
    def id(self):
        """Names a sample without quoting it."""
        return sha256(f"{self.template}{self.reply}".encode()).hexdigest()[:8]


def _tree(source):
    """C++ or Go as nested lists, one for each pair of brackets. The opening bracket comes first in each."""
    stack = [["{"]]
    for token in _TOKEN.finditer(source):
        if token["quoted"] is not None:
            spelled = re.sub(
                r"\\[uU]\w{4}", lambda one: one[0].encode().decode("unicode_escape"), token["quoted"]
            )
            stack[-1].append(
                Literal(spelled.encode().decode("unicode_escape").encode("latin1").decode(errors="replace"))
            )
        elif (raw := token["raw"] if token["raw"] is not None else token["ticked"]) is not None:
            stack[-1].append(Literal(raw))
        elif token["other"] in _CLOSING:
            stack[-1].append(group := [token["other"]])
            stack.append(group)
        elif token["other"] == _CLOSING[stack[-1][0]]:
            stack.pop()
        elif token["other"]:
            stack[-1].append(token["other"])
    return stack[0]


def _split(group, separator=","):
    parts = [[]]
    for item in group[1:]:
        if item == separator and not isinstance(item, Literal):
            parts.append([])
        else:
            parts[-1].append(item)
    return [part for part in parts if part]


def _groups(tree):
    yield tree
    for item in tree:
        if isinstance(item, list):
            yield from _groups(item)


def _string(items, names):
    pieces = []
    for item in items:
        if isinstance(item, Literal):
            pieces.append(item)
        elif isinstance(item, list):
            pieces += (_string(part, names) for part in _split(item)[:1])
        elif isinstance(names.get(item), str):
            pieces.append(names[item])
        elif item not in ("+", "std", ":", "string"):
            raise UnreadableError(item)
    return "".join(pieces)


def _arguments(text):
    with suppress(ValueError):
        return json.loads(text or "{}")
    return text


_MESSAGE_MAKERS = {
    "simple_assist_msg": ("text", "thinking", "name", "arguments"),
    "message_with_tool_calls": ("name", "arguments"),
    "message_with_tool_calls_and_reasoning": ("name", "arguments", "thinking"),
    "message_with_content_and_tool_call": ("text", "name", "arguments"),
    "message_with_reasoning_and_tool_call": ("thinking", "name", "arguments"),
    "message_with_reasoning_content_and_multiple_tool_calls": ("thinking", "text", "calls"),
}


def _cpp_calls(group, names):
    pairs = ([_string(part, names) for part in _split(call[-1])[:2]] for call in _split(group))
    return [(name, _arguments(arguments)) for name, arguments in pairs]


def _cpp_message(items, names):
    if isinstance(names.get(items[0]), dict):
        return names[items[0]]
    if items[0] not in _MESSAGE_MAKERS:
        raise UnreadableError(items[0])
    given = dict(zip(_MESSAGE_MAKERS[items[0]], _split(items[1]), strict=False))
    calls = _cpp_calls(given.pop("calls")[0], names) if "calls" in given else []
    fields = {key: _string(value, names) for key, value in given.items()}
    name, arguments = fields.pop("name", ""), fields.pop("arguments", "")
    return fields | {"calls": [(name, _arguments(arguments))] if name else calls}


def _cpp_tool(items, names):
    if isinstance(items[-1], list):
        name, description, parameters = (_string(part, names) for part in _split(items[-1])[:3])
        return Tool(name=name, description=description, parameters=json.loads(parameters or "{}"))
    return names[items[0]]


def _cpp_list(items, names):
    return (
        [_string(part, names) for part in _split(items[-1])]
        if isinstance(items[-1], list)
        else names[items[0]]
    )


_NOT_A_WHOLE_REPLY = {"is_partial", "continue_final_message", "chat_template_kwargs"}


def _cpp_sample(statement, names):
    steps = {
        name: group
        for name, group in pairwise(statement)
        if isinstance(name, str) and isinstance(group, list)
    }
    keeps_thinking = "COMMON_REASONING_FORMAT_NONE" in steps.get(
        "reasoning_format", ["COMMON_REASONING_FORMAT_NONE"]
    )
    if steps.keys() & _NOT_A_WHOLE_REPLY or ("reasoning_format" in steps and keeps_thinking):
        return None
    fields = dict(_cpp_message(steps["expect"][1:], names)) if "expect" in steps else {}
    for step, key in (("expect_content", "text"), ("expect_reasoning", "thinking")):
        if step in steps:
            fields[key] = _string(steps[step][1:], names)
    if "expect_tool_calls" in steps:
        fields["calls"] = _cpp_calls(steps["expect_tool_calls"][-1], names)
    if "tools" in steps:
        fields["tools"] = tuple(_cpp_tool(part, names) for part in _split(steps["tools"][-1]))
    if "json_schema" in steps:
        fields["schema"] = json.loads(_string(steps["json_schema"][1:], names))
    think = "false" not in steps.get("enable_thinking", ())
    reply = _string(steps["test"][1:], names)
    return Sample(names["template"], reply, think=think, controls=tuple(names["specials"]), **fields)


def _cpp_statement(statement, names):
    """Returns a sample, or notes in `names` what the statement declares."""
    words = [item for item in statement if isinstance(item, str) and not isinstance(item, Literal)]
    if "peg_tester" in words and "=" in words:
        paths = re.findall(r"templates/([^']*)\.jinja", str(statement))
        names |= {"template": paths[-1] if paths else None, "specials": ()}
    elif "specials" in words:
        names["specials"] = _cpp_list(statement[-1][1:], names)
    elif "test" in words and "run" in words:
        return names.get("template") and _cpp_sample(statement, names)
    elif "=" in words or isinstance(statement[-1], list):
        at = statement.index("=") if "=" in words else len(statement) - 1
        name, value = statement[at - 1], statement[at + ("=" in words) :]
        readers = {"vector": _cpp_list, "common_chat_tool": _cpp_tool, "common_chat_msg": _cpp_message}
        read = next((read for kind, read in readers.items() if kind in words), _string)
        if isinstance(name, str) and (read is not _string or "=" in words):
            names.pop(name, None)
            names[name] = read(value, names)
    return None


def _cpp_samples(block, names):
    for statement in _split(block, ";"):
        begins = 0
        for at, item in enumerate(statement):  # a block ends with no semicolon
            if (
                isinstance(item, list)
                and item[0] == "{"
                and ";" in str(item)
                and any(";" in one for one in _groups(item))
            ):
                yield from _cpp_samples(item, dict(names))
                begins = at + 1
        with suppress(UnreadableError, LookupError, TypeError, ValueError):
            if sample := _cpp_statement(statement[begins:], names):
                yield sample


def llama_cpp_samples(source):
    """Those that are whole replies, under a template of `models/templates`, with their thinking separated."""
    return list(_cpp_samples(_tree((source / "tests/test-chat.cpp").read_text("utf-8")), {}))


def _go_fields(group):
    parts = _split(group) if group[0] == "{" else ()
    return {part[0]: part[2:] for part in parts if part[1:2] == [":"] and isinstance(part[0], str)}


def _go_value(items):
    last = items[-1]
    if isinstance(last, list) and last[0] == "(":
        if items[0] not in ("testArgs", "float64", "int64", "int32", "api"):
            raise UnreadableError(items[0])
        return _go_value(_split(last)[0]) if last[1:] else {}
    if isinstance(last, list):
        if "map" in items[:1] or (_go_fields(last) and len(items) == 1):
            return {key: _go_value(value) for key, value in _go_fields(last).items()}
        return [_go_value(part) for part in _split(last)]
    if isinstance(last, Literal):
        return _string(items, {})
    try:
        return json.loads("null" if last == "nil" else last)
    except ValueError:
        raise UnreadableError(last) from None


def _go_calls(items):
    functions = (_go_fields(group) for item in items if isinstance(item, list) for group in _groups(item))
    return [
        (_string(one["Name"], {}), _go_value(one["Arguments"]) if "Arguments" in one else {})
        for one in functions
        if "Name" in one
    ]


def _go_sample(template, fields, around_call):
    def first(*keys):
        return next((fields[key] for key in keys if key in fields), [])

    if call := first("rawToolCall"):
        reply, calls = around_call.format(_string(call, {})), _go_calls(first("wantToolCall"))
        return Sample(template, reply, calls=calls, think=False) if calls else None
    if steps := first("steps"):
        rows = [_go_fields(group) for group in _groups(steps[-1])]
        reply, text = ("".join(_string(row.get(key, []), {}) for row in rows) for key in ("input", "content"))
        calls = [
            (_string(row["name"], {}), _arguments(_string(row["args"], {}))) for row in rows if "args" in row
        ]
        return Sample(template, reply, text, calls=calls, think=False) if calls else None
    if "inputs" in fields and isinstance(template, dict):
        reply, text = "".join(_go_value(fields["inputs"])), _string(first("content"), {})
        name = template.get(fields["tmpl"][0])
        return name and Sample(name, reply, text, calls=_go_calls(first("calls")), think=False)
    expected = (
        first("expectedContent", "expectedText", "wantContent"),
        first("expectedThinking", "wantThinking"),
        first("expectedCalls", "expectedToolCalls", "wantCalls"),
    )
    if not (first("input", "chunks") and any(expected)) or "lastMessage" in fields:
        return None
    reply = "".join(_go_value(first("input", "chunks")))
    text, thinking = (_string(one, {}) for one in expected[:2])
    think = bool(thinking) or "true" in first("hasThinking", "thinkingEnabled")
    return Sample(template, reply, text, thinking, _go_calls(expected[2]), think=think)


def _go_function_sample(template, body):
    """A test that feeds one reply and compares the results. Only the names of its calls are followed."""
    feeds = [
        group
        for block in _groups(body)
        for name, group in pairwise(block)
        if isinstance(name, str) and re.fullmatch(r"Add|\w+AddAll", name)
    ]
    if len(feeds) != 1 or "for" in body or "Message" in str(body):
        return None
    wanted = {"content": [], "thinking": [], "Name": []}
    for name, *signs, value in zip(body, body[1:], body[2:], body[3:], strict=False):
        if signs == ["!", "="] and isinstance(value, Literal) and str(name) in wanted:
            wanted[name].append(value)
    if not any(map(any, wanted.values())):
        return None
    arguments = _split(feeds[0])
    fed = arguments[-1 if arguments[0] == ["t"] else 0]
    reply = "".join(_go_value(fed)) if isinstance(fed[-1], list) else _string(fed, {})
    text, thinking = ("".join(wanted[key][:1]) for key in ("content", "thinking"))
    return Sample(
        template, reply, text, thinking, [(name, ANY) for name in wanted["Name"]], think=bool(thinking)
    )


_GO_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def ollama_samples(path, template, around_call="{}"):
    """The rows of a file's tables, and its simpler tests. Each is offered the tools that its calls imply."""
    tree = _tree(path.read_text("utf-8"))
    readers = [partial(_go_sample, template, _go_fields(group), around_call) for group in _groups(tree)]
    if isinstance(template, str):
        readers += (partial(_go_function_sample, template, body) for body in tree if isinstance(body, list))
    for read in readers:
        with suppress(UnreadableError):
            if sample := read():
                sample.tools = _implied_tools(sample.calls)
                yield sample


def _implied_tools(calls):
    properties = {name: {} for name, _ in calls}
    for name, arguments in calls:
        if isinstance(arguments, dict):
            properties[name] |= {
                key: {"type": _GO_TYPES.get(type(one), "null")} for key, one in arguments.items()
            }
    return tuple(Tool(name=name, parameters={"properties": one}) for name, one in properties.items())
