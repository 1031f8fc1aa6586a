"""Tool calls of each family, as its real template writes them."""

import re
from functools import partial

import pytest

from moorage.plugins.chat.families import CALL_SYNTAXES, MESSAGE_SYNTAXES
from moorage.plugins.chat.replies.parser import Parser
from moorage.sdk import BadRequestError, JsonFormat, Tool
from tests.chat.stand_ins import INVENTED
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
    ("Kimi-K2-Thinking", "Kimi K2", "<|tool_calls_section_begin|>"),
    ("Apertus-8B-Instruct", "Apertus", "<|tools_prefix|>"),
    ("GigaChat3-10B-A1.8B", "GigaChat 3.0", "<|message_sep|>\n\nfunction call"),
    ("Kimi-K3", "Kimi K3", "<|open|>tools"),
    ("MiniMax-M3", "MiniMax M3", "]<]minimax[>[<tool_call>"),
    ("openbmb-MiniCPM5-1B", "MiniCPM5", "<function "),
    ("tencent-Hy3", "Hunyuan 3", "<tool_calls:opensource>"),
    ("meetkai-functionary-medium-v3.2", "Functionary 3.2", "get_weather\n"),
    ("muse-glimmer", "Muse", " to=get_weather"),
    ("thinkingmachines-Inkling", "Inkling", "get_weather<|content_invoke"),
    ("upstage-Solar-Open-100B", "Solar Open", "<|tool_calls|>"),
    ("by-id", "Kimi K2", "<|tool_calls_section_begin|>"),
    ("phi-4-mini", "Phi-4-mini", "<|tool_call|>"),
    ("nemotron-mini", "Nemotron Mini", "<toolcall>"),
    ("firefunction", "FireFunction", "functools["),
    ("llama-4", "Llama 3", '{"name"'),
    ("olmo-3", "Olmo 3", "<function_calls>"),
    ("functiongemma", "FunctionGemma", "<start_function_call>"),
]
ONE_AT_A_TIME = {"Llama 3", "gpt-oss", "GigaChat", "GigaChat 3.0"}
END_OF_TURN = re.compile(
    r"\s*(<\|(im_end|eot_id|eom_id|end_of_text|call|observation|ifm\|im_end|(END|START)_OF_TURN_TOKEN|eot"
    r"|calls|flush|assistant_end|end_of_msg|content_model_end_sampling|role_end)\|>"
    r"|<\|end\|>(?!<\|(begin|start)\|>assistant)|<\|message_sep\|>(?!\s+function call)"
    r"|</s>|<seed:eos>|<\|tool_response>|<end_of_(turn|sentence)>|<｜end▁of▁sentence｜>|<｜hy_eos"
    r"|\[e~\[|<SPECIAL_12>|(?<=<\|tools_suffix\|>)\[|<sep>|</assistant>)"
)
ANSWER_HEADERS = {
    "gpt-oss": "<|channel|>final<|message|>",
    **{syntax.family: syntax.answers[0] for syntax in MESSAGE_SYNTAXES},
}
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


def test_every_family_is_tested_on_a_template():
    assert {name for _, name, _ in FAMILIES} == {
        syntax.family for syntax in (*CALL_SYNTAXES, *MESSAGE_SYNTAXES)
    } | {"gpt-oss"}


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


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_takes_the_familys_own_calls_in_any_order_and_no_wrong_one(
    family, template, name, start, choice
):
    subject = family(template)
    calls = [("get_weather", {"days": 3, "tags": ["a"], "metric": True, "city": "a < b\n"}), *CALLS]
    reply = as_written(subject, start, calls[:1] if name in ONE_AT_A_TIME else calls)
    rendered = subject.render(tools=TOOLS, tool_choice=choice, think=False)

    assert subject.allows(rendered, reply), reply
    assert not subject.allows(rendered, re.sub(r"(days\D*)3", r"\g<1>30", reply, count=1))
    assert not subject.allows(rendered, reply.replace("city", "town", 1))


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
def test_text_is_free_while_tools_are_on_offer(family, template, name, start):
    subject = family(template)
    opening = ANSWER_HEADERS.get(name, "")
    for text in ('{"name": "Ada", "parameters": 1}', "Action: run.\n<b> <s>é", ""):
        assert subject.allows(subject.render(tools=TOOLS, think=False), opening + text)
    assert not subject.allows(
        subject.render(tools=TOOLS, tool_choice="required", think=False), opening + "Hi"
    )


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
def test_a_long_string_is_passed_on_while_it_is_written(family, template, name, start):
    subject = family(template)
    reply = as_written(subject, start, [("get_weather", {"city": "early\nlate"})])
    parser = subject.render(tools=TOOLS, think=False).parser
    started, *pieces = parser.feed(reply[: reply.index("late")])
    assert started.name == "get_weather"
    assert '"early' in "".join(piece.text for piece in pieces)


