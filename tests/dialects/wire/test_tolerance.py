"""What real clients send, and Ollama or llama-server accept."""

import json

import pytest

from moorage import sdk
from moorage.sdk.web import _replies as replies
from tests.core import talk
from tests.dialects.clients import CITY, GENERATING, HELLO
from tests.dialects.wire.scripted import TOO_LONG, call, says

YES_OR_NO = 'root ::= "yes" | "no"'
OPENAI = ["/v1/chat/completions", "/v1/completions", "/v1/responses"]
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
FOREIGN_CONTENT = [
    ("/api/chat", {"images": ["not base64!"]}),
    ("/v1/chat/completions", {"content": [{"type": "input_audio", "input_audio": {}}]}),
    (
        "/v1/chat/completions",
        {"content": [{"type": "image_url", "image_url": {"url": "https://a.example/"}}]},
    ),
    ("/v1/responses", {"content": [{"type": "input_file", "file_id": "f"}]}),
    ("/v1/responses", {"content": [{"type": "input_image", "file_id": "f"}]}),
    ("/v1/messages", {"content": [PDF]}),
    ("/v1/messages", {"content": [{"type": "container_upload"}]}),
]


def post(http, path, **fields):
    return http.post(path, json=GENERATING[path] | {"stream": False} | fields)


def converse(http, path, *messages):
    return post(http, path, **{"input" if path == "/v1/responses" else "messages": messages})


@pytest.mark.parametrize(("path", "content"), FOREIGN_CONTENT)
def test_content_that_cannot_be_taken_is_refused_only_when_it_is_new(http, host, path, content):
    sent = {"role": "user", **content}
    assert converse(http, path, sent).status_code == 400
    reply = converse(http, path, sent, *HELLO)
    assert "left out" in reply.headers["X-Moorage-Warning"]
    assert host.request.input.messages[0].text.endswith(" not shown]")


def test_a_tools_result_that_cannot_be_taken_ends_no_agents_loop(http, host):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [PDF]}
    searched = {"role": "assistant", "content": [{"type": "server_tool_use"}, {"type": "text", "text": "Hm"}]}
    converse(http, "/v1/messages", searched, {"role": "user", "content": [result]})
    assert [message.text for message in host.request.input.messages] == ["Hm", "[document not shown]"]
    converse(http, "/v1/responses", *HELLO, {"type": "web_search_call"}, {"type": "computer_call_output"})
    assert [message.role for message in host.request.input.messages] == ["user", "tool"]


def test_a_last_item_that_cannot_be_read_is_refused_and_an_earlier_call_is_not(http):
    assert converse(http, "/v1/responses", *HELLO, {"type": "message", "content": "2+2?"}).status_code == 400
    searched = {"role": "assistant", "tool_calls": [{"type": "web_search"}]}
    assert "left out" in converse(http, OPENAI[0], searched, *HELLO).headers["X-Moorage-Warning"]


def test_the_older_form_of_a_call_is_read(http, host):
    called = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    converse(http, OPENAI[0], called, {"role": "function", "name": "f", "content": "7"})
    assistant, result = host.request.input.messages
    assert (assistant.tool_calls[0].name, result.role, result.name) == ("f", "tool", "f")


def test_an_empty_image_is_none(http, host):
    assert post(http, "/api/generate", images=[""]).json()["warnings"]
    assert host.request.input.messages[0].content == ("Hello",)
    assert converse(http, "/api/chat", {**HELLO[0], "images": [""]}).json()["warnings"]


@pytest.mark.parametrize("path", ["/api/chat", OPENAI[0], "/v1/responses", "/v1/messages"])
def test_another_role_is_passed_on(http, host, path):
    converse(http, path, {"role": "control", "content": "thinking"}, *HELLO)
    assert [message.custom_role for message in host.request.input.messages] == ["control", ""]


