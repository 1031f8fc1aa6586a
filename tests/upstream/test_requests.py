"""What an upstream is sent, and what is made of its answers."""

import base64
import json
import socket

import pytest

from moorage.sdk.testing import LiveServer
from tests.core import talk
from tests.dialects.clients import (
    CITY,
    GENERATING,
    HELLO,
    WEATHER_ANTHROPIC,
    WEATHER_NESTED,
    anthropic_client,
)
from tests.toy import Toy
from tests.upstream.support import standin

TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    """Another Moorage, whose OpenAI dialect is held against the real clients elsewhere."""
    toy = Toy(tmp_path_factory.mktemp("toy"))
    config = talk.LEAN + "api_keys = ['theirs']" + talk.TOY_ONLY + toy.model("toy", "context = 64")
    with LiveServer(config, tmp_path_factory.mktemp("behind"), toy.env) as live:
        yield live


@pytest.fixture(scope="module")
def server(tmp_path_factory, behind):
    toy, closed = Toy(tmp_path_factory.mktemp("toy")), socket.socket()
    closed.bind(("127.0.0.1", 0))
    remote = f"url = '{behind.url}/v1/'\nupstream_model = 'toy'\n"
    config = f"""{talk.LEAN}{talk.TOY_ONLY}{toy.model("toy")}
[models.m]\n{remote}upstream_key = "theirs"
[models.keyless]\n{remote}
[models.strict]\n{remote}placement = "gpu"
[models.down]\nurl = "http://127.0.0.1:{closed.getsockname()[1]}"
{standin("echo")}upstream_model = "there"
options.top_k = 3
{standin("picky", "picky", "owner=llamacpp")}
{standin("kin", "owner=moorage")}
"""
    with closed, LiveServer(config, tmp_path_factory.mktemp("home"), toy.env) as live:
        yield live


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
def test_every_dialect_works_on_it(server, path, stream):
    reply = server.http.post(path, json=GENERATING[path] | {"stream": stream})
    assert reply.status_code == 200 and "Hello" in reply.text
    assert reply.headers["x-moorage-placement"] == "unmeasured"


def test_the_library_neither_removes_it_nor_builds_on_it(server):
    removed = server.http.request("DELETE", "/api/delete", json={"model": "m"})
    assert removed.status_code == 403 and "set up in the config" in removed.text
    copied = server.http.post("/api/copy", json={"source": "m", "destination": "n"})
    made = server.http.post("/api/create", json={"from": "m", "model": "n", "stream": False})
    assert all(reply.status_code == 400 and "no files here" in reply.text for reply in (copied, made))


def test_it_is_listed_shown_planned_and_run_like_any_model(server):
    assert {"m", "echo"} <= {model["name"] for model in server.http.get("/api/tags").json()["models"]}
    shown = server.http.post("/api/show", json={"model": "m"})
    assert shown.json()["capabilities"] == ["completion", "tools"] and "theirs" not in shown.text
    assert "nothing to plan" in server.cli("plan", "m").stdout
    assert server.cli("run", "m", "count 2").stdout == "0 1 \n"
    assert "unmeasured" in server.cli("ps").stdout


def test_embeddings_and_counts_are_those_of_the_server_behind(server, behind):
    body = {"model": "toy", "input": ["ab", "c"], "dimensions": 3}
    theirs = behind.http.post("/v1/embeddings", json=body, headers={"x-api-key": "theirs"}).json()
    ours = server.http.post("/v1/embeddings", json=body | {"model": "m"}).json()
    assert ours["usage"] == theirs["usage"]
    for mine, other in zip(ours["data"], theirs["data"], strict=True):
        assert mine["embedding"] == pytest.approx(other["embedding"], abs=1e-6)
    for text in ("abc", "x" * 99):
        counted = server.http.post("/v1/messages/count_tokens", json=talk.body("m", text))
        assert counted.json() == {"input_tokens": len(text)}


def test_a_client_that_leaves_stops_the_work_behind(server, behind):
    with talk.streaming(server, "m", "endless") as events:
        talk.until(events, "text")
    talk.wait_until(
        lambda: behind.log("request_ended")[-1:] and behind.log("request_ended")[-1]["outcome"] == "cancelled"
    )


