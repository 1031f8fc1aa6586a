"""Drafts learn across requests, within a bound, and only within a scope."""

import pytest

from moorage.sdk.batcher import _history as history
from tests.batcher.paper import END, PaperDecoder, PaperDriver, reciting, words

ANSWER = words(9, 120)


def steps_to_answer(driver, prompt, **job):
    driver.decoder.language = reciting(prompt, ANSWER)
    call = driver.start(prompt, None, **job)
    steps = driver.drain()
    assert list(call.finished.tokens) == ANSWER
    return steps


def test_an_earlier_reply_is_drafted_for_its_own_scope_only():
    driver = PaperDriver(PaperDecoder(token_cost=0.05))
    assert steps_to_answer(driver, words(1, 10), scope="ann") > 110
    assert steps_to_answer(driver, words(2, 10), scope="bob") > 110
    assert steps_to_answer(driver, words(3, 10), scope="ann") < 20


def test_an_earlier_prompt_is_drafted_too():
    driver = PaperDriver(PaperDecoder(lambda _: END, token_cost=0.05))
    driver.run(ANSWER)
    assert steps_to_answer(driver, words(1, 10)) < 20


def test_so_is_the_prompt_of_a_cancelled_request():
    driver = PaperDriver(PaperDecoder(token_cost=0.05, batch=512))
    call = driver.start(ANSWER, None)
    driver.step()
    call.generation.cancel()
    driver.drain()
    assert steps_to_answer(driver, words(1, 10)) < 20


def test_without_the_prefix_cache_nothing_is_kept():
    driver = PaperDriver(prefix_cache=False)
    assert min(steps_to_answer(driver, words(seed, 10)) for seed in (1, 2)) > 110


def test_the_longest_match_wins_over_the_latest():
    corpus, context = history.Corpus([1, 2, 3, 4, 5, 10, 0, 4, 5, 20, 0]), [0] * 20 + [1, 2, 3, 4, 5]
    match = corpus.find(context, history.ngram_keys(context))
    assert (corpus.tokens[match.position], match.length) == (10, 5)


def test_it_survives_being_saved():
    before, after = PaperDriver(), PaperDriver(PaperDecoder(token_cost=0.05))
    steps_to_answer(before, words(1, 10), scope="ann")
    for scope, data in before.batcher.history.save():
        after.batcher.history.restore(scope, data)
    assert steps_to_answer(after, words(2, 10), scope="ann") < 20


@pytest.mark.parametrize("scopes", [1, 7])
def test_the_oldest_text_is_forgotten_first(scopes, monkeypatch):
    monkeypatch.setattr(history, "_SCOPE_TOKENS", 1000)
    monkeypatch.setattr(history, "_TOTAL_TOKENS", 2000)
    kept = history.DraftHistory()
    for number in range(50):
        kept.add(str(number % scopes), history.Corpus([number] * 200), 0)
    tokens = [token for scope in range(scopes) for token in kept.of(str(scope)).corpus.tokens if token >= 0]
    assert len(tokens) <= min(2000, 1000 * scopes) and tokens.count(49) == 200 and min(tokens) > 30


def test_a_full_history_is_restored_whole(monkeypatch):
    monkeypatch.setattr(history, "_SCOPE_TOKENS", 1000)
    before, after = history.DraftHistory(), history.DraftHistory()
    for seed in range(4):
        before.add("ann", history.Corpus(words(seed, 200)), 0)
    after.restore(*next(before.save()))
    assert after.of("ann").corpus.tokens == before.of("ann").corpus.tokens
