"""Turns a client's messages into turns that the model's template will take."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence, ValuesView
from itertools import count, groupby, pairwise, product

from msgspec.structs import replace

from moorage.plugins.chat.capabilities import Capabilities, ToolCapabilities
from moorage.plugins.chat.escaping import Escaper
from moorage.plugins.chat.replies.notations import dump
from moorage.plugins.chat.templates.base import Call, Json, Turn
from moorage.sdk import Message, ToolCall

_TOOLS_PROMPT = """You can call these tools:
<tools>
{tools}
</tools>
To call one, reply in this form:
{example}
If no tool is needed, just answer."""
_EXAMPLE = Call("tool_name", {"parameter_name": "value"}, "0")

_MAX_NESTING = 64

_FILLER_REPLY = "OK."
"""The assistant's turn between a call or its result and the user's next, for templates that insist on one."""


def to_turns(messages: Sequence[Message], escaper: Escaper, capabilities: Capabilities) -> list[Turn]:
    """Escape the client's text, and pair each result with its call.

    Calls are numbered afresh: clients leave ids out, and templates have their own rules for them. Results
    are put in the order of their calls, since most templates show nothing else to match them by.
    """
    turns: list[Turn] = []
    numbers = count()
    waiting = _OpenCalls([])
    for is_result, group in groupby(_results_first(messages), key=lambda message: message.role == "tool"):
        if is_result:
            turns += _results(list(group), waiting, escaper)
            continue
        for message in group:
            calls = tuple(_call(call, next(numbers), escaper, capabilities) for call in message.tool_calls)
            if message.role == "assistant":
                waiting = _OpenCalls(list(zip(message.tool_calls, calls, strict=True)))
            role, content = (
                str(message.role),
                escaper.content(message.content, trusted=message.role != "user"),
            )
            if message.custom_role and capabilities.reads_role(message.custom_role):
                role = escaper.text(message.custom_role)
            elif message.custom_role:
                content = f"{escaper.text(message.custom_role)}: {content}"
            turns.append(Turn(role, content, escaper.text(message.thinking, trusted=True), calls))
    return turns


def _results_first(messages: Sequence[Message]) -> Iterator[Message]:
    """Whatever was said while a tool ran comes after the tool's result."""
    has_calls = False
    for is_reply, run in groupby(messages, key=lambda message: message.role == "assistant"):
        group = list(run)
        yield from sorted(group, key=lambda message: message.role != "tool") if has_calls else group
        has_calls = is_reply and bool(group[-1].tool_calls)


def _call(call: ToolCall, number: int, escaper: Escaper, capabilities: Capabilities) -> Call:
    name = escaper.text(call.name)
    call_id = capabilities.tools.codec.syntax.id_format.format(name=name, number=number)
    return Call(name, escaper.value(arguments_of(call) or {}), call_id)


def arguments_of(call: ToolCall) -> Json | None:
    """None for broken ones, as from a call that another server cut short. Refusing would end the chat."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}", strict=False)
        dump(arguments).encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) and _is_shallow(arguments) else None


def _is_shallow(value: Json) -> bool:
    """Arguments come as text, so the server's limit on nesting has not seen them."""
    level: list[object] = [value]
    for _ in range(_MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups if isinstance(group, list | ValuesView) for item in group]
    return not level


class _OpenCalls:
    """The calls of one turn that have no result yet."""

    def __init__(self, pairs: list[tuple[ToolCall, Call]]) -> None:
        self._calls = dict(enumerate(call for _, call in pairs))
        self._positions: defaultdict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)
        """By id and name, where None stands for any."""
        for position, (given, _) in enumerate(pairs):
            for key in product((given.id, None), (given.name, None)):
                self._positions[key].append(position)

    def take(self, result: Message) -> tuple[int, Call] | None:
        """The call that a result answers, with its position: by id, then by name, then by order."""
        ids = (result.tool_call_id, None) if result.tool_call_id else (None,)
        for key in product(ids, (result.name, None)):
            positions = self._positions.get(key)
            while positions:
                if (position := positions.popleft()) in self._calls:
                    return position, self._calls.pop(position)
        return None


def _results(messages: list[Message], waiting: _OpenCalls, escaper: Escaper) -> list[Turn]:
    results, unmatched = {}, []
    for message in sorted(messages, key=lambda message: not message.tool_call_id):
        content = escaper.content(message.content)
        if found := waiting.take(message):
            results[found[0]] = Turn("tool", content, answers=found[1])
        else:  # its call was dropped with the oldest turns, or never sent
            unmatched.append(_as_user(content))
    return [results[position] for position in sorted(results)] + unmatched


def _as_user(result: str) -> Turn:
    return Turn("user", f"<tool_response>\n{result}\n</tool_response>")


