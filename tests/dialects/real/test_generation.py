"""The official clients, a real server and a real model."""

import json
import math

import anthropic
import jsonschema
import ollama
import openai
import pytest

from tests.dialects import agents
from tests.dialects.clients import CITY, HELLO, WEATHER_ANTHROPIC, WEATHER_FLAT, WEATHER_NESTED
from tests.dialects.wire.scripted import server_events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
EIGHT = {"num_predict": 8}


def test_every_route_gives_the_same_answer_streamed_or_not(ollama_api, openai_api, anthropic_api):
    first = ollama_api.chat("SMOL:latest", ASKED, options=EIGHT)
    assert "Paris" in first.message.content
    assert first.total_duration >= first.eval_duration > 1

    asked = {"model": "smol", "messages": ASKED, "max_tokens": 8}
    completion = openai_api.chat.completions.create(**asked)
    response = openai_api.responses.create(model="smol", input=QUESTION, max_output_tokens=8)
    message = anthropic_api.messages.create(**asked)
    chunks = openai_api.chat.completions.create(**asked, stream=True)
    events = openai_api.responses.create(model="smol", input=QUESTION, max_output_tokens=8, stream=True)
    with anthropic_api.messages.stream(**asked) as stream:
        answers = {
            first.message.content,
            "".join(
                part.message.content for part in ollama_api.chat("smol", ASKED, options=EIGHT, stream=True)
            ),
            ollama_api.generate("smol", QUESTION, options=EIGHT).response,
            "".join(
                part.response for part in ollama_api.generate("smol", QUESTION, options=EIGHT, stream=True)
            ),
            completion.choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            response.output_text,
            "".join(event.delta for event in events if event.type == "response.output_text.delta"),
            message.content[0].text,
            stream.get_final_text(),
        }
    assert len(answers) == 1

    assert completion.usage.prompt_tokens_details.cached_tokens > 0
    assert {
        completion.usage.prompt_tokens,
        response.usage.input_tokens,
        message.usage.input_tokens + message.usage.cache_read_input_tokens,
        anthropic_api.messages.count_tokens(model="smol", messages=ASKED).input_tokens,
        openai_api.responses.input_tokens.count(model="smol", input=QUESTION).input_tokens,
    } == {first.prompt_eval_count}


