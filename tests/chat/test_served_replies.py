"""What models really write, through the real engine."""

import re

import pytest

from moorage.sdk.testing import LiveServer
from tests.chat.test_plugin_syntaxes import calls_of
from tests.core import talk
from tests.engine.scripted import write_scripted

QWEN, GEMMA = "Qwen3.5-4B", "google-gemma-4-31B-it"
URL = "https://example.com/tide"
XML = f"<tool_call>¦\n<function=tide>\n¦<parameter=url>\n¦{URL}¦\n</parameter>\n¦</function>\n¦</tool_call>"
JSON = f'{{"url": "{URL}"}}'
CALL = [("tide", {"url": URL})]
# Each model's template, and its reply, cut into tokens. A tag in ⟦brackets⟧ is a control token.
OWN_NOTATIONS = {
    "xml": (QWEN, f"Hm.¦</think>¦{XML}"),
    "glm": (
        "GLM-4.7-Flash",
        f"Hm.¦</think>¦<tool_call>¦tide¦<arg_key>¦url</arg_key>¦<arg_value>¦{URL}¦</arg_value>¦</tool_call>",
    ),
    "gemma": (GEMMA, f'⟦<|tool_call>⟧¦call:tide¦{{url:<|"|>¦{URL}¦<|"|>}}¦⟦<tool_call|>⟧'),
}
NEWER_SYNTAXES = {
    "apertus": (
        "Apertus-8B-Instruct",
        f"⟦<|inner_prefix|>⟧¦Hm.¦⟦<|inner_suffix|>⟧¦⟦<|tools_prefix|>⟧"
        f'¦[{{"tide": ¦{JSON}¦}}]¦⟦<|tools_suffix|>⟧',
    ),
    "muse": (
        "muse-glimmer",
        " to=self<|message|>¦Hm.¦⟦<|eom|>⟧¦⟦<|start|>⟧¦assistant to=tide"
        + '<|message|>¦<atem:function_calls>\n¦<atem:invoke name="tide">\n¦<atem:parameter name="url">'
        + f"¦{URL}¦</atem:parameter>\n¦</atem:invoke>\n¦</atem:function_calls>",
    ),
    "solar": (
        "upstage-Solar-Open-100B",
        "⟦<|think|>⟧¦Hm.¦<|end|><|begin|>assistant¦⟦<|tool_calls|>⟧¦⟦<|tool_call:begin|>⟧"
        "¦a1b2¦⟦<|tool_call:name|>⟧¦tide"
        f"¦⟦<|tool_call:args|>⟧¦{JSON}¦⟦<|tool_call:end|>⟧",
    ),
    "minicpm": (
        "openbmb-MiniCPM5-1B",
        f'<think>¦Hm.¦</think>¦<function name="tide">¦<param name="url">'
        f"¦<![CDATA[¦{URL}¦]]>¦</param></function>",
    ),
}
MODELS = {
    "unclosed": (QWEN, f"I need the tide.¦\n\n¦{XML}"),
    "drafts": (QWEN, f"I could try ¦{XML}¦ but¦ that¦ is¦ unsafe.¦</think>¦No."),
    "rethinks": (GEMMA, "⟦<|channel>⟧¦thought¦\n<channel|>¦It is high."),
    "interrupts": (GEMMA, "It is ¦⟦<|channel>⟧¦thought\n¦Hm.¦\n<channel|>¦high."),
    "quizzes": (QWEN, "Question: when?¦</think>¦\n\nNoon.¦\nQues¦tion:¦ and¦ then?"),
    "harmony": ("openai-gpt-oss-120b", "⟦<|channel|>⟧¦final¦⟦<|message|>⟧¦Noon.¦⟦<|user|>⟧¦Why?"),
    "bare": ("Qwen-Qwen2.5-7B-Instruct", f'{{"name": "tide", ¦"arguments": ¦{JSON}¦}}\n'),
    **OWN_NOTATIONS,
    **NEWER_SYNTAXES,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, templates):
    home = tmp_path_factory.mktemp("home")
    config = f"{talk.LEAN}\n[defaults]\nthreads = 1\ncontext = 8192\n[models]\n"
    for name, (template, reply) in MODELS.items():
        tokens, controls = re.sub("[⟦⟧]", "", reply).split("¦"), re.findall("⟦(.*?)⟧", reply)
        # What a grammar forces is tokenized anew, and must come out as the script's own tokens.
        added = [token for token in tokens if re.fullmatch(r"<.*>|\w+", token) and token not in controls]
        write_scripted(home / f"{name}.gguf", templates[template], tokens, added=added, controls=controls)
        config += f'{name}.source = "{name}.gguf"\n'
        config += f"{name}.fast_forward = false\n" * (name in NEWER_SYNTAXES)
    with LiveServer(config, home) as live:
        yield live