@pytest.mark.parametrize(
    ("model", "text", "status", "words"),
    [
        ("m", "x" * 99, 400, "context_length_exceeded"),
        ("keyless", "hi", 502, "Check `upstream_key`"),
        ("down", "hi", 503, "cannot be reached"),
        ("strict", "hi", 503, "its memory is unmeasured"),
        ("echo", '{"status": 429, "body": "busy"}', 503, "answered 429: busy"),
        ("echo", '{"body": "no stream"}', 502, "ended its stream before"),
        ("echo", '{"chunks": [{"choices": 1}]}', 502, "not in OpenAI's form"),
        ("echo", '{"chunks": [{"error": {"message": "no memory"}}]}', 502, "no memory"),
    ],
)
def test_a_failure_says_whose_it_is(server, model, text, status, words):
    reply = server.http.post("/v1/chat/completions", json=talk.body(model, text))
    assert reply.status_code == status and words in reply.text


def test_an_ollama_conversation_arrives_in_openais_form(server):
    png = base64.b64encode(b"\x89PNG....").decode()
    calls = [{"function": {"name": name, "arguments": {"city": "Oslo"}}} for name in ("time", "weather")]
    messages = [
        {"role": "user", "content": "See", "images": [png]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "weather", "content": "Rain"},
        {"role": "tool", "tool_name": "time", "content": "Noon"},
    ]
    body = {"model": "echo", "messages": messages, "tools": [WEATHER_NESTED], "format": CITY, "think": False}
    options = {"num_predict": 9, "temperature": 0, "stop": ["."], "num_ctx": 99}
    headers = {"Authorization": "Bearer mine", "traceparent": TRACE}
    reply = server.http.post("/api/chat", json=body | {"options": options, "stream": False}, headers=headers)
    sent = json.loads(reply.json()["message"]["content"])
    got = json.loads(sent["body"].encode("latin-1"))

    expected = {"model": "there", "max_tokens": 9, "temperature": 0, "top_k": 3, "stop": ["."]}
    assert expected.items() <= got.items() and "num_ctx" not in got
    assert "no effect: num_ctx" in reply.headers["x-moorage-warning"]
    user, assistant, *results = got["messages"]
    assert {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}} in user["content"]
    assert [r["tool_call_id"] for r in results] == [call["id"] for call in reversed(assistant["tool_calls"])]
    assert (
        got["tools"][0]["function"]["parameters"] == got["response_format"]["json_schema"]["schema"] == CITY
    )
    assert got["chat_template_kwargs"] == {"enable_thinking": False}
    assert sent["headers"]["traceparent"] == TRACE and "mine" not in json.dumps(sent["headers"])


def test_thinking_and_calls_come_back_to_an_anthropic_client(server):
    deltas = [
        {"reasoning_content": "Hm\u2028"},
        {"tool_calls": [{"index": 4, "id": "c1", "function": {"name": "weather", "arguments": '{"city"'}}]},
        {"tool_calls": [{"index": 4, "function": {"arguments": ': "Oslo"}'}}]},
    ]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [
        {"choices": [{"finish_reason": "stop"}]}
    ]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})
    messages = [HELLO[0] | {"content": json.dumps({"chunks": chunks})}]
    given = {"model": "echo", "messages": messages, "max_tokens": 2000, "tools": [WEATHER_ANTHROPIC]}
    with anthropic_client(server.url).messages.stream(
        **given, thinking={"type": "enabled", "budget_tokens": 1024}
    ) as stream:
        message = stream.get_final_message()
    thought, call = message.content
    assert (thought.thinking, call.input, message.stop_reason) == ("Hm\u2028", {"city": "Oslo"}, "tool_use")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (11, 7)


