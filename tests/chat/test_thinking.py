import pytest

from moorage.sdk import BadRequestError, JsonFormat, ThinkingBudget
from tests.chat.support import TIME, Reply, Subject, assistant, every_split, flat, parse, user

HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
# Some templates open the thinking themselves, so that the reply has only its end.
THINKERS = [
    ("Qwen-Qwen3-0.6B", "<think>\n{}\n</think>\n\n{}"),
    ("Qwen3.5-4B", "{}\n</think>\n\n{}"),
    ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "{}\n</think>\n\n{}"),
    ("deepseek-ai-DeepSeek-V3.1", "{}</think>{}"),
    ("GLM-4.6", "\n<think>{}</think>\n{}"),
    ("google-gemma-4-31B-it", "<|channel>thought\n{}\n<channel|>{}"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]{}[/THINK]{}"),
    ("ByteDance-Seed-OSS", "<seed:think>{}</seed:think>{}"),
    ("openai-gpt-oss-120b", HARMONY),
]


@pytest.mark.parametrize(("template", "form"), THINKERS)
def test_thinking_is_split_from_the_answer(family, template, form):
    fresh = family(template).parsers(think=True)
    for chunks in every_split(form.format("Is 1 < 2?\n\nYes.", "It is.\n")):
        assert parse(fresh(), *chunks) == Reply(thinking="Is 1 < 2?\n\nYes.", text="It is.\n")


@pytest.mark.parametrize(("template", "form"), THINKERS)
def test_a_format_binds_the_answer_and_leaves_the_thinking_free(family, template, form):
    subject = family(template)
    rendered = subject.render(think=True, reply_format=JsonFormat())
    assert subject.allows(rendered, form.format("Hm {", '{"a":1}'))
    assert not subject.allows(rendered, form.format("Hm", "one"))


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("Qwen-Qwen3-0.6B", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST][THINK]\n\n[/THINK]\n\n"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_thinking_is_turned_off_even_where_the_template_has_no_switch(family, template, ending):
    assert family(template).prompt(think=False).endswith(ending)


def test_with_thinking_off_a_grammar_allows_none(family):
    for name, form in (THINKERS[0], THINKERS[-1]):
        rendered = family(name).render(think=False, reply_format=JsonFormat())
        assert not family(name).allows(rendered, form.format("Hm", "{}"))


def test_a_reply_that_ends_while_thinking_is_all_thinking(family):
    assert parse(family("Qwen3.5-4B").render().parser, "So far </thi") == Reply(thinking="So far </thi")


def test_a_tag_later_in_the_reply_is_text(family):
    reply = "  Models write <think> and </think>."
    assert parse(family("Qwen-Qwen3-0.6B").render().parser, reply) == Reply(text=reply)


def test_a_call_follows_thinking(family):
    reply = (
        '<think>Use <tool_call>.</think>\n\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    )
    subject = family("Qwen-Qwen3-0.6B")
    rendered = subject.render(tools=(TIME,), tool_choice="required")
    assert subject.allows(rendered, reply)
    assert parse(rendered.parser, reply) == Reply(thinking="Use <tool_call>.", calls=[("get_time", {})])


CALL = "<tool_call>\n<function=get_time>\n</function>\n</tool_call>"
CALLED = [("get_time", {})]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Now.\n\n{CALL}\n{CALL}", Reply(thinking="Now.", calls=CALLED * 2)),
        (f"Now.{CALL}\n</think>\n", Reply(thinking="Now.", calls=CALLED)),
        (f"Now.{CALL} Wait.", Reply(thinking="Now.", text="Wait.", calls=CALLED)),
        (f"Say {CALL}? No.</think>Noon.", Reply(thinking=f"Say {CALL}? No.", text="Noon.")),
        (f"Say {CALL}.</think>{CALL}", Reply(thinking=f"Say {CALL}.", calls=CALLED)),
        ("A <tool_call> tag", Reply(thinking="A <tool_call> tag")),
    ],
)
def test_a_call_in_the_thinking_counts_only_if_no_answer_follows(family, reply, expected):
    subject = family("Qwen3.5-4B")
    fresh = subject.parsers(tools=(TIME,))
    assert subject.allows(subject.render(tools=(TIME,)), reply)
    for chunks in every_split(reply):
        assert parse(fresh(), *chunks) == expected, chunks


def test_a_call_in_the_thinking_is_held_to_its_schema_and_to_the_limit_on_calls(family):
    subject = family("Qwen3.5-4B")
    assert not subject.allows(subject.render(tools=(TIME,)), CALL.replace("time", "lost"))
    assert parse(subject.render(tools=(TIME,), parallel_tool_calls=False).parser, CALL * 2).calls == CALLED


def test_a_model_may_think_though_it_was_told_not_to(family):
    for reply in ("<think>Hm.</think>Hi", "</think>\n\nHi"):
        got = parse(family("Qwen3.5-4B").render(think=False).parser, reply)
        assert got == Reply(thinking="Hm." * ("Hm." in reply), text="Hi")


