"""An agent's loop: a long call that writes a file, its result, and an answer."""

import json

PARAMETERS = {
    "type": "object",
    "required": ["path", "content"],
    "properties": {
        "path": {"type": "string", "description": "The file's name"},
        "content": {"type": "string", "description": "Its whole text"},
    },
}
WRITE = {"name": "write_file", "description": "Write a text file.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WRITE}]
# Dictated, because a program of the model's own turns on near ties, which each processor rounds its own way.
PROGRAM = """\
for number in range(1, 101):
    if number % 15 == 0:
        print("FizzBuzz")
    elif number % 3 == 0:
        print("Fizz")
    elif number % 5 == 0:
        print("Buzz")
    else:
        print(number)"""
TASK = {"role": "user", "content": f"Save this program as fizz.py:\n\n{PROGRAM}"}
DONE = "The file has been written. It has 208 bytes."


def check(name, arguments):
    assert (name, arguments) == ("write_file", {"path": "fizz.py", "content": PROGRAM})


def test_openai_chat_completions(openai_api):
    asked = {"model": "granite", "tools": TOOLS}
    chunks = [
        chunk.choices[0]
        for chunk in openai_api.chat.completions.create(messages=[TASK], stream=True, **asked)
    ]
    first, *pieces = [chunk.delta.tool_calls[0] for chunk in chunks if chunk.delta.tool_calls]
    function = {"name": first.function.name, "arguments": "".join(one.function.arguments for one in pieces)}
    check(function["name"], json.loads(function["arguments"]))
    assert len(pieces) > 20 and chunks[-1].finish_reason == "tool_calls"

    called = {"role": "assistant", "tool_calls": [{"id": first.id, "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": first.id, "content": DONE}
    (last,) = openai_api.chat.completions.create(
        messages=[TASK, called, result], max_tokens=20, **asked
    ).choices
    assert "208 bytes" in last.message.content


def test_openai_responses(openai_api):
    asked = {"model": "granite", "tools": [{"type": "function", **WRITE}]}
    *events, end = openai_api.responses.create(input=[TASK], stream=True, **asked)
    (call,) = end.response.output
    check(call.name, json.loads(call.arguments))
    assert sum(event.type == "response.function_call_arguments.delta" for event in events) > 20

    result = {"type": "function_call_output", "call_id": call.call_id, "output": DONE}
    last = openai_api.responses.create(
        input=[result], previous_response_id=end.response.id, max_output_tokens=20, **asked
    )
    assert "208 bytes" in last.output_text


def test_anthropic(anthropic_api):
    tool = {"name": WRITE["name"], "description": WRITE["description"], "input_schema": PARAMETERS}
    asked = {"model": "granite", "tools": [tool]}
    with anthropic_api.messages.stream(messages=[TASK], max_tokens=400, **asked) as stream:
        assert sum(event.type == "input_json" for event in stream) > 20
        message = stream.get_final_message()
    (call,) = message.content
    check(call.name, call.input)
    assert message.stop_reason == "tool_use"

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": DONE}]}
    messages = [TASK, {"role": "assistant", "content": message.content}, result]
    last = anthropic_api.messages.create(messages=messages, max_tokens=20, **asked)
    assert "208 bytes" in last.content[0].text


def test_ollama(ollama_api):
    message = ollama_api.chat("granite", [TASK], tools=TOOLS).message
    (call,) = message.tool_calls
    check(call.function.name, call.function.arguments)

    messages = [TASK, message, {"role": "tool", "tool_name": "write_file", "content": DONE}]
    last = ollama_api.chat("granite", messages, tools=TOOLS, options={"num_predict": 20})
    assert "208 bytes" in last.message.content


def complete(server, **fields):
    return server.http.post(
        "/v1/chat/completions", json={"model": "granite", "messages": [TASK], "tools": TOOLS, **fields}
    )


def test_a_stop_string_does_not_cut_a_call(server):
    (choice,) = complete(server, stop="content").json()["choices"]
    function = choice["message"]["tool_calls"][0]["function"]
    check(function["name"], json.loads(function["arguments"]))


def test_a_call_that_is_cut_is_never_passed_off_as_whole(server):
    reply = complete(server, max_tokens=25)
    (choice,) = reply.json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"path"')
    assert "inside a tool call" in reply.headers["X-Moorage-Warning"]


def test_a_call_has_no_log_probabilities_and_says_so(server):
    reply = complete(server, messages=[{"role": "user", "content": "Write hi to a.txt."}], logprobs=True)
    (choice,) = reply.json()["choices"]
    assert (choice["finish_reason"], choice["logprobs"]) == ("tool_calls", None)
    assert "Log probabilities" in reply.headers["X-Moorage-Warning"]