def test_a_completion_continues_text_or_the_same_tokens(lax_openai_api, ollama_api, http):
    text = "One, two, three, four,"
    tokens = http.post("/moorage/tokenize", json={"model": "smol", "text": text}).json()["tokens"]
    reply = lax_openai_api.completions.create(model="smol", prompt=text, stop=[" six"])
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == (" five,", len(tokens))
    chunks = lax_openai_api.completions.create(
        model="smol", prompt=tokens, max_tokens=2, echo=True, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"{text} five,"
    assert ollama_api.generate("smol", text, raw=True, options={"num_predict": 2}).response == " five,"


def test_context_carries_a_conversation_on(ollama_api):
    first = ollama_api.generate("smol", "My name is Ada.", options=EIGHT)
    second = ollama_api.generate("smol", "What is my name?", context=first.context, options=EIGHT)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count > len(first.context)


def test_choices_differ_and_a_seed_repeats_them(openai_api):
    def stories():
        prompt = {"prompt": "Once upon a time", "max_tokens": 4, "temperature": 1.5}
        return [
            choice.text
            for choice in openai_api.completions.create(model="smol", n=3, seed=5, **prompt).choices
        ]

    stories()  # A prompt read from the cache is rounded differently from one that was just computed.
    first = stories()
    assert len(set(first)) == 3
    assert {text.split()[0] for text in first} == {text.split()[0] for text in stories()}


def test_logprobs_and_logit_bias(openai_api, http):
    asked = {"model": "smol", "messages": ASKED, "max_tokens": 3}
    choice = openai_api.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices[0]
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert (len(entry.top_logprobs), entry.top_logprobs[0].token) == (3, entry.token)
        assert 0.1 < sum(math.exp(other.logprob) for other in entry.top_logprobs) <= 1.001
    (token,) = http.post("/moorage/tokenize", json={"model": "smol", "text": " moon"}).json()["tokens"]
    biased = openai_api.chat.completions.create(**asked, logit_bias={str(token): 100})
    assert biased.choices[0].message.content.split() == ["moon"] * 3


def test_a_schema_is_enforced_in_every_dialect(ollama_api, openai_api, anthropic_api):
    shape = {"type": "json_schema", "name": "city", "schema": CITY}
    chat_shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    output = {"format": {"type": "json_schema", "schema": CITY}}
    asked = {"model": "smol", "messages": HELLO, "max_tokens": 32}
    for text in (
        ollama_api.chat("smol", HELLO, format=CITY).message.content,
        openai_api.chat.completions.create(**asked, response_format=chat_shape).choices[0].message.content,
        openai_api.responses.create(model="smol", input="Hello", text={"format": shape}).output_text,
        anthropic_api.messages.create(**asked, output_config=output).content[0].text,
    ):
        jsonschema.validate(json.loads(text), CITY)


def test_what_a_schema_says_that_cannot_be_enforced_is_named(http):
    body = {"model": "smol", "messages": HELLO, "format": {"type": "array", "uniqueItems": True}}
    reply = http.post("/api/chat", json=body | {"stream": False, "options": EIGHT}).json()
    assert reply["message"]["content"].lstrip().startswith("[")
    assert "uniqueItems" in " ".join(reply["warnings"])


def test_a_tool_loop_in_ollamas_chat(ollama_api):
    """This API cannot require a call, and the model is too small to think of one. It can copy, though."""

    def turns(city):
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        return [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "Rain", "tool_name": "weather"},
            {"role": "assistant", "content": "It rains."},
        ]

    history = [*turns("Paris"), *turns("Rome"), turns("Oslo")[0]]
    asked = ollama_api.chat("smol", history, tools=[WEATHER_NESTED]).message
    assert [(call.function.name, call.function.arguments) for call in asked.tool_calls] == [
        ("weather", {"city": "Oslo"})
    ]
    parts = ollama_api.chat("smol", [*history, asked, turns("Paris")[2]], tools=[WEATHER_NESTED], stream=True)
    assert "".join(part.message.content for part in parts) == "It rains."


