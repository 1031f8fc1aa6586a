"""Every template that comes with the engine's source."""

import json
from datetime import datetime

import jinja2
import pytest

from moorage.plugins.chat.controls import Controls
from moorage.sdk import BadRequestError, Plain, Tool
from tests.chat.support import (
    TIME,
    WEATHER,
    Subject,
    assistant,
    calling,
    controls_of,
    flat,
    result,
    system,
    user,
)
from tests.engine.vocabularies import as_the_engine_does, tokenizer_of

NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts": "takes tags and lyrics for music",
    "Zyphra-ZONOS3-Mini-tts": "makes speech, with functions that only llama.cpp has",
    "hexgrad-Kokoro-82M-tts": "makes speech, with functions that only llama.cpp has",
    "n4ze3m-tiny-voca-tts": "makes speech, with functions that only llama.cpp has",
    "google-translategemma-4b-it": "takes one message, with language codes that no chat API has",
    "fireworks-ai-llama-3-firefunction-v2": "needs the template arguments `functions` and `datetime`",
}
NOT_AS_JINJA2 = {
    "thinkingmachines-Inkling-2-Small": "does not open the model's turn, so that is added",
    "IFM-K2-Horizon": "refuses a turn with no thinking, so it is given an empty one",
    "CohereForAI-c4ai-command-r-plus-tool_use": "reads a schema's `.items`, which in Jinja2 is a method",
    "meetkai-functionary-medium-v3.1": "shows JSON with its quotes, which Jinja2 escapes as for HTML",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "types an array `list[Any]`, not `list[Union[]]`",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "types an array `list[Any]`, not `list[Union[]]`",
}


@pytest.fixture(scope="module")
def chatty(templates):
    names = sorted(templates.keys() - NOT_FOR_CHAT.keys())
    assert len(names) > 70
    return names


def test_the_templates_listed_as_not_for_chat_say_why_they_fail(family):
    for name in NOT_FOR_CHAT:
        with pytest.raises(BadRequestError, match="The chat template"):
            family(name).render()


def test_template_arguments_reach_a_template_that_needs_them(family):
    arguments = {"functions": "[]", "datetime": "at noon"}
    assert "at noon" in family("fireworks-ai-llama-3-firefunction-v2").prompt(template_arguments=arguments)


def test_every_template_writes_what_jinja2_does(templates, family, chatty):
    """Jinja2, set up as `transformers` does it, is what the templates were written for."""
    reference = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    reference.filters["tojson"] = lambda value, ensure_ascii=False, **rest: json.dumps(
        value, ensure_ascii=ensure_ascii, default=list, **rest
    )
    reference.globals |= {"strftime_now": datetime.now().strftime, "bos_token": "<s>", "eos_token": "</s>"}
    messages = (user("Is a[0] < 1?"), assistant('It\'s "so".'), user("Été?\n"))
    plain = [{"role": message.role, "content": message.text} for message in messages]
    function = {"name": WEATHER.name, "description": WEATHER.description, "parameters": WEATHER.parameters}
    compared = 0
    for name in chatty:
        subject, source = family(name), templates[name]
        if name in NOT_AS_JINJA2 or "endgeneration" in source:  # a tag that `transformers` adds
            continue
        template = reference.from_string(source)
        if not name.endswith("tool_use"):  # those are only ever given tools
            expected = template.render(messages=plain, tools=None, add_generation_prompt=True)
            assert subject.prompt(*messages) == expected, name
        if "You can call these tools" not in (prompt := subject.prompt(*messages, tools=(WEATHER,))):
            tools = [{"type": "function", "function": function}]
            assert prompt == template.render(messages=plain, tools=tools, add_generation_prompt=True), name
            compared += 1
    assert compared > 40


def test_every_template_shows_all_of_an_agents_conversation(family, chatty):
    messages = (
        system("system-1"),
        system("system-2"),
        user("user-1"),
        calling(("get_weather", {"city": "argument-1"}), ("get_weather", {"city": "argument-2"})),
        result("result-1"),
        result("result-2"),
        user("user-2"),
        system("system-3"),
        user("user-3"),
        user("user-4"),
    )
    wanted = [message.text for message in messages] + ["argument-1", "argument-2", TIME.description]
    prompts = {name: family(name).prompt(*messages, tools=(WEATHER, TIME)) for name in chatty}
    missing = {name: [text for text in wanted if text not in prompt] for name, prompt in prompts.items()}
    assert {name: texts for name, texts in missing.items() if texts} == {}


