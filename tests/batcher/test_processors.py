"""A logits processor decides every token, and sees only the reply, whatever the batcher does for speed."""

import pytest

from moorage.sdk import MoorageError, ThinkingBudget
from tests.batcher.paper import PaperDecoder, PaperDriver, copycat, expected, words

PROMPT = words(1, 16) * 4


class Interrupter:
    """Makes every eleventh token a digit, which no draft foresees."""

    def __init__(self):
        self.seen = []

    def __call__(self, tokens, logits):
        self.seen.append(tuple(tokens))
        if len(tokens) % 11 == 10:
            logits[ord("0") + len(tokens) % 7] = 9

    def check(self, call):
        def language(history):
            length = len(history) - len(call.prompt)
            return ord("0") + length % 7 if length % 11 == 10 else copycat(history)

        reply = call.finished.tokens
        assert reply == expected(language, call.prompt, 150)
        assert self.seen == [reply[:length] for length in range(150)]


@pytest.mark.parametrize("memory", ["full", "window", "recurrent"])
@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_drafts_are_verified_against_the_processed_logits(memory, drafts):
    draft = PaperDecoder(copycat, step_cost=0.02) if drafts == "model" else None
    driver = PaperDriver(PaperDecoder(copycat, memory=memory, token_cost=0.02), draft=draft)
    processor = Interrupter()
    processor.check(driver.run(PROMPT, 150, logits_processors={"p": processor}))
    assert 0 < driver.batcher.speculator.accepted < driver.batcher.speculator.drafted


def test_a_preempted_reply_is_not_processed_again():
    driver, processors = PaperDriver(PaperDecoder(copycat, context=300)), [Interrupter(), Interrupter()]
    calls = [driver.start(words(at, 40), 150, logits_processors={"p": p}) for at, p in enumerate(processors)]
    driver.drain()
    assert calls[1].warnings == ["request_suspended"]
    for processor, call in zip(processors, calls, strict=True):
        processor.check(call)


def test_a_failure_in_the_middle_of_a_draft_leaves_the_neighbour_whole():
    def fail(tokens, _):
        if len(tokens) == 30:
            raise MoorageError("No.")

    driver = PaperDriver(PaperDecoder(copycat, token_cost=0.02))
    failed, neighbour = driver.start(PROMPT, 99, logits_processors={"p": fail}), driver.start(PROMPT, 99)
    driver.drain()
    assert failed.events[-1].cause == "No." and len(failed.text) == 30
    assert driver.is_right(neighbour)


def test_processors_run_in_order_and_a_thinking_budget_has_the_last_word():
    processors = {
        "first": lambda _, logits: logits.put(ord("a"), 9),
        "second": lambda _, logits: logits.put(logits.argmax() + 1, 10),
    }
    budget = ThinkingBudget(tokens=2, opening="", closing="</t>")
    assert PaperDriver().run([1], 7, logits_processors=processors, thinking_budget=budget).text == "bb</t>b"
