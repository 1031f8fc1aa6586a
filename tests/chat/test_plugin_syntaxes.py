"""Syntaxes that another plugin describes."""

import json

import pytest
from msgspec import structs

from moorage.plugins.chat.families import HARMONY
from moorage.sdk import BracketedArguments, CallSyntax, Plain, TaggedArguments, ThinkingSyntax
from moorage.sdk.testing import LiveServer, install_plugin, run_cli
from tests.chat.stand_ins import INVENTED
from tests.chat.support import TIME, WEATHER, Reply, Subject, calling, every_split, parse, result, user
from tests.core import talk
from tests.engine.scripted import write_scripted

TOOLS = (WEATHER, TIME)
CALLS = [("get_weather", {"city": 'São "Paulo" ; {', "days": 0, "tags": ["a, b"]}), ("get_time", {})]
PLUGIN = """
from moorage import sdk

@sdk.hookimpl
def moorage_register_syntaxes():
    arguments = sdk.BracketedArguments(notation="python")
    return [
        sdk.CallSyntax(family="Tern", before="@@call ", arguments=arguments, after="@@end"),
        sdk.ThinkingSyntax(opening="@@muse", closing="@@done"),
    ]
"""
FAULTY = {
    "raises": "1 / 0",
    "mistyped": "[sdk.CallSyntax(family=7)]",
    "tagless": '[sdk.ThinkingSyntax(opening="", closing="x")]',
}
TEMPLATE = (
    "{{ tools|tojson }}{% for m in messages %}<|{{ m.role }}|>{{ (m.content or '').split('@@done')[-1] }}"
    "{% for c in m.tool_calls %}@@call {{ c.function.name }}({% for k, v in c.function.arguments|items %}"
    "{{ k }}={{ v|tojson }}{{ '' if loop.last else ', ' }}{% endfor %})@@end{% endfor %}{% endfor %}"
    "<|assistant|>"
)
TAGS = ("@@call", "@@end", "@@muse", "@@done")
SCRIPTS = {
    "caller": ["@@muse", "Tides?", "@@done", "@@call", " tide", "(port", '="Oslo"', ")", "@@end"],
    "talker": ["No", " need."],
}
PORT = {"properties": {"port": {"enum": ["Oslo"]}}, "required": ["port"], "additionalProperties": False}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", **PORT}}}


def plugin_giving(answer):
    return f"from moorage import sdk\n@sdk.hookimpl\ndef moorage_register_syntaxes(): return {answer}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name, answer in FAULTY.items():
        install_plugin(home, name, plugin_giving(answer))
    config = f"{talk.LEAN}\n[defaults]\nthreads = 1\ncontext = 2048\n[models]\n"
    for name, script in SCRIPTS.items():
        write_scripted(home / f"{name}.gguf", TEMPLATE, script, added=TAGS)
        config += f'{name}.source = "{name}.gguf"\n'
    with LiveServer(config, home, install_plugin(home, "tern", PLUGIN)) as live:
        yield live


def ask(server, model, text="When?", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "tools": [TIDE], **fields}
    response = server.http.post("/v1/chat/completions", json={"temperature": 0, "max_tokens": 200, **body})
    assert response.is_success, response.text
    return response.json()


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_a_served_model_thinks_and_calls_in_a_plugins_syntax(server):
    message = ask(server, "caller")["choices"][0]["message"]
    assert calls_of(message) == [("tide", {"port": "Oslo"})]
    assert message["reasoning_content"] == "Tides?" and not message["content"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "tide"}}])
def test_a_served_model_that_would_only_talk_is_made_to_call(server, choice):
    assert ask(server, "talker")["choices"][0]["message"]["content"] == "No need."
    answer = ask(server, "talker", tool_choice=choice, parallel_tool_calls=False, reasoning_effort="none")
    assert calls_of(answer["choices"][0]["message"]) == [("tide", {"port": "Oslo"})]


def test_a_plugins_tag_in_a_users_text_is_spelled_out(server):
    tag, same_length = (
        ask(server, "talker", text)["usage"]["prompt_tokens"] for text in ("@@call", "@@cull")
    )
    assert tag == same_length


def test_each_faulty_plugin_is_reported(server):
    problems = server.http.get("/moorage/status").json()["problems"]
    messages = {
        one["message"].split('"')[1]: one["message"] for one in problems if one["code"] == "plugin_failed"
    }
    assert messages.keys() == FAULTY.keys()
    assert "$[0].family" in messages["mistyped"] and "opening must be a tag" in messages["tagless"]