def adapt(turns: list[Turn], tools: Sequence[Json], capabilities: Capabilities) -> list[Turn]:
    """Rewrite whatever the template would refuse or leave out. No text is lost.

    `tools` are those that the template will not list, which go in the system prompt instead.
    """
    if tools:
        example = capabilities.tools.codec.write([_EXAMPLE])
        listing = Turn("system", _TOOLS_PROMPT.format(tools="\n".join(map(dump, tools)), example=example))
        opening = _count_opening_system(turns)
        turns = [*turns[:opening], listing, *turns[opening:]]
    if any(turn.calls for turn in turns):
        turns = _adapt_calls(turns, capabilities.tools)
    if any(map(_is_empty_reply, turns)) and not capabilities.takes_empty_reply:
        turns = [turn for turn in turns if not _is_empty_reply(turn)]
    turns = _adapt_system(turns, capabilities)
    if not any(map(_is_query, turns)) and capabilities.needs_query:
        turns.insert(_count_opening_system(turns), Turn("user"))
    if any(turn.calls for turn in turns) and not capabilities.tools.user_may_follow_result:
        turns = list(_with_filler_replies(turns))
    if not _alternates(turns) and capabilities.must_alternate:
        turns = _merged(turns, "user", "assistant")
        opening = _count_opening_system(turns)
        if turns[opening:] and turns[opening].role == "assistant":
            turns.insert(opening, Turn("user"))
    return turns


def _is_empty_reply(turn: Turn) -> bool:
    return turn.role == "assistant" and not (turn.content or turn.calls)


def _is_query(turn: Turn) -> bool:
    return turn.role == "user" and not turn.content.lstrip().startswith("<tool_response>")


def _adapt_calls(turns: list[Turn], capabilities: ToolCapabilities) -> list[Turn]:
    if capabilities.content_hides_calls:  # a Go template would join these turns itself
        turns = _merged(turns, "assistant")
    if not capabilities.parallel:
        turns = list(_one_call_at_a_time(turns))
    adapted: list[Turn] = []
    for as_user, group in groupby(
        turns, key=lambda turn: turn.role == "tool" and not capabilities.writes_results
    ):
        if as_user:
            adapted.append(Turn("user", "\n".join(_as_user(turn.content).content for turn in group)))
        else:
            adapted += (_adapt_call(turn, capabilities) if turn.calls else turn for turn in group)
    return adapted


def _adapt_call(turn: Turn, capabilities: ToolCapabilities) -> Turn:
    if not capabilities.writes_calls or (turn.content and capabilities.content_hides_calls):
        return replace(turn, content=_join(turn.content, capabilities.codec.write(turn.calls)), calls=())
    only_thinking = capabilities.shows_thinking and not capabilities.shows_content
    if only_thinking or (turn.thinking and not capabilities.thinking_with_content):
        return replace(turn, content="", thinking=_join(turn.thinking, turn.content))
    return turn


def _one_call_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    results = {turn.answers.id: turn for turn in turns if turn.answers}
    for turn in turns:
        if not turn.calls and not turn.answers:
            yield turn
        for position, call in enumerate(turn.calls):
            yield replace(turn if position == 0 else Turn("assistant"), calls=(call,))
            if call.id in results:
                yield results[call.id]


def _adapt_system(turns: list[Turn], capabilities: Capabilities) -> list[Turn]:
    """A system message that cannot be one joins the tool's result or the user's turn beside it.

    It is not moved to the top, which would change the start of the prompt and so defeat the prefix cache.
    After a result it must not become a user's turn, at which templates drop the thinking of the tool loop.
    """
    adapted: list[Turn] = []
    folded = False
    for turn in _merged(turns, "system"):
        fold = turn.role == "system" and not (
            capabilities.takes_late_system if adapted else _takes_opening_system(turns, capabilities)
        )
        if fold and adapted and adapted[-1].role == "tool":
            adapted[-1] = replace(adapted[-1], content=_join(adapted[-1].content, turn.content))
            continue
        if fold:
            turn = replace(turn, role="user")
        if (fold or folded) and adapted and adapted[-1].role == turn.role == "user":
            turn = replace(turn, content=_join(adapted.pop().content, turn.content))
        adapted.append(turn)
        folded = fold
    return adapted


def _takes_opening_system(turns: list[Turn], capabilities: Capabilities) -> bool:
    return capabilities.takes_system and (turns[-1].role == "user" or not capabilities.forgets_system)


def _with_filler_replies(turns: list[Turn]) -> Iterator[Turn]:
    for previous, turn in pairwise([Turn(""), *turns]):
        if (previous.role == "tool" or previous.calls) and turn.role == "user":
            yield Turn("assistant", _FILLER_REPLY)
        yield turn


def _merged(turns: list[Turn], *roles: str) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and runs[-1][-1].role == turn.role and turn.role in roles and not runs[-1][-1].calls:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        replace(run[-1], content=_join(*(t.content for t in run)), thinking=_join(*(t.thinking for t in run)))
        for run in runs
    ]


def _alternates(turns: list[Turn]) -> bool:
    roles = ["assistant", *(turn.role for turn in turns if turn.role != "system")]
    return all(one != other or one == "tool" for one, other in pairwise(roles))


def _count_opening_system(turns: list[Turn]) -> int:
    return next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
