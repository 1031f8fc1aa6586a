"""A spread that the settings ask for, and a context beyond the model's own."""

from tests.planner.paper import PaperModel, card, reasons, split


def test_spread_uses_every_card_though_one_would_do():
    cards = card("a", 24), card("b", 24), card("c", 24)
    assert len(split(PaperModel().plan(*cards))) == 1
    shares = split(PaperModel().plan(*cards, spread=True))
    assert sum(shares.values()) == 20 and sorted(shares) == ["a", "b", "c"]
    assert min(shares.values()) >= 4


def test_spread_with_one_card_is_the_usual_plan():
    assert split(PaperModel().plan(card("a", 24), spread=True)) == {"a": 20}


def test_a_context_beyond_the_trained_one_says_what_a_request_gets():
    assert "trained on 1,048,576 tokens, and a request gets no more" in reasons(
        PaperModel().plan(context=2**20 + 1)
    )
    assert "trained on" not in reasons(PaperModel().plan(context=2**20))