@pytest.mark.parametrize("path", OPENAI)
@pytest.mark.parametrize(
    ("fields", "shape", "grammar"),
    [
        ({"grammar": YES_OR_NO}, None, YES_OR_NO),
        ({"guided_choice": ["yes", "no"]}, None, YES_OR_NO),
        ({"json_schema": CITY}, sdk.JsonFormat(CITY), None),
        ({"json_schema": CITY, "response_format": {"type": "json_object"}}, sdk.JsonFormat(CITY), None),
        ({"structured_outputs": {"json": CITY}}, sdk.JsonFormat(CITY), None),
        ({"guided_json": json.dumps(CITY)}, sdk.JsonFormat(CITY), None),
        ({"format": "json"}, sdk.JsonFormat(), None),
    ],
)
def test_other_servers_constraints_are_obeyed(http, host, path, fields, shape, grammar):
    host.be_strict()
    post(http, path, n_predict=5, **fields)
    assert (host.request.format, host.request.input.grammar) == (shape, grammar)
    assert host.request.options.num_predict == 5


@pytest.mark.parametrize("fields", [{"guided_regex": "a"}, {"grammar": YES_OR_NO, "json_schema": CITY}])
def test_a_constraint_that_cannot_be_obeyed_is_refused(http, fields):
    assert post(http, OPENAI[0], **fields).status_code == 400


@pytest.mark.parametrize(
    "fields",
    [{"reasoning_budget_tokens": 9}, {"thinking_budget_tokens": 9}, {"reasoning": {"max_tokens": 9}}],
)
def test_a_budget_and_the_highest_effort_have_several_spellings(http, host, fields):
    post(http, OPENAI[0], reasoning_effort="ultra", **fields)
    assert (host.request.input.thinking_budget, host.request.input.effort) == (9, "max")


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("top_p", 1.1, 1),
        ("temperature", -1, 0),
        ("top_k", 2.5, 2),
        ("mirostat", 0.0, 0),
        ("num_predict", 0, -1),
    ],
)
def test_ollamas_options_are_brought_into_range(http, host, name, given, taken):
    reply = post(http, "/api/chat", options={name: given}).json()
    assert getattr(host.request.options, name) == taken
    assert ("warnings" in reply) == (given != taken)


def test_a_prompt_that_is_too_long_gets_ollamas_phrase_and_a_lower_bound_is_called_one(http, host):
    host.script = [TOO_LONG]
    assert (
        post(http, "/api/generate").json()["error"].startswith("the prompt is longer than the context length")
    )
    host.script = [sdk.PromptTooLongError("Long.", prompt_tokens=9, limit=8, at_least=1).event()]
    for path in (OPENAI[0], "/v1/messages"):
        assert "at least 9 tokens" in post(http, path).json()["error"]["message"]


def test_a_stream_stays_alive_while_a_call_is_held_back(http, host, monkeypatch):
    host.script = says(*call(0, "weather", {"city": "Oslo"}), reason="tool_calls")

    def lines():
        return list(map(json.loads, post(http, "/api/chat", stream=True).text.splitlines()))

    assert len(lines()) == 2
    monkeypatch.setattr(replies, "_QUIET_SECONDS", -1)
    assert [bool(line["message"].get("tool_calls")) for line in lines()] == [False, True, False]


@pytest.mark.parametrize(
    ("field", "paths"),
    [
        ("lora", ["/v1/embeddings", "/api/embed", "/moorage/embed", "/v1/rerank"]),
        ("template", ["/v1/embeddings", "/api/embed", "/moorage/embed", "/v1/rerank"]),
    ],
)
def test_a_field_without_which_the_answer_would_be_wrong_is_refused_on_every_route(serve, field, paths):
    server = serve(talk.LEAN + talk.TOY_ONLY)
    for path in paths:
        reply = server.http.post(path, json={"model": "m", field: "given"})
        assert reply.status_code == 400 and f'{field}\\" is not supported' in reply.text, path
