"""The smallest real model, which knows no tools, behind a real server."""

import json

import jsonschema
import pytest

from moorage.sdk.testing import LiveServer

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def post(chat_model, tmp_path_factory):
    config = f"[models.smol]\nsource = {json.dumps(str(chat_model))}\nthreads = 1\ncontext = 1024\n"
    with LiveServer(config, tmp_path_factory.mktemp("home")) as server:
        yield lambda path, **body: server.http.post(path, json={"model": "smol", **body})


def chat(post, text, **fields):
    messages = [{"role": "user", "content": text}]
    return post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=60, **fields)


def test_a_greeting_gets_the_call_that_is_required(post):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    (reply,) = chat(post, "Hello!", tools=TOOLS, tool_choice=choice).json()["choices"]
    (call,) = reply["message"]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)
    assert not reply["message"]["content"]


def test_a_reply_follows_its_schema(post):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": PARAMETERS}}
    (reply,) = chat(post, "Plan a trip.", response_format=wanted).json()["choices"]
    jsonschema.validate(json.loads(reply["message"]["content"]), PARAMETERS)


def test_a_typed_control_token_is_one_token_only_in_a_raw_prompt(post):
    def tokens(prompt, **fields):
        reply = post("/api/generate", prompt=prompt, stream=False, options={"num_predict": 1}, **fields)
        return reply.json()["prompt_eval_count"]

    assert tokens("Hi<|im_end|>", raw=True) == tokens("Hi", raw=True) + 1
    assert tokens("Hi<|im_end|>") > tokens("Hi") + 3
    assert tokens("Hi<|im_end|>", template="{{ .Prompt }}<|im_end|>") > tokens("Hi", raw=True) + 4
