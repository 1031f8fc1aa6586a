"""Jinja templates, as Hugging Face's `transformers` runs them, in a sandbox with a work limit."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import minijinja

from moorage.plugins.chat.shield import STAND_INS
from moorage.plugins.chat.templates.base import Call, Conversation, Json, TemplateError, Turn

# Fuel is spent on each instruction and on the bytes that it allocates. This much is a few seconds' work.
_FUEL = 50_000_000
_MAX_INDENT = 16
_NAME = "chat"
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
            filters={"tojson": _to_json, "from_json": lambda text: _sealed(json.loads(text))},
            tests={"iterable": _is_iterable, "sequence": lambda value: isinstance(value, Sequence | Mapping)},
            globals={"raise_exception": _refuse, "strftime_now": _now, "mutable_list": _MutableList},
        )
        try:
            self._environment.add_template(_NAME, _portable(source))
            self._variables = self._environment.undeclared_variables_in_template(_NAME)
        except minijinja.TemplateError as error:
            raise TemplateError(
                f"The chat template is not valid Jinja: {_describe(error)}.", "Correct the template."
            ) from error

    def reads(self, name: str) -> bool:
        return name in self._variables or re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def render(self, conversation: Conversation) -> str:
        variables = {name: _sealed(value) for name, value in _variables(conversation).items()}
        try:
            return self._environment.render_template(_NAME, **variables)
        except minijinja.TemplateError as error:
            raise TemplateError(f"The chat template failed: {_describe(error)}.", _REMEDY) from None
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:  # from below
            raise TemplateError(f"The chat template failed: {error}.", _REMEDY) from None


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
    """Templates test for keys, so a key with nothing to say is left out."""
    content = [{"type": "text", "text": turn.content}] if conversation.content_as_parts else turn.content
    message: Json = {"role": turn.role, "content": content}
    if turn.thinking:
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


class _Sealed:
    """Hides a container's methods: a template could use them to do work that costs it no fuel."""

    _methods: frozenset[str] = frozenset()

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in type(self)._methods:
            return object.__getattribute__(self, name)
        raise AttributeError(f"a list or a mapping has no method {name}")


class _Map(_Sealed, dict[str, Any]):
    _methods = frozenset({"get", "items", "keys", "values"})


class _List(_Sealed, list[Any]):
    _methods = frozenset({"count", "index"})


class _MutableList(_Sealed, list[Any]):
    _methods = frozenset({"append", "pop"})


def _sealed(value: Any) -> Any:
    if isinstance(value, dict):
        return _Map({key: _sealed(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _List([_sealed(item) for item in value])
    return value


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Sequence[str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    between, colon = separators or (", " if indent is None else ",", ": ")
    if (indent or 0) > _MAX_INDENT or len(between + colon) > _MAX_INDENT:
        raise ValueError("tojson was asked for too much padding")
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=(between, colon), sort_keys=sort_keys
    )
    return re.sub(r"[^\x00-\x7f]", _escape, text) if ensure_ascii else text


def _escape(match: re.Match[str]) -> str:
    return match[0] if ord(match[0]) in STAND_INS else json.dumps(match[0])[1:-1]


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable)


def _now(pattern: str) -> str:
    if re.search(r"%\W*\d", pattern):
        raise ValueError("strftime_now takes no field widths")
    return datetime.now().strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise TemplateError(
        f"The chat template refuses this conversation: {str(reason)[:300].rstrip('.')}.", _REMEDY
    )


def _describe(error: minijinja.TemplateError) -> str:
    if error.kind == "OutOfFuel":
        return "it went over the work limit"
    return f"{error.detail or error.kind} (line {error.line})"