@pytest.mark.parametrize(("template", "name", "start"), FAMILIES)
def test_a_required_call_that_is_cut_anywhere_leaves_no_text(family, template, name, start):
    subject = family(template)
    calls = CALLS[:1] if name in ONE_AT_A_TIME else CALLS[:2]
    reply = as_written(subject, start, calls)
    fresh = subject.parsers(tools=TOOLS, tool_choice="required", think=False)
    tokens = subject.tokenizer.spell(reply)
    for count in range(1, len(tokens)):
        written = b"".join(subject.tokenizer.pieces[token] for token in tokens[:count]).decode(
            errors="ignore"
        )
        cut = parse(fresh(), written)
        assert (cut.text, set(cut.warnings) - {"tool_call_incomplete"}) == ("", set()), written
        assert all(call in calls or cut.warnings for call in cut.calls), written


@pytest.mark.parametrize(
    "template", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]
)
@pytest.mark.parametrize(
    ("days", "beside"),
    [
        ({"allOf": [{"$ref": "#/definitions/N"}]}, {"definitions": {"N": {"type": "integer"}}}),
        ({"$ref": "#/properties/hours"}, {}),
        ({"type": "integer"}, {"additionalProperties": True}),
        ({"type": "integer"}, {"dependentRequired": {"days": ["city"]}}),
        ({"type": "integer"}, {"anyOf": [{"required": ["days"]}, {"required": ["hours"]}]}),
        ({"type": "integer"}, {"oneOf": [{"required": ["days"]}, {"required": ["hours"]}]}),
        ({}, {"allOf": [{"properties": {"days": {"type": "integer"}}}, {"required": ["tags"]}]}),
    ],
)
def test_what_generators_write_costs_neither_the_order_nor_the_notation(family, template, days, beside):
    properties = {
        "days": days,
        "hours": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string", "format": "path"}, "maxItems": 3},
        "city": {"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}]},
    }
    tool = Tool(name="get_weather", parameters={"properties": properties, "required": ["city"], **beside})
    subject, start = family(template), next(start for name, _, start in FAMILIES if name == template)
    calls = [("get_weather", {"city": "Oslo", "tags": ["/a"], "days": 3})]
    reply, rendered = as_written(subject, start, calls), subject.render(tools=(tool,), think=False)
    assert subject.allows(rendered, reply), reply
    assert not subject.allows(rendered, reply.replace("3", "x"))
    assert parse(rendered.parser, reply).calls == calls


OWN_NOTATIONS = [
    "Qwen3.5-4B",
    "GLM-4.7-Flash",
    "google-gemma-4-31B-it",
    "MiniMax-M3",
    "Kimi-K3",
    "LFM2.5-8B-A1B",
]


def allows_and_reads(family, template, parameters, arguments):
    """Whether the grammar takes a call as the template writes it. If it does, the call must parse back."""
    subject, start = family(template), next(start for name, _, start in FAMILIES if name == template)
    calls = [("get_weather", arguments)]
    reply = as_written(subject, start, calls)
    rendered = subject.render(tools=(Tool(name="get_weather", parameters=parameters),), think=False)
    allowed = subject.allows(rendered, reply)
    assert not allowed or parse(rendered.parser, reply) == Reply(calls=calls)
    return allowed


@pytest.mark.parametrize("template", OWN_NOTATIONS)
def test_a_string_with_a_format_or_a_pattern_is_checked_in_the_familys_notation(family, template):
    for rule, good, bad in [
        ({"format": "uri"}, "https://example.com/a%20b?c=[1]#d", "no scheme"),
        ({"format": "date-time"}, "2028-02-29T12:00:00.5+01:00", "2027-02-29T12:00:00Z"),
        ({"format": "email"}, "a.b+c@example.com", "a@"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"format": "ipv6"}, "fd00::1:2", "1::2::3"),
        ({"format": "duration"}, "P1Y2DT3M", "PT"),
        ({"pattern": r"^\d{2}/(a|b)$|end$", "maxLength": 7}, "12/a", "12/ab"),
        ({"pattern": "[$^]x"}, "a$xb", "ax"),
    ]:
        parameters = {"properties": {"city": {"type": "string", **rule}}}
        assert allows_and_reads(family, template, parameters, {"city": good}), good
        assert not allows_and_reads(family, template, parameters, {"city": bad}), bad


