"""Tool calls of each family, as its real template writes them."""

import re

import pytest

from moorage.plugins.chat.replies.families import CALL_SYNTAXES
from moorage.sdk import BadRequestError, JsonFormat, Tool
from tests.chat.support import TIME, WEATHER, Reply, Subject, calling, every_split, flat, parse, result, user

# The template, its family, and the text at which its calls begin.
FAMILIES = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Hermes", "<tool_call>"),
    ("Qwen-Qwen2.5-7B-Instruct", "Hermes", "<tool_call>"),
    ("Qwen-Qwen3-0.6B", "Hermes", "<tool_call>"),
    ("ibm-granite-granite-4.1", "Hermes", "<tool_call>"),
    ("Qwen3-Coder", "Qwen XML", "<tool_call>"),
    ("Qwen3.5-4B", "Qwen XML", "<tool_call>"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen XML", "<tool_call>"),
    ("ByteDance-Seed-OSS", "Seed", "<seed:tool_call>"),
    ("meta-llama-Llama-3.1-8B-Instruct", "Llama 3", '{"name"'),
    ("meta-llama-Llama-3.2-3B-Instruct", "Llama 3", '{"name"'),
    ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral Nemo", "[TOOL_CALLS]"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "Mistral Small 3.2", "[TOOL_CALLS]"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral", "[TOOL_CALLS]"),
    ("google-gemma-4-31B-it", "Gemma 4", "<|tool_call>"),
    ("google-gemma-2-2b-it", "Hermes", "<tool_call>"),
    ("llama-cpp-deepseek-r1", "DeepSeek R1", "<｜tool▁calls▁begin｜>"),
    ("deepseek-ai-DeepSeek-V3.1", "DeepSeek V3.1", "<｜tool▁calls▁begin｜>"),
    ("deepseek-ai-DeepSeek-V3.2", "DeepSeek V3.2", "<｜DSML｜function_calls>"),
    ("deepseek-ai-DeepSeek-V4", "DeepSeek V4", "<｜DSML｜tool_calls>"),
    ("openai-gpt-oss-120b", "gpt-oss", " to=functions"),
    ("GLM-4.6", "GLM 4.5", "<tool_call>"),
    ("GLM-4.7-Flash", "GLM 4.7", "<tool_call>"),
    ("IFM-K2-Horizon", "K2 Horizon", "<ifm|tool_calls>"),
    ("Kimi-K2-Instruct", "Kimi K2", "<|tool_calls_section_begin|>"),
    ("unsloth-Apriel-1.5", "Apriel", "<tool_calls>"),
    ("MiniMax-M1", "MiniMax M1", "<tool_calls>"),
    ("MiniMax-M2", "MiniMax M2", "<minimax:tool_call>"),
    ("NVIDIA-Nemotron-Nano-v2", "Nemotron", "<TOOLCALL>"),
    ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "Command R7B", "<|START_ACTION|>"),
    ("CohereForAI-c4ai-command-r-plus-tool_use", "Command R", "Action:\n"),
    ("GigaChat3.1-10B-A1.8B", "GigaChat", "<|function_call|>"),
    ("meetkai-functionary-medium-v3.1", "Functionary", "<function="),
    ("ibm-granite-granite-3.3-2B-Instruct", "Granite 3", "<|tool_call|>"),
    ("LFM2.5-8B-A1B", "LFM", "<|tool_call_start|>"),
]
ONE_AT_A_TIME = {"Llama 3", "gpt-oss", "GigaChat"}
END_OF_TURN = re.compile(
    r"\s*(<\|(im_end|eot_id|eom_id|end_of_text|call|end|observation|message_sep|ifm\|im_end|END_OF_TURN_TOKEN"
    r"|START_OF_TURN_TOKEN)\|>|</s>|<seed:eos>|<\|tool_response>|<end_of_(turn|sentence)>|<｜end▁of▁sentence｜>"
    r"|\[e~\[|<SPECIAL_12>)"
)
TOOLS = (WEATHER, TIME)
CALLS = [
    ("get_weather", {"city": 'São "Paulo" {<b>\\\n  [7]', "days": 0, "metric": False, "tags": ["a, b", "é"]}),
    ("get_time", {}),
    ("get_weather", {"city": "12"}),
]


def as_written(subject, start, calls):
    """The model's side of a turn with these calls, cut out of the prompt that its template makes of it."""
    prompt = subject.prompt(
        user("QUESTION"), calling(*calls), *(result("RESULT") for _ in calls), tools=TOOLS
    )
    written = prompt[prompt.index(start, prompt.index("QUESTION")) :]
    return written[: END_OF_TURN.search(written).start()]