def test_other_routes_pass_through_with_the_name_that_it_has_there(server):
    speech = server.http.post("/v1/audio/speech", json={"model": "echo", "input": "Zoë"})
    assert (speech.status_code, speech.headers["content-type"]) == (201, "application/x-standin")
    assert json.loads(speech.json()["body"].encode("latin-1")) == {"model": "there", "input": "Zoë"}
    assert "set-cookie" not in speech.headers

    sound = bytes(range(256))
    form = server.http.post(
        "/v1/audio/transcriptions", data={"model": "echo"}, files={"file": ("a.wav", sound)}
    )
    body = form.json()["body"].encode("latin-1")
    assert sound in body and b'filename="a.wav"' in body and b'name="model"\r\n\r\nthere' in body
    assert (
        server.http.get("/v1/audio/voices?model=echo&a=b").json()["path"]
        == "/v1/audio/voices?model=there&a=b"
    )
    assert server.log("request_ended")[-2]["kind"] == "pass_through"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/audio/speech", {"model": "toy"}),
        ("/v1/audio/speech", {}),
        ("/v1/%2e%2e/slots", {"model": "echo"}),
    ],
)
def test_nothing_else_passes_through(server, path, body):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "unknown_route")
    assert server.http.get("/v1/models/echo").json()["id"] == "echo"


def passed_on(server, model, messages, **fields):
    """The body that the stand-in took, and the warnings."""
    reply = server.http.post("/v1/chat/completions", json={"model": model, "messages": messages, **fields})
    assert reply.status_code == 200, reply.text
    sent = json.loads(reply.json()["choices"][0]["message"]["content"])
    return json.loads(sent["body"]), reply.headers.get("x-moorage-warning", "")


def turns(roles):
    """A message for each letter. `c` is the assistant's, with a call."""
    names = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
    call = {"tool_calls": [{"id": "c1", "function": {"name": "weather"}}]}
    return [
        {"role": names[role], "content": f"text-{at}"} | (call if role == "c" else {})
        for at, role in enumerate(roles)
    ]


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("echo", "ssu", "su"),
        ("echo", "susctsasu", "suatau"),
        ("echo", "ucst", "uat"),
        ("echo", "auu", "auu"),
        ("picky", "s", "su"),
        ("picky", "sct", "suat"),
        ("picky", "stuu", "su"),
        ("picky", "aauctu", "uauatau"),
    ],
)
def test_a_conversation_is_reshaped_for_its_template_and_loses_nothing(server, model, given, sent):
    body, _ = passed_on(server, model, turns(given))
    assert "".join(message["role"][0] for message in body["messages"]) == sent
    assert all(turn["content"] in str(body["messages"]) for turn in turns(given))


def test_a_limit_that_its_context_has_no_room_for_is_no_error(server):
    assert passed_on(server, "picky", HELLO, max_tokens=32000)[0]["max_tokens"] == 32000
    long = [HELLO[0] | {"content": "x" * 1000}]
    body, warning = passed_on(server, "picky", long, max_tokens=32000)
    assert body["max_tokens"] is None and "no room for 32000 tokens" in warning
    too_long = {"model": "picky", "messages": long * 40, "max_tokens": 32000}
    assert "too long: 32769 tokens > 32768" in server.http.post("/v1/messages", json=too_long).text


def test_an_effort_that_it_refuses_becomes_the_nearest(server):
    body, warning = passed_on(server, "picky", HELLO, reasoning_effort="high")
    assert body["reasoning_effort"] == "xhigh" and 'no effort "high", so "xhigh" is used' in warning


def test_a_call_that_was_cut_short_is_sent_with_no_arguments(server):
    messages = turns("uct")
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    body, warning = passed_on(server, "echo", messages)
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "not a JSON object" in warning


def test_a_prompt_to_score_is_refused_before_a_stream_begins(server):
    body = {"model": "m", "prompt": "hi", "echo": True, "logprobs": 1, "stream": True}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 400 and "a prompt to score" in reply.text


def test_a_later_priority_reaches_only_another_moorage(server):
    def priority(model, asked):
        return passed_on(server, model, HELLO, priority=asked)[0].get("priority")

    assert [priority("kin", 100), priority("kin", -1), priority("echo", 100)] == [100, None, None]


def test_a_thinking_budget_reaches_llama_server_and_is_warned_of_elsewhere(server):
    body, warning = passed_on(server, "picky", HELLO, reasoning={"max_tokens": 64}, think=True)
    assert body["thinking_budget_tokens"] == 64 and "think" not in body and "budget" not in warning
    body, warning = passed_on(server, "echo", HELLO, reasoning={"max_tokens": 64})
    assert "thinking_budget_tokens" not in body and "a thinking budget" in warning


def test_it_is_sent_a_repeated_tool_once(server):
    assert len(passed_on(server, "echo", HELLO, tools=[WEATHER_NESTED] * 2)[0]["tools"]) == 1
