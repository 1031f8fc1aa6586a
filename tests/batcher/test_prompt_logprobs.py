"""The log-probabilities of a prompt, however much of it is cached."""

import pytest

from tests.batcher.paper import END, PaperDecoder, PaperDriver, words

SCORED = {"logprobs": 1, "prompt_logprobs": True}


@pytest.mark.parametrize("memory", ["full", "window", "recurrent"])
def test_a_prompt_is_scored_alike_new_cached_without_scores_and_cached_with_them(memory):
    driver, prompt = PaperDriver(PaperDecoder(memory=memory)), words(1, 200)
    assert driver.is_scored_right(driver.run(prompt[:100], 0, **SCORED))
    driver.run(prompt)
    longer, again = driver.run(prompt, 3, **SCORED), driver.run(prompt, 0, **SCORED)
    assert driver.is_scored_right(longer) and driver.is_right(longer) and longer.cached < 100
    assert driver.is_scored_right(again) and again.cached > 190 and again.text == ""


def test_choices_that_arrive_together_compute_their_context_once():
    driver, context = PaperDriver(), words(1, 25)
    choices = [driver.start(context + words(seed, 5), 0, **SCORED) for seed in range(2, 8)]
    driver.drain()
    assert all(map(driver.is_scored_right, choices))
    assert driver.decoder.decoded == 24 + 6 * (1 + 5)


@pytest.mark.parametrize("other", [{"scope": "another key"}, {"logprobs": 2}, {"cache_prompt": False}])
def test_scores_are_not_shared_with_a_prompt_that_must_not_have_them(other):
    driver, prompt = PaperDriver(), words(1, 100)
    driver.run(prompt, 0, **SCORED)
    call = driver.run(prompt, 0, **SCORED | other)
    assert driver.is_scored_right(call) and call.cached == 0


def test_a_token_that_ends_the_reply_has_its_log_probability_too():
    call = PaperDriver(PaperDecoder(lambda _: END)).run(words(1, 10), 1, **SCORED)
    assert [logprob.token for logprob in call.events[-2].logprobs] == [END]
