"""What happens to a prompt that is too long: the context grows, old turns go, or it is refused."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from msgspec import structs

from moorage.core.errors import PromptTooLongError
from moorage.core.runner.prompt import MAX_TOKEN_CHARACTERS, Prompt
from moorage.core.runner.protocol import Outgrown
from moorage.core.types.events import Warned
from moorage.core.types.requests import Chat, Completion, GenerateRequest, Image, Message, images_of

_REPLY_ROOM = 1024
"""Tokens to keep free for the reply, when growing the context or dropping turns."""

Build = Callable[[Chat | Completion], Prompt]


def check_images(request: GenerateRequest, tokens_of: Callable[[Image], int], max_context: int) -> None:
    """Refuse, before any is decoded, images that could not fit even if every earlier turn were dropped."""
    source = request.input
    if isinstance(source, Chat) and request.overflow == "truncate":
        source = structs.replace(source, messages=_kept(source.messages, _cuts(source.messages)[-1]))
    if (least := sum(map(tokens_of, images_of(source)))) >= max_context:
        raise _too_long("With its images, the prompt is", None, least, max_context)


def fit(
    request: GenerateRequest, build: Build, context: int, max_context: int
) -> tuple[Prompt, Warned | None] | Outgrown:
    """The prompt to run, with a warning if it was cut; or the context that would spare it that."""
    source = request.input
    asked = request.options.num_predict or 0
    room = min(asked, _REPLY_ROOM) if asked > 0 else _REPLY_ROOM
    least = _characters(source) // MAX_TOKEN_CHARACTERS
    whole = build(source) if least < max_context else None
    length = whole.length if whole else least
    least_room = min(room, context // 4)
    can_drop = request.overflow == "truncate" and isinstance(source, Chat)

    if context < min(length + least_room + 1, max_context) and (can_drop or length < max_context):
        return Outgrown(min(length + room, max_context))
    if whole and length + (least_room if can_drop else 0) < context:
        return whole, None
    if can_drop and isinstance(source, Chat):
        return _drop_turns(source, build, whole, context, least_room)
    raise _too_long("The prompt is", whole, least, max_context)


def _drop_turns(
    chat: Chat, build: Build, whole: Prompt | None, context: int, room: int
) -> tuple[Prompt, Warned | None]:
    cuts = _cuts(chat.messages)

    @cache
    def attempt(index: int) -> tuple[Prompt | None, int]:
        shorter = structs.replace(chat, messages=_kept(chat.messages, cuts[index]))
        least = _characters(shorter) // MAX_TOKEN_CHARACTERS
        return (build(shorter) if least < context else None), least

    def fits(index: int) -> bool:
        prompt, _ = attempt(index)
        return prompt is not None and prompt.length + room <= context

    def length(index: int) -> int:
        prompt, least = attempt(index)
        return prompt.length if prompt else least

    last = len(cuts) - 1
    chosen = bisect_left(range(last), True, key=fits)
    if whole and chosen < last and (spare := context - room - length(last)) > 1:
        # Each new start costs the whole prefix cache. So what goes is rounded up to a step of about half the
        # history that fits, and the same start serves until the conversation has grown by that much.
        step = 1 << int(spare * 0.7).bit_length() - 1
        goal = whole.length - math.ceil((whole.length - length(chosen)) / step) * step
        chosen = bisect_left(range(last - 1), True, lo=chosen, key=lambda index: length(index) <= goal)
    prompt, least = attempt(chosen)
    if prompt is None or prompt.length >= context:
        raise _too_long("Even without its earlier turns, the prompt is", prompt, least, context)
    dropped = len(chat.messages) - len(_kept(chat.messages, cuts[chosen]))
    if not dropped:
        return prompt, None
    amount = f" ({whole.length - prompt.length:,} of {whole.length:,} tokens)" if whole else ""
    message = (
        f"The conversation left no room for a reply in the context of {context:,} tokens, so its oldest "
        f"{dropped} of {len(chat.messages)} messages{amount} were dropped. Raise `context`, or start afresh."
    )
    return prompt, Warned("prompt_truncated", message)


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where the kept history may begin: at a user's turn or, after the last, at a step of a tool loop."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    last = users[-1] if users else 0
    steps = [index for index in range(last + 1, len(messages)) if messages[index].tool_calls]
    return [0, *users, *steps]


def _kept(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """All from `cut` on, with every system message and the last thing that the user asked."""
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    return tuple(m for index, m in enumerate(messages) if index >= cut or index == last or m.role == "system")


def _characters(source: Chat | Completion) -> int:
    if isinstance(source, Completion):
        return len(source.text) + len(source.suffix or "")
    return sum(len(m.text) + sum(len(call.arguments) for call in m.tool_calls) for m in source.messages)


def _too_long(subject: str, prompt: Prompt | None, least: int, limit: int) -> PromptTooLongError:
    tokens = prompt.length if prompt else least
    return PromptTooLongError(
        f"{subject} {'' if prompt else 'at least '}{tokens:,} tokens long, and the context holds {limit:,}.",
        "Shorten it, or raise `context` for this model; `moorage plan` shows what would fit.",
        prompt_tokens=tokens,
        limit=limit,
        at_least=int(prompt is None),
    )