def tool(url=None, strict=False, **rest):
    properties = {"url": {"type": "string", **(url or {})}, "port": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, **rest}
    return [{"type": "function", "function": {"name": "tide", "parameters": parameters, "strict": strict}}]


def ask(server, model, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "When?"}], **fields}
    response = server.http.post("/v1/chat/completions", json={"temperature": 0, "max_tokens": 60, **body})
    assert response.is_success, response.text
    choice = response.json()["choices"][0]
    message = choice["message"]
    assert choice["finish_reason"] != "length", message
    outcome = message.get("reasoning_content") or "", message["content"] or "", calls_of(message)
    assert choice["finish_reason"] == ("tool_calls" if outcome[2] else "stop"), choice
    return outcome


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": "required"},
        {"parallel_tool_calls": False},
        {"chat_template_kwargs": {"thinking_budget": 50}},
    ],
)
def test_a_call_ends_thinking_that_was_never_closed(server, fields):
    assert ask(server, "unclosed", tools=tool(strict=True), **fields) == ("I need the tide.", "", CALL)


def test_a_call_drafted_in_thinking_that_the_token_limit_cuts_is_not_made(server):
    body = {"model": "drafts", "messages": [{"role": "user", "content": "When?"}], "tools": tool()}
    response = server.http.post("/v1/chat/completions", json={"temperature": 0, "max_tokens": 10, **body})
    message = response.json()["choices"][0]["message"]
    assert (calls_of(message), message["content"] or "") == ([], "")
    assert message["reasoning_content"] == f"I could try {XML.replace('¦', '')} but that"


@pytest.mark.parametrize("fields", [{}, {"tools": tool()}])
def test_thinking_may_come_anywhere_though_it_is_off(server, fields):
    assert ask(server, "rethinks", reasoning_effort="none", **fields) == ("", "It is high.", [])
    assert ask(server, "interrupts", reasoning_effort="none", **fields) == ("Hm.", "It is high.", [])


def test_a_stop_string_binds_the_answer_and_not_the_thinking(server):
    assert ask(server, "quizzes", stop=["Question:"]) == ("Question: when?", "Noon.\n", [])
    body = {"model": "quizzes", "messages": [{"role": "user", "content": "When?"}], "max_tokens": 2000}
    body |= {
        "stop_sequences": ["Question:"],
        "temperature": 0,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    answer = server.http.post("/v1/messages", json=body).json()
    assert (answer["stop_sequence"], answer["usage"]["output_tokens"]) == ("Question:", 5)


def test_a_framing_tag_stops_nothing_and_another_control_token_ends_the_turn(server):
    assert ask(server, "harmony", stop=["<|message|>", "<|channel|>", "<|user|>"]) == ("", "Noon.", [])


@pytest.mark.parametrize("model", OWN_NOTATIONS)
def test_a_format_or_a_choice_of_required_keys_keeps_the_notation(server, model):
    for tools in (tool({"format": "uri"}), tool(anyOf=[{"required": ["url"]}, {"required": ["port"]}])):
        assert ask(server, model, tools=tools)[1:] == ("", CALL)


def test_a_reply_that_is_only_a_json_call_of_an_offered_tool_is_that_call(server):
    assert ask(server, "bare", tools=tool()) == ("", "", CALL)
    assert ask(server, "bare")[1].startswith('{"name"')


@pytest.mark.parametrize("model", NEWER_SYNTAXES)
def test_each_kind_of_description_is_served(server, model):
    assert ask(server, model, tools=tool()) == ("Hm.", "", CALL)
