"""Jinja templates, as Hugging Face's `transformers` runs them, in a sandbox with a work limit."""

import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import minijinja

from moorage.plugins.chat.escaping import PLACEHOLDERS
from moorage.plugins.chat.templates.base import Call, Conversation, Json, TemplateError, Turn

# Fuel is spent on each instruction and on the bytes that it allocates. This much is about a second's work.
_FUEL = 10_000_000
_MAX_INDENT = 16
# A function of ours costs one unit of fuel however long it takes, so those have a time limit instead.
_SECONDS = 5
_deadline: ContextVar[float] = ContextVar("deadline")
_NAME = "chat"
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OVER_LIMIT = "it went over the work limit"
_REMEDY = "Change the messages, or set `template` for this model in the config."


class JinjaTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        self._environment = minijinja.Environment(
            fuel=_FUEL,
            debug=False,  # it would quote the conversation in errors, and so in the log
            trim_blocks=True,
            lstrip_blocks=True,
            auto_escape_callback=lambda _name: False,
            filters={"tojson": _to_json, "from_json": _from_json},
            tests={"iterable": _is_iterable, "sequence": _is_sequence},
            globals={
                "null": None,
                "raise_exception": _refuse,
                "strftime_now": _now,
                "mutable_list": _MutableList,
            },
        )
        try:
            self._environment.add_template(_NAME, _portable(source))
        except minijinja.TemplateError as error:
            raise TemplateError(
                f"The chat template is not valid Jinja: {_describe(error)}.", "Correct the template."
            ) from error

    def reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def render(self, conversation: Conversation) -> str:
        _deadline.set(time.thread_time() + _SECONDS)
        try:
            return self._environment.render_str(_preamble(_variables(conversation)))
        except minijinja.TemplateError as error:
            raise TemplateError(f"The chat template failed: {_describe(error)}.", _REMEDY) from None
        except (
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            RecursionError,
        ) as error:  # from our filters
            raise TemplateError(f"The chat template failed: {error}.", _REMEDY) from None


def _preamble(variables: Json) -> str:
    """Set the variables and run the template. JSON is a Jinja literal, once `null` is defined.

    Passed as Python objects instead, they would show the template their methods, and take the GIL at every
    use: some templates look at every earlier message for each message.
    """
    settings = (
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}"
        for name, value in variables.items()
        if _VARIABLE.fullmatch(name)
    )
    return "".join(settings) + f'{{% extends "{_NAME}" %}}'


def _variables(conversation: Conversation) -> Json:
    variables: Json = {}
    if conversation.think is not None:
        variables |= {"enable_thinking": conversation.think, "thinking": conversation.think}
    if conversation.effort is not None:
        variables["reasoning_effort"] = conversation.effort
    return {
        **variables,
        **conversation.variables,
        "messages": [_message(turn, conversation) for turn in conversation.turns],
        "tools": conversation.tools or None,
        "add_generation_prompt": True,
    }


def _message(turn: Turn, conversation: Conversation) -> Json:
    """Templates test for keys, so a key with an empty value is left out."""
    content = [{"type": "text", "text": turn.content}] if conversation.content_as_parts else turn.content
    message: Json = {"role": turn.role, "content": content}
    if turn.thinking or conversation.thinking_always:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.thinking)
    if turn.calls:
        message["tool_calls"] = [_call(call, conversation.arguments_as_text) for call in turn.calls]
    if turn.answers:
        message |= {"tool_call_id": turn.answers.id, "name": turn.answers.name}
    return message


def _call(call: Call, as_text: bool) -> Json:
    arguments = _to_json(call.arguments) if as_text else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _portable(source: str) -> str:
    """Rewrite what MiniJinja lacks: the `generation` tag, which only marks text, and lists that grow."""
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    for name in set(re.findall(r"(\w+)\.append\(", source)):
        source = re.sub(rf"(\b{name}\s*=\s*)\[\]", r"\1mutable_list()", source)
    return source


class _MutableList(list[Any]):
    """Its other methods are hidden: a template could use them to do work that costs it no fuel."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("append", "pop"):
            return super().__getattribute__(name)
        raise AttributeError(f"a list has no method {name}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Sequence[str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    _check_time()
    between, colon = separators or (", " if indent is None else ",", ": ")
    if (indent or 0) > _MAX_INDENT or len(between + colon) > _MAX_INDENT:
        raise ValueError("tojson was asked for too much padding")
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=(between, colon), sort_keys=sort_keys
    )
    return re.sub(r"[^\x00-\x7f]", _escape, text) if ensure_ascii else text


def _escape(match: re.Match[str]) -> str:
    return match[0] if ord(match[0]) in PLACEHOLDERS else json.dumps(match[0])[1:-1]


def _from_json(text: str) -> Any:
    _check_time()
    return json.loads(text)


def _is_iterable(value: Any) -> bool:
    """MiniJinja's own test wrongly counts `none` as iterable."""
    _check_time()
    return isinstance(value, Iterable)


def _is_sequence(value: Any) -> bool:
    """MiniJinja's own test does not count strings and mappings as sequences, as Jinja's does."""
    _check_time()
    return isinstance(value, Sequence | Mapping)


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise ValueError(_OVER_LIMIT)


def _now(pattern: str) -> str:
    _check_time()
    if re.search(r"%\W*\d", pattern):
        raise ValueError("strftime_now takes no field widths")
    return datetime.now().strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise TemplateError(
        f"The chat template refuses this conversation: {str(reason)[:300].rstrip('.')}.", _REMEDY
    )


def _describe(error: minijinja.TemplateError) -> str:
    if error.kind == "OutOfFuel":
        return _OVER_LIMIT
    fault = error.detail or error.message.partition(" (in ")[0]
    return f"{fault} (line {error.line})"
