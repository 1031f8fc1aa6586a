import pytest

from moorage.sdk import BadRequestError, Completion, JsonFormat
from tests.chat.support import Subject

SUBJECT = Subject()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', "no", "maybe"),
        ('root ::= word "s"  # a plural }\nword ::= [a-z]+', "seas", "sea"),
        ('root ::= "(" root ")" | [0-9]{1,2}', "((42))", "((4)"),
        (r'root ::= "\u0041" [\u00e0-\u00ff] "\\u0041"', "Aé\\u0041", "Ae"),
        (
            'root ::= . start A a\nstart ::= [a&&b] [+--] [~~^]\nA ::= "\\[\t"\na ::= [^a-c-]',
            "\n&,^[\td",
            "\n&,^[\t-",
        ),
    ],
)
def test_a_grammar_holds_a_chat_and_a_completion(grammar, good, bad):
    for rendered in (
        SUBJECT.render(grammar=grammar),
        SUBJECT.format.render(Completion(grammar=grammar), None),
    ):
        assert (SUBJECT.allows(rendered, good), SUBJECT.allows(rendered, bad)) == (True, False)


def test_every_grammar_that_comes_with_the_engine_is_taken(engine_source):
    grammars = {path.stem: path.read_text("utf-8") for path in engine_source.glob("grammars/*.gbnf")}
    for grammar in grammars.values():
        SUBJECT.matcher(SUBJECT.render(grammar=grammar))
    assert SUBJECT.allows(SUBJECT.render(grammar=grammars["json"]), '{"a": [1.5, {"b": null}], "c": "é"}')
    assert SUBJECT.allows(SUBJECT.render(grammar=grammars["arithmetic"]), "(a+2)*b = 14\n")


def test_thinking_stays_free(family):
    subject = family("Qwen-Qwen3-0.6B")
    assert subject.allows(subject.render(grammar='root ::= "no"'), "<think>\nHm, yes?\n</think>\n\nno")


def chain(rules):
    return (
        "root ::= r0\n" + "".join(f'r{n} ::= "(" r{n + 1} ")"\n' for n in range(rules)) + f'r{rules} ::= "x"'
    )


@pytest.mark.parametrize(
    ("grammar", "fault"),
    [
        ('answer ::= "a"', "root"),
        ("root ::= other", "other"),
        ('root ::= ("a"', "Expected"),
        ("root ::= " + "(" * 5000, "recursion"),
        (chain(2000), "too many rules"),
        (chain(200).replace('"(" r', "([a]" * 12 + "r").replace(' ")"', ")?" * 12), "nested too deep"),
    ],
    ids=range(6),
)
def test_a_bad_grammar_is_refused(grammar, fault):
    with pytest.raises(BadRequestError, match=fault):
        SUBJECT.render(grammar=grammar)


def test_a_grammar_that_forces_a_megabyte_has_nothing_computed_ahead():
    assert SUBJECT.matcher(SUBJECT.render(grammar='root ::= "a"{1000000}')).compute_ff_tokens() == []


def test_a_grammar_and_a_format_are_refused_together():
    with pytest.raises(BadRequestError, match="both"):
        SUBJECT.render(grammar='root ::= "a"', reply_format=JsonFormat())