def test_a_tool_loop_in_chat_completions(openai_api):
    tools = [{"type": "function", "function": WEATHER_NESTED["function"] | {"strict": True}}]
    asked = {"model": "smol", "tools": tools, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = openai_api.chat.completions.create(**asked, messages=HELLO, tool_choice=named).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    with openai_api.chat.completions.stream(**asked, messages=HELLO, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    final = openai_api.chat.completions.create(**asked, messages=history, tool_choice="none", max_tokens=4)
    assert final.choices[0].message.content
    assert not final.choices[0].message.tool_calls


def test_a_tool_loop_in_responses(openai_api):
    asked = {"model": "smol", "tools": [WEATHER_FLAT | {"strict": True}], "parallel_tool_calls": False}
    with openai_api.responses.stream(**asked, input=HELLO, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), CITY)
    history = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    final = openai_api.responses.create(**asked, input=history, tool_choice="none", max_output_tokens=4)
    assert [item.type for item in final.output] == ["message"]


def test_a_tool_loop_in_messages(anthropic_api):
    asked = {"model": "smol", "tools": [WEATHER_ANTHROPIC | {"strict": True}]}
    named = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    with anthropic_api.messages.stream(**asked, messages=HELLO, max_tokens=48, tool_choice=named) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    final = anthropic_api.messages.create(
        **asked, messages=history, max_tokens=4, tool_choice={"type": "none"}
    )
    assert [block.type for block in final.content] == ["text"]


@pytest.mark.slow
def test_the_requests_of_coding_agents_are_served(http):
    codex = http.post("/v1/responses", json=agents.codex("smol") | {"max_output_tokens": 2})
    assert server_events(codex.text)[-1]["type"] in ("response.completed", "response.incomplete")

    def claude_code(stamp):
        body = agents.claude_code("claude-sonnet", stamp) | {"stop_sequences": [" ", '"']}
        response = http.post("/v1/messages?beta=true", json=body)
        *_, ending, stop = server_events(response.text)
        assert stop["type"] == "message_stop"
        assert "warning" not in response.text
        return ending["usage"]

    claude_code("a1")
    assert claude_code("b2")["input_tokens"] <= 1, "all the rest comes from the prefix cache"


def test_a_prompt_that_is_too_long(ollama_api, openai_api, anthropic_api, http):
    long = [{"role": "user", "content": "word " * 1500}]
    with pytest.raises(ollama.ResponseError, match=r"1,?5\d\d.*1,?024"):
        ollama_api.chat("smol", long)
    with pytest.raises(openai.BadRequestError, match=r"length is 1024 tokens.*15\d\d tokens"):
        openai_api.chat.completions.create(model="smol", messages=long, stream=True)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 15\d\d tokens > 1024 maximum"):
        anthropic_api.messages.create(model="smol", messages=long, max_tokens=1)

    history = [*long, {"role": "assistant", "content": "Yes."}, *ASKED]
    response = http.post("/api/chat", json={"model": "smol", "messages": history, "options": EIGHT})
    assert response.headers["X-Moorage-Placement"] == "0/31"
    assert json.loads(response.text.splitlines()[-1])["warnings"] == [response.headers["X-Moorage-Warning"]]


def test_a_missing_model_is_each_clients_not_found(ollama_api, openai_api, anthropic_api):
    with pytest.raises(ollama.ResponseError, match="not found") as caught:
        ollama_api.show("smoll")
    assert caught.value.status_code == 404
    with pytest.raises(openai.NotFoundError):
        openai_api.chat.completions.create(model="smoll", messages=HELLO, stream=True)
    with pytest.raises(anthropic.NotFoundError):
        anthropic_api.messages.create(model="smoll", messages=HELLO, max_tokens=1)


def test_a_runner_that_dies_raises_in_the_client_and_the_next_request_works(openai_api):
    chunks = openai_api.chat.completions.create(
        model="toy", messages=[{"role": "user", "content": "crash"}], stream=True
    )
    with pytest.raises(openai.APIError):
        list(chunks)
    assert (
        openai_api.chat.completions.create(model="toy", messages=HELLO).choices[0].message.content == "Hello"
    )


def test_show_tags_and_ps(ollama_api, openai_api, anthropic_api):
    shown = ollama_api.show("smol")
    assert (shown.modelinfo["general.architecture"], shown.modelinfo["llama.block_count"]) == ("llama", 30)
    assert "completion" in shown.capabilities
    assert "<|im_start|>" in shown.template
    assert ["num_ctx", "1024"] in [line.split() for line in shown.parameters.splitlines()]
    assert ollama_api.show("minilm").capabilities == ["embedding"]

    digests = {model.model: model.digest for model in ollama_api.list().models}
    assert len({digests[name] for name in ("smol", "minilm", "marco")}) == 3
    assert set(digests) == {model.id for model in openai_api.models.list()}
    assert set(digests) == {model.id for model in anthropic_api.models.list()}
    (loaded,) = [model for model in ollama_api.ps().models if model.model == "smol"]
    assert (loaded.digest, loaded.size_vram, loaded.context_length) == (digests["smol"], 0, 1024)


def test_doubled_slashes_are_served_and_an_unknown_route_says_that_it_is_one(http, url):
    for path in ("//api/chat", "/v1//chat/completions"):
        assert (
            http.post(url + path, json={"model": "smol", "messages": HELLO, "n_predict": 1}).status_code
            == 200
        )
    assert http.post("/v1/chats", json={}).json()["error"]["code"] == "unknown_route"
    assert (
        http.post("/v1/completions", json={"model": "x", "prompt": "a"}).json()["error"]["code"]
        == "model_not_found"
    )