LOOP = (calling(("get_weather", {"city": "argument-1"}), thinking="thought-1"), result("result-1"))


@pytest.mark.parametrize(
    "messages",
    [
        (system("system-1"),),
        (system("system-1"), *LOOP),
        LOOP,
        (system("system-1"), result("result-1")),
        (system("system-1"), assistant("answer-1"), system("system-2")),
        (system("system-1"), user("user-1"), system("system-2"), *LOOP, system("system-3")),
        (user("user-1"), LOOP[0], system("system-1"), user("user-2"), LOOP[1]),
    ],
    ids=lambda messages: "-".join(message.role for message in messages),
)
def test_no_template_refuses_or_loses_a_conversation_of_an_odd_shape(family, chatty, messages):
    faults = {}
    for name in chatty:
        try:
            prompt = family(name).prompt(*messages, tools=(WEATHER,))
        except BadRequestError as error:
            faults[name] = error.cause
        else:
            faults[name] = [message.text for message in messages if message.text not in prompt]
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_a_system_message_after_a_result_costs_the_loop_none_of_its_thinking(family, chatty):
    def keeps(name, *last):
        return "thought-1" in family(name).prompt(user("user-1"), *LOOP, *last, tools=(WEATHER,), think=True)

    thinkers = [name for name in chatty if keeps(name)]
    assert "Qwen3.5-4B" in thinkers
    assert [name for name in thinkers if not keeps(name, system("system-1"))] == []


@pytest.mark.parametrize(
    ("name", "asked", "nearest"),
    [
        ("IFM-K2-Horizon", "max", "high"),
        ("IFM-K2-Horizon", "minimal", "low"),
        ("tencent-Hy3", "medium", "high"),
        ("thinkingmachines-Inkling", "xhigh", "max"),
    ],
)
def test_an_effort_that_a_template_refuses_becomes_the_nearest(family, name, asked, nearest):
    expected = family(name).render(effort=nearest)
    assert not expected.warnings
    for given in ({"effort": asked}, {"template_arguments": {"reasoning_effort": asked}}):
        rendered = family(name).render(**given)
        assert flat(rendered) == flat(expected)
        assert [warning.message for warning in rendered.warnings] == [
            f'This model has no effort "{asked}", so "{nearest}" is used.'
        ]


def test_no_template_turns_a_clients_text_into_control_tokens(family, chatty):
    def conversation(subject, text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        tool = Tool(name="lookup", description=text, parameters=schema)
        history = calling(("lookup", {text: text}), thinking=text)
        return subject.render(system(text), user(text), history, result(text), user(text), tools=(tool,))

    for name in chatty:
        subject = family(name)
        spellings = " ".join(subject.tokenizer.vocabulary.controls)
        hostile = conversation(subject, spellings)
        assert controls_of(hostile) == controls_of(conversation(subject, "harmless")), name
        plain = [part.text for part in hostile.segments if isinstance(part, Plain)]
        assert any(Controls(subject.tokenizer.vocabulary.controls).within(text) for text in plain), name
        assert spellings in flat(hostile), name


@pytest.mark.parametrize(
    ("template", "vocabulary"),
    [("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"), ("microsoft-Phi-3.5-mini-instruct", "phi-3")],
)
def test_segments_give_the_tokens_that_the_whole_prompt_would(templates, engine_source, template, vocabulary):
    path = engine_source / f"models/ggml-vocab-{vocabulary}.gguf"
    tokenizer = tokenizer_of(path)
    subject = Subject(templates[template], controls=tokenizer.vocabulary.controls)
    history = calling(("get_weather", {"city": "<b>Oslo</b>"}))
    rendered = subject.render(
        system("Be [brief]."), user(" Is a[0] <= 1?\n"), history, result("[1]"), tools=(WEATHER,)
    )
    assert tokenizer.encode(rendered.segments, add_special=False) == as_the_engine_does(path, flat(rendered))


@pytest.mark.parametrize(
    "name", ["NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "CohereForAI-c4ai-command-r-plus-tool_use"]
)
def test_tools_that_a_template_trips_on_are_listed_in_the_system_prompt(family, name):
    tool = Tool(name="find", parameters={"properties": {"near": {"type": ["string", "null"]}}})
    rendered = family(name).render(tools=(tool,))
    assert '"near": {"type": ["string", "null"]}' in flat(rendered)
    assert [warning.code for warning in rendered.warnings] == ["tools_in_system_prompt"]