@pytest.mark.parametrize("template", OWN_NOTATIONS)
def test_alternatives_are_checked_in_the_familys_notation(family, template):
    text = {"type": "string"}
    either = {"properties": {"a": text, "b": text}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    union = {
        "oneOf": [
            {"properties": {"kind": {"const": key}, key: text}, "required": ["kind", key]} for key in "ab"
        ]
    }
    nested = {"properties": {"inner": {"type": "object", **either}, "any": {"type": "array"}}}
    for parameters, good, bad in [
        (either, {"b": "7"}, {}),
        (union, {"b": "7", "kind": "b"}, {"kind": "b", "a": "7"}),
        (nested, {"inner": {"b": "x"}, "any": ["y", 1]}, {"inner": {}}),
    ]:
        assert allows_and_reads(family, template, parameters, good), good
        assert not allows_and_reads(family, template, parameters, bad), bad


def hermes(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(subject, reply):
    """Parse a reply that no grammar has held, and check that no split of it makes a difference."""
    fresh = partial(Parser, subject.render(tools=TOOLS).fallback.parser.read)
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


BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        *(("Qwen-Qwen2.5-7B-Instruct", form.format(BARE)) for form in ("{}", "\n```json\n{}\n```\n", "[{}]")),
        ("Qwen3-Coder", '{"arguments": {"city": "Oslo"}, "name": "get_weather"}'),
        ("GLM-4.6", f"<tool_call>\n{BARE}\n</tool_call>"),
        ("LFM2.5-8B-A1B", '[get_weather(city="Oslo")]'),
    ],
)
def test_a_call_in_another_syntax_or_with_no_tags_is_read(family, template, reply):
    assert read(family(template), reply) == Reply(calls=[("get_weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    "reply",
    [
        f"{BARE} is a call.",
        f"Write {BARE}",
        BARE.replace("weather", "tide"),
        BARE[:-2],
        '{"name": "get_time"}',
    ],
)
def test_other_json_stays_text(reply):
    assert read(Subject(), reply) == Reply(text=reply)


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "get_time", "description": "The time now", "parameters": {"type": "object"}}',
        '```json\n[{"name": "get_time", "parameters": {"type": "object"}, "description": "Now"}]\n```',
    ],
)
def test_an_answer_that_gives_a_tools_definition_is_no_call(family, answer):
    fresh = family("Qwen-Qwen2.5-7B-Instruct").parsers(tools=TOOLS)
    assert parse(fresh(), answer) == parse(fresh(), *answer) == Reply(text=answer)


def test_a_bare_call_of_a_strict_tool_counts_only_if_it_is_valid():
    fresh = Subject().parsers(tools=(Tool(name="get_weather", parameters=WEATHER.parameters, strict=True),))
    wrong = BARE.replace('"Oslo"', "7")
    assert parse(fresh(), BARE).calls and parse(fresh(), wrong) == Reply(text=wrong)


def test_an_answer_in_json_streams_while_tools_are_on_offer():
    assert Subject().render(tools=TOOLS).parser.feed('{"name": "Ada"')


@pytest.mark.parametrize(
    ("template", "header"), [("firefunction", ""), ("meetkai-functionary-medium-v3.2", "all\n")]
)
def test_a_trigger_that_prose_has_too_stays_text(family, template, header):
    text = "Try:\n>>> import functools\n>>> "
    assert read(family(template), header + text) == Reply(text=text)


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


def test_an_unknown_syntax_falls_back_with_a_warning():
    rendered = Subject(next(iter(INVENTED.values()))).render(tools=TOOLS)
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

    def test_text_and_calls_may_alternate_and_thinking_may_mention_one(self, family):
        subject = family("Qwen-Qwen3-0.6B")
        reply = f"<think>Use <tool_call>?</think>First. {hermes('get_time')} Then. {hermes('get_time')} Done."
        assert subject.allows(subject.render(tools=TOOLS), reply)

    def test_only_a_grammar_that_nothing_was_promised_of_has_a_fallback(self):
        fallback = self.subject.render(tools=TOOLS).fallback
        assert (fallback.grammar, [one.code for one in fallback.warnings]) == (
            None,
            ["tool_schema_not_enforced"],
        )
        assert self.subject.render(tools=TOOLS, tool_choice="required").fallback is None

    def test_bare_line_breaks_in_a_string_are_kept(self):
        rendered, reply = self.subject.render(tools=TOOLS), hermes("get_weather", '{"city": "a\n\tb\\/"}')
        assert self.subject.allows(rendered, reply)
        assert parse(rendered.parser, reply) == Reply(calls=[("get_weather", {"city": "a\n\tb/"})])

    def test_a_tool_that_takes_any_object_is_given_it(self):
        rendered = self.subject.render(tools=(Tool(name="f", parameters={"type": "object"}),))
        assert self.subject.allows(rendered, hermes("f", '{"any": [1]}'))

    def test_with_no_tag_for_calls_a_format_and_tools_still_go_together(self, family):
        subject = family("meta-llama-Llama-3.1-8B-Instruct")
        rendered = subject.render(tools=TOOLS, reply_format=JsonFormat(WEATHER.parameters))
        assert subject.allows(rendered, '{"name": "get_time", "parameters": {}}')
        assert subject.allows(rendered, '{"city": "Oslo"}')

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
        assert not self.subject.allows(rendered, hermes("f", '{"ids": 1}'))

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"tool_choice": "required"}, "asks for a tool"),
            ({"tools": TOOLS, "tool_choice": "required", "tool_name": "x"}, 'asks for the tool "x"'),
            ({"tools": (Tool(name=""),)}, "name is empty"),
        ],
    )
    def test_what_cannot_be_done_is_refused(self, settings, message):
        with pytest.raises(BadRequestError, match=message):
            self.subject.render(**settings)
