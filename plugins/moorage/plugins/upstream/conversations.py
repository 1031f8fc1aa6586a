"""Rewrites a conversation for a chat template that cannot be probed. No text is lost."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

Turn = dict[str, Any]
"""A message in OpenAI's form."""


def with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates refuse or skip any other, so each joins the result or the user's turn beside it."""
    kept: list[Turn] = []
    folded = False
    for turn in _results_first(turns):
        previous, is_system = kept[-1]["role"] if kept else None, turn["role"] == "system"
        if (is_system and previous in ("system", "user", "tool")) or (folded and turn["role"] == "user"):
            kept[-1] = _joined([kept[-1], turn])
        else:
            kept.append(turn | {"role": "user"} if is_system and kept else turn)
        folded = is_system and kept[-1]["role"] == "user"
    return kept


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """The user speaks first, the two sides take turns, and each result follows its call."""
    plain: list[Turn] = []
    calls: set[str] = set()
    for turn in turns:
        if turn["role"] != "tool":
            calls = {call["id"] for call in turn.get("tool_calls", ())}
        is_known = turn["role"] in ("system", "assistant") or turn.get("tool_call_id") in calls
        if not is_known and plain and plain[-1]["role"] == "tool":
            plain.append({"role": "assistant", "content": "OK."})
        plain.append(turn if is_known else {"role": "user", "content": turn["content"]})
    opening = int(bool(plain) and plain[0]["role"] == "system")
    if not plain[opening:] or plain[opening]["role"] != "user":
        plain.insert(opening, {"role": "user", "content": ""})
    runs = groupby(plain, key=lambda turn: (turn["role"], turn.get("tool_call_id")))
    return [_joined(list(run)) for _, run in runs]


def without_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    return alternating([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])


def _results_first(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Whatever was said while a tool ran comes after the tool's result."""
    has_calls = False
    for is_reply, run in groupby(turns, key=lambda turn: turn["role"] == "assistant"):
        group = list(run)
        yield from sorted(group, key=lambda turn: turn["role"] != "tool") if has_calls else group
        has_calls = is_reply and "tool_calls" in group[-1]


def _joined(turns: Sequence[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    contents = [turn["content"] for turn in turns if turn["content"]]
    joined = dict(turns[0])
    if all(isinstance(content, str) for content in contents):
        joined["content"] = "\n\n".join(contents)
    else:
        parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
        joined["content"] = [part for each in parts for part in each]
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    if thoughts := [turn["reasoning_content"] for turn in turns if "reasoning_content" in turn]:
        joined["reasoning_content"] = "\n\n".join(thoughts)
    return joined