def test_the_check_passes_a_sound_syntax_and_fails_one_whose_grammar_refuses_its_calls(tmp_path, conforms):
    conforms("tern", env=install_plugin(tmp_path, "tern", PLUGIN))
    unsound = PLUGIN.replace('after="@@end"', 'before_id="#", id_pattern="[0-9]", after_name="="')
    env = install_plugin(tmp_path, "unsound", unsound)
    assert 'grammar of "Tern" refuses' in run_cli("plugin", "check", "unsound", home=tmp_path, env=env).stdout


@pytest.mark.parametrize("syntax", INVENTED, ids=lambda syntax: syntax.family)
@pytest.mark.parametrize("are_controls", [False, True])
def test_what_the_template_writes_is_recognised_parsed_and_enforced(syntax, are_controls):
    first_tag = (syntax.opening + syntax.before).split()[0]
    subject = Subject(INVENTED[syntax], syntaxes=list(INVENTED), controls=[first_tag] * are_controls)
    prompt = subject.prompt(user("Hi"), calling(*CALLS), result("a"), result("b"), tools=TOOLS)
    reply = prompt.split("<|assistant|>")[1].partition("<|end|>")[0]
    fresh = subject.parsers(tools=TOOLS)
    for chunks in every_split(f"One moment. {reply}"):
        assert parse(fresh(), *chunks) == Reply(text="One moment.", calls=CALLS), chunks
    for choice in ("auto", "required"):
        rendered = subject.render(tools=TOOLS, tool_choice=choice)
        assert subject.allows(rendered, reply) and not rendered.warnings
        assert not subject.allows(rendered, reply.replace("get_time", "get_lost"))
        assert subject.allows(rendered, "No need.") == (choice == "auto")


def test_a_tag_that_is_a_word_stays_text_too():
    syntax = next(syntax for syntax in INVENTED if syntax.family == "Words")
    subject = Subject(INVENTED[syntax], syntaxes=[syntax], added=["CALLING"])
    assert Plain("CALLING", literal=True) in subject.render(user("CALLING home"), tools=TOOLS).segments


def test_a_plugins_syntax_comes_first_but_only_where_it_fits(templates):
    call = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
    fits = CallSyntax(family="Mine", before="<tool_call>", after="</tool_call>", separator="<and>")
    reply = f"<think>Hm.</think>{call}<and>{call}"

    def parsed(*syntaxes):
        return parse(
            Subject(templates["Qwen-Qwen3-0.6B"], syntaxes=syntaxes).render(tools=TOOLS).parser, reply
        )

    assert parsed(fits) == Reply(thinking="Hm.", calls=[("get_time", {})] * 2) != parsed()
    others = structs.replace(fits, after="</other>"), ThinkingSyntax(opening="<think>", closing="</other>")
    assert parsed(*others) == parsed()


def test_a_plugin_can_describe_channels():
    syntax = structs.replace(HARMONY, turn="<|bot|>", channel="<|lane|>", thinking="muse", recipient="@")
    template = "{# <|lane|> #}{% for m in messages %}{{ m.content }}{% endfor %}<|bot|>"
    subject = Subject(template, syntaxes=[syntax])
    reply = "<|lane|>muse<|message|>Hm.<|end|><|bot|><|lane|>commentary @get_time<|message|>{}"
    rendered = subject.render(tools=TOOLS, tool_choice="required")
    assert parse(rendered.parser, *reply) == Reply(thinking="Hm.", calls=[("get_time", {})])
    assert subject.allows(rendered, reply)


def test_a_shortcut_that_is_no_part_of_the_call_cannot_stall_the_parser():
    syntax = next(iter(INVENTED))
    subject = Subject(INVENTED[syntax], syntaxes=[structs.replace(syntax, shortcut="!")])
    assert parse(subject.render(tools=TOOLS).parser, "Hi! There").text == "Hi! There"


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"arguments": BracketedArguments()}, "opening or before must have a tag"),
        ({"before": "<c>", "after_name": ":"}, "need `arguments`"),
        ({"id_format": "{id}"}, "may use only"),
        (
            {
                "before": "<c>",
                "arguments": TaggedArguments(before_key="[", before_value="=", after_value="]"),
            },
            "after must",
        ),
    ],
)
def test_a_description_that_cannot_be_parsed_is_refused_with_its_cause(fields, fault):
    with pytest.raises(ValueError, match=fault):
        CallSyntax(family="Mine", **fields)