def test_every_family_is_tested_on_a_real_template():
    assert {name for _, name, _ in FAMILIES} == {syntax.family for syntax in CALL_SYNTAXES} | {"gpt-oss"}


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
def test_calls_round_trip_however_the_reply_is_split(family, template, name, start):
    subject = family(template)
    calls = CALLS[:1] if name in ONE_AT_A_TIME else CALLS
    reply = as_written(subject, start, calls)
    fresh = subject.parsers(tools=TOOLS, think=False)

    for chunks in every_split(reply):
        assert parse(fresh(), *chunks) == Reply(calls=calls), chunks


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
def test_the_parser_is_shown_the_control_tokens_of_a_call(family, template, name, start):
    subject = family(template)
    reply = as_written(subject, start, CALLS[2:])
    used = {spelling for spelling in subject.tokenizer.vocabulary.controls if spelling in reply}
    assert used <= subject.render(tools=TOOLS).markers


# These write ids, indentation or a notation that the grammar does not ask of the model.
OWN_FORM = {"Mistral Nemo", "Command R7B", "Command R", "Gemma 4", "LFM", "Apriel"}


@pytest.mark.parametrize(("template", "name", "start"), [row for row in FAMILIES if row[1] not in OWN_FORM])
def test_a_required_call_is_written_as_the_model_was_trained_to(family, template, name, start):
    subject = family(template)
    calls = [
        ("get_weather", {"city": "Oslo", "days": 3}),
        ("get_weather", {"city": "a < b\n"}),
    ]
    reply = as_written(subject, start, calls[:1] if name in ONE_AT_A_TIME else calls)
    rendered = subject.render(tools=TOOLS, tool_choice="required", think=False)

    assert subject.allows(rendered, reply), reply
    assert not subject.allows(rendered, reply.replace("3", "30", 1))
    assert not subject.allows(rendered, "Hello")


def hermes(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(subject, reply, **settings):
    """Parse the reply, and check that no split of it makes a difference."""
    fresh = subject.parsers(**{"tools": TOOLS, **settings})
    whole, *split = (parse(fresh(), *chunks) for chunks in every_split(reply))
    assert all(one == whole for one in split)
    return whole


def test_text_around_calls_is_kept():
    reply = read(Subject(), f"Let me see.\n\n{hermes('get_time')}\nDone. ")
    assert reply == Reply(text="Let me see.\n\nDone.", calls=[("get_time", {})])


@pytest.mark.parametrize(
    "reply",
    [
        hermes("get_stock"),
        hermes("get_weather", '{"city": Oslo}'),
        hermes("get_weather", '{"days": NaN}'),
        hermes("get_weather", '{"city": "\\ud800"}'),
        hermes("get_weather", "[1]"),
        '<tool_call>\n{"name": "get_weather", "city": "Oslo"}\n</tool_call>',
        'Wait. <tool_call>\n{"name": "get_weather", "arguments": {"city": "Os',
        "Write <tool_call> to call a tool.",
        "<tool_call>",
    ],
)
def test_a_broken_call_comes_back_as_text_with_a_warning(reply):
    assert read(Subject(), reply) == Reply(text=reply, warnings=["malformed_tool_call"])


def test_a_good_call_after_a_broken_one_still_counts():
    reply = read(Subject(), hermes("get_stock") + hermes("get_time"))
    assert (reply.text, reply.calls) == (hermes("get_stock"), [("get_time", {})])


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"arguments":{"city":"Oslo"},"name":"get_weather"}</tool_call>',
        '<tool_call> {"name": "get_weather", "parameters": {"city": "Oslo"}}',
        '<tool_call>{"name": "get_weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>',
    ],
)
def test_small_liberties_are_forgiven(reply):
    assert read(Subject(), reply) == Reply(calls=[("get_weather", {"city": "Oslo"})])


def test_qwen_xml_may_leave_out_the_outer_tag_and_quote_its_own(family):
    reply = "<function=get_weather>\n<parameter=city>\n</parameter> x\n</parameter>\n</function>"
    assert read(family("Qwen3-Coder"), reply) == Reply(calls=[("get_weather", {"city": "</parameter> x"})])


def test_a_tagged_call_that_is_cut_short_is_not_passed_off_as_whole(family):
    reply = "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    assert read(family("Qwen3-Coder"), reply) == Reply(text=reply, warnings=["malformed_tool_call"])


def test_a_name_that_only_begins_like_a_tools_is_unknown(family):
    reply = "[TOOL_CALLS]get_time_zone[ARGS]{}"
    assert read(family("unsloth-mistral-Devstral-Small-2507"), reply).text == reply


@pytest.mark.parametrize("reply", ['{"name": "Ada", "age": 36}', ' Use {"name": "get_time"} here.\n'])
def test_llama_may_answer_in_json(family, reply):
    assert read(family("meta-llama-Llama-3.1-8B-Instruct"), reply) == Reply(text=reply)


def test_gpt_oss_thinks_announces_and_calls(family):
    reply = (
        "<|channel|>analysis<|message|>Need it.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Checking."
        "<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
        '{"city":"Oslo"}'
    )
    expected = Reply(text="Checking.", thinking="Need it.", calls=[("get_weather", {"city": "Oslo"})])
    assert read(family("openai-gpt-oss-120b"), reply) == expected


