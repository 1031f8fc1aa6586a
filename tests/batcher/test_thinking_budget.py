"""A budget for thinking, on a paper model that thinks until it is stopped."""

import pytest

from moorage.sdk import ThinkingBudget
from tests.batcher.paper import END, PaperDecoder, PaperDriver


def reply(opening, thought, tokens, opened=False):
    def language(history):
        written = bytes(history[1:])
        if b"</t>" in written:
            return [*b"Done.", END][len(written.partition(b"</t>")[2])]
        return (opening + thought * 99).encode()[len(written)]

    budget = ThinkingBudget(tokens=tokens, opening="" if opened else "<t>", closing="</t>")
    return PaperDriver(PaperDecoder(language)).run([1], 40, thinking_budget=budget).text


@pytest.mark.parametrize(
    ("opening", "thought", "tokens", "expected"),
    [
        ("<t>", "hm ", 8, "<t>hm hm</t>Done."),
        ("\n<t>", "hm ", 0, "\n<t></t>Done."),
        ("<t>", "é", 6, "<t>éé</t>Done."),
        ("<t>a</t>", "", 6, "<t>a</t>Done."),
        ("<t>a</t>", "", 9, "<t>a</t>Done."),
        ("Say <t>", "x", 2, "Say <t>" + "x" * 33),
    ],
)
def test_thinking_is_closed_at_its_budget_and_nothing_else_is(opening, thought, tokens, expected):
    assert reply(opening, thought, tokens) == expected


def test_thinking_that_the_prompt_opened_counts_from_the_first_token():
    assert reply("", "hm ", 2, opened=True) == "hm</t>Done."