def test_the_tag_of_the_answer_ends_thinking_that_was_never_closed(family):
    subject, reply = family("Kimi-K3"), "Hm.<|open|>response<|sep|>Hi<|close|>response<|sep|>"
    rendered = subject.render(tools=(TIME,))
    assert subject.allows(rendered, reply)
    assert parse(rendered.parser, reply) == Reply(thinking="Hm.", text="Hi")


def test_the_tags_around_an_answer_are_dropped(family):
    parser = family("CohereForAI-c4ai-command-r7b-12-2024-tool_use").render().parser
    assert parse(parser, "<|START_RESPONSE|>Hello.<|END_RESPONSE|>") == Reply(text="Hello.")


def test_the_vocabulary_shows_a_thinker_whose_template_is_silent():
    parser = Subject(added=("<think>", "</think>")).render().parser
    assert parse(parser, "<think>Hm.</think>Hi") == Reply(thinking="Hm.", text="Hi")


def test_effort_reaches_a_template_that_takes_it(family):
    rendered = family("openai-gpt-oss-120b").render(effort="high")
    assert "Reasoning: high" in flat(rendered)
    assert rendered.warnings == ()


def test_what_a_model_cannot_do_earns_a_warning(family):
    def codes(subject, **settings):
        return [warning.code for warning in subject.render(**settings).warnings]

    assert codes(Subject(), think=True) == ["thinking_unsupported"]
    assert codes(Subject(), think=False) == []
    assert codes(family("Qwen-Qwen3-0.6B"), think=True, effort="high") == ["effort_unsupported"]
    assert codes(Subject(), template_arguments={"verbose": True}) == ["template_argument_unused"]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_start|>assistant\nOnce upon"),
        ("Qwen3.5-4B", "<think>\n\n</think>\n\nOnce upon"),
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>final<|message|>Once upon"),
    ],
)
def test_a_last_message_from_the_assistant_is_continued(family, template, ending):
    rendered = family(template).render(user("A story"), assistant("Once upon"))
    assert flat(rendered).endswith(ending)
    assert rendered.parser is None or parse(rendered.parser, " a time") == Reply(text=" a time")


@pytest.mark.parametrize("begun", [assistant("<think>\nFirst,"), assistant(thinking="First,")])
def test_thinking_can_be_continued(family, begun):
    rendered = family("Qwen-Qwen3-0.6B").render(user("Why?"), begun)
    assert flat(rendered).endswith("assistant\n<think>\nFirst,")
    assert parse(rendered.parser, " this.</think>So.") == Reply(thinking="this.", text="So.")


def test_a_format_cannot_bind_a_reply_that_is_begun():
    with pytest.raises(BadRequestError, match="already begun"):
        Subject().render(user("JSON, please"), assistant("{"), reply_format=JsonFormat())


@pytest.mark.parametrize(
    "settings", [{"thinking_budget": 2048}, {"template_arguments": {"thinking_budget": 2048}}]
)
def test_a_budget_is_enforced_and_reaches_a_template_that_takes_it(family, settings):
    seed, opened = (family(name).render(**settings) for name in ("ByteDance-Seed-OSS", "Qwen3.5-4B"))
    assert "2048" in flat(seed)
    assert seed.thinking_budget == ThinkingBudget(
        tokens=2048, opening="<seed:think>", closing="</seed:think>"
    )
    assert opened.thinking_budget == ThinkingBudget(tokens=2048, opening="", closing="</think>")
    assert seed.warnings == opened.warnings == ()
    assert family("Qwen3.5-4B").render(think=False, **settings).thinking_budget is None


def test_gpt_oss_cannot_open_its_thinking_again_once_its_budget_is_spent(family):
    subject = family("openai-gpt-oss-120b")
    rendered = subject.render(thinking_budget=5)
    assert subject.allows(rendered, HARMONY.format("Hm", "Hi"))
    assert not subject.allows(rendered, HARMONY.format("Hm", "Hi").replace("final", "analysis"))


@pytest.mark.parametrize("think", [None, False, True])
def test_tags_in_the_vocabulary_give_a_formatted_answer_no_way_into_thinking(think):
    subject = Subject(added=("<think>", "</think>"))
    rendered = subject.render(think=think, reply_format=JsonFormat())
    assert not subject.allows(rendered, "<think>Hm</think>{}")
    assert [warning.code for warning in rendered.warnings] == ["thinking_unsupported"] * bool(think)


def test_nor_does_a_switch_that_is_off_by_default(family):
    subject, reply = family("ibm-granite-granite-3.3-2B-Instruct"), "<think>Hm</think>{}"
    assert not subject.allows(subject.render(reply_format=JsonFormat()), reply)
    assert subject.allows(subject.render(think=True, reply_format=JsonFormat()), reply)