def test_gpt_oss_calling_a_tool_that_was_not_offered_gives_text(family):
    reply = read(family("openai-gpt-oss-120b"), '<|channel|>analysis to=browser.open<|message|>{"id": 1}')
    assert reply == Reply(text='analysis to=browser.open {"id": 1}', warnings=["malformed_tool_call"])


def test_text_streams_while_tools_are_on_offer():
    parser = Subject().render(tools=TOOLS).parser
    assert ["".join(event.text for event in parser.feed(token)) for token in ("It", " is", " <", "3")] == [
        "It",
        " is",
        "",
        " <3",
    ]


def test_a_plain_chat_has_no_parser_and_no_grammar():
    rendered = Subject().render()
    assert (rendered.parser, rendered.grammar, rendered.warnings) == (None, None, ())


def test_a_schema_reaches_the_template_whole(family):
    schema = {
        "type": "object",
        "properties": {"n": {"minimum": 0, "default": False, "pattern": "^[a-z]<", "$ref": "#/$defs/N"}},
        "$defs": {"N": {"type": "integer"}},
    }
    prompt = family("Qwen-Qwen2.5-7B-Instruct").prompt(tools=(Tool(name="f", parameters=schema),))
    assert (
        '{"minimum": 0, "default": false, "pattern": "^[a-z]<", "$ref": "#/$defs/N"}}, "$defs": {"N"'
        in prompt
    )


def test_an_unknown_syntax_falls_back_with_a_warning(family):
    rendered = family("Apertus-8B-Instruct").render(tools=TOOLS)
    assert [warning.code for warning in rendered.warnings] == ["generic_tool_calls"]
    assert parse(rendered.parser, hermes("get_time")).calls == [("get_time", {})]


class TestToolChoice:
    subject = Subject()

    def test_a_name_allows_one_call_of_that_tool(self):
        rendered = self.subject.render(tools=TOOLS, tool_choice="required", tool_name="get_time")
        assert self.subject.allows(rendered, hermes("get_time"))
        assert not self.subject.allows(rendered, hermes("get_time", '{"zone": 1}'))
        assert not self.subject.allows(rendered, hermes("get_weather", '{"city": "Oslo"}'))
        assert not self.subject.allows(rendered, f"{hermes('get_time')}\n{hermes('get_time')}")

    def test_none_hides_the_tools_and_forbids_copying_an_earlier_call(self):
        history = user("When?"), calling(("get_time", {})), result("noon")
        rendered = self.subject.render(*history, tools=TOOLS, tool_choice="none")
        assert WEATHER.description not in flat(rendered)
        assert self.subject.allows(rendered, "It is <b>noon</b>.")
        assert not self.subject.allows(rendered, "Again: " + hermes("get_time"))

    def test_strict_leaves_the_model_free_to_answer(self):
        strict = Tool(name="get_weather", parameters=WEATHER.parameters, strict=True)
        rendered = self.subject.render(tools=(strict,))
        assert self.subject.allows(rendered, "It is sunny <today>.")
        assert self.subject.allows(rendered, "Wait. " + hermes("get_weather", '{"city": "Oslo"}'))
        assert not self.subject.allows(rendered, "Wait. " + hermes("get_weather", '{"city": 7}'))

    def test_parallel_calls_can_be_forbidden(self):
        rendered = self.subject.render(tools=TOOLS, parallel_tool_calls=False)
        assert self.subject.allows(rendered, hermes("get_time"))
        assert not self.subject.allows(rendered, f"{hermes('get_time')}\n{hermes('get_time')}")

    def test_with_a_format_the_reply_is_json_or_calls(self):
        rendered = self.subject.render(tools=TOOLS, reply_format=JsonFormat())
        answer = '{"tag":"<tool_call>"}'
        assert self.subject.allows(rendered, hermes("get_time"))
        assert self.subject.allows(rendered, answer)
        assert not self.subject.allows(rendered, "Hello")
        assert parse(rendered.parser, answer) == Reply(text=answer)

    def test_only_a_strict_tool_is_refused_for_its_schema(self):
        schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
        with pytest.raises(BadRequestError, match=r'tool "f".*"uniqueItems"'):
            self.subject.render(tools=(Tool(name="f", parameters=schema, strict=True),))
        rendered = self.subject.render(tools=(Tool(name="f", parameters=schema),), tool_choice="required")
        assert [warning.code for warning in rendered.warnings] == ["tool_schema_not_enforced"]
        assert self.subject.allows(rendered, hermes("f", '{"ids": [1, 1]}'))

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"tool_choice": "required"}, "asks for a tool"),
            ({"tools": TOOLS, "tool_choice": "required", "tool_name": "x"}, 'asks for the tool "x"'),
            ({"tools": (TIME, TIME)}, 'Two tools are named "get_time"'),
            ({"tools": (Tool(name=""),)}, "name is empty"),
        ],
    )
    def test_what_cannot_be_done_is_refused(self, settings, message):
        with pytest.raises(BadRequestError, match=message):
            self.subject.render(**settings)
