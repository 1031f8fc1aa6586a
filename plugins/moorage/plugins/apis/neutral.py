"""Small translations to and from the neutral types, which every dialect must make in the same way."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from moorage.sdk import Image, Logprob, Message

_MOST_TOKENS = 2**31 - 1
_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^{_BILLING}(?:(?:[ \t]*[\w.-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)
"""It ends with its last `name=value;`, since a router may join the next block to it with no line break."""
_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def message_from(role: str) -> Message:
    """An empty message with this role. One that no API defines is kept for the templates that read it."""
    known = _ROLES.get(role.lower())
    return Message(role=known or "user", custom_role="" if known else role)


def without_billing(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Claude Code's billing line differs in each request, and so would defeat the prefix cache."""
    kept = []
    for message in messages:
        if message.role != "system" or _BILLING not in message.text:
            kept.append(message)
            continue
        images = (part for part in message.content if isinstance(part, Image))
        if content := paragraphs((_BILLING_LINE.sub("", message.text), *images)):
            kept.append(msgspec.structs.replace(message, content=content))
    return tuple(kept)


def paragraphs(parts: Iterable[str | Image]) -> tuple[str | Image, ...]:
    """A message's content. A blank line keeps one of its texts from running into the next."""
    content: list[str | Image] = []
    for part in filter(None, parts):
        follows_text = content and isinstance(content[-1], str)
        content.append(f"\n\n{part}" if follows_text and isinstance(part, str) else part)
    return tuple(content)


def placeholder(role: str, kind: object) -> str:
    """What a model is shown for content that was left out. In its own turns, nothing: it would copy it."""
    return "" if role == "assistant" else f"[{kind!s:.40} not shown]"


def arguments_text(arguments: str | dict[str, Any]) -> str:
    """`ToolCall.arguments`, from either of the forms in which clients send them."""
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def token_limit(asked: int | None) -> int | None:
    """`Options.num_predict`. Clients spell "no limit" as a huge number, or as any negative one."""
    return None if asked is None else max(-1, min(asked, _MOST_TOKENS))


def describe_token(logprob: Logprob) -> dict[str, Any]:
    """A token and its log probability, without the alternatives."""
    piece = logprob.piece
    return {"token": piece.decode(errors="replace"), "logprob": logprob.logprob, "bytes": list(piece)}
