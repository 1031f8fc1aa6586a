import pytest

from tests.dialects import agents
from tests.dialects.clients import CITY, GENERATING, HELLO, WEATHER_ANTHROPIC, WEATHER_FLAT
from tests.dialects.wire.scripted import TOO_LONG, call, says, server_events


def test_codex_is_warned_only_of_what_it_does_not_get(http, host):
    assert http.post("/v1/responses", json=agents.codex("m")).status_code == 200
    chat = host.request.input
    assert [warning.code for warning in host.request.warnings] == ["grammar_not_enforced", "hosted_tool"]
    assert [tool.name for tool in chat.tools] == ["weather", "patch", "mcp__sky__weather"]
    assert "start: /.+/" in chat.tools[1].parameters["properties"]["input"]["description"]
    assert [message.role for message in chat.messages] == ["system", "system", "user", "assistant", "tool"]


def test_claude_code_earns_no_warning_and_its_prompt_stays_the_same(http, host):
    host.be_strict()
    for stamp in ("a1", "b2"):
        assert http.post("/v1/messages?beta=true", json=agents.claude_code("m", stamp)).status_code == 200
    assert host.requests[0] == host.requests[1]
    assert host.request.input.messages[0].text == "You are a coding agent."


def test_null_and_empty_mean_absent_even_under_strict_requests(http, host):
    host.be_strict()
    assert http.post("/api/chat", json=agents.langchain("m")).status_code == 200
    assert (host.request.model, host.request.format, host.request.keep_alive) == ("m", None, None)
    bare = {"model": "m", "prompt": "Hello", "suffix": "", "system": "", "template": "", "options": None}
    assert http.post("/api/generate", json=bare).status_code == 200
    assert host.request.input.template is None


STAMP = "x-anthropic-billing-header: cc_version=2.1.358.79a; cc_entrypoint=cli; cch=a112b;"
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
DEFERRED = WEATHER_FLAT | {"defer_loading": True}


def offered(host):
    return [tool.name for tool in host.request.input.tools]


@pytest.mark.parametrize("joint", ["\n", "\n\n", " ", ""])
def test_the_billing_line_is_left_out_on_every_dialect_however_a_router_joins_it(http, host, joint):
    text = f"{STAMP}{joint}Be brief."
    parts = [{"type": "text", "text": each} for each in (STAMP, "Be brief.")]
    for path, fields in [
        ("/api/generate", {"system": text}),
        ("/api/chat", {"messages": [{"role": "system", "content": text}, *HELLO]}),
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": parts}, *HELLO]}),
        (
            "/v1/chat/completions",
            {"messages": [*({"role": "system", "content": [p]} for p in parts), *HELLO]},
        ),
        ("/v1/responses", {"instructions": text}),
        ("/v1/messages", {"system": text}),
    ]:
        assert http.post(path, json=GENERATING[path] | fields).status_code == 200
        assert [message.text for message in host.request.input.messages] == ["Be brief.", "Hello"], path
    http.post("/v1/responses", json={"model": "m", "input": STAMP})
    assert host.request.input.messages[0].text == STAMP


def test_a_streamed_response_that_is_too_long_fails_in_the_stream(http, host):
    host.script = [TOO_LONG]
    streamed = http.post("/v1/responses", json=agents.codex("m"))
    assert streamed.status_code == 200 and streamed.headers["content-type"].startswith("text/event-stream")
    created, failed = server_events(streamed.text)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert http.post("/responses", json=GENERATING["/v1/responses"]).status_code == 400


def test_a_deferred_tool_is_offered_once_the_clients_search_has_found_it(openai_api, host):
    host.be_strict()
    host.script = says(*call(0, "tool_search", {"city": "Oslo"}), reason="tool_calls")
    given = {"model": "m", "tools": [SEARCH, DEFERRED, DEFERRED | {"name": "tides"}]}
    with openai_api.responses.stream(**given, input="Hello") as stream:
        (search,) = stream.get_final_response().output
    assert offered(host) == ["tool_search"]
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"city": "Oslo"},
    )

    tools = [DEFERRED, {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [DEFERRED]}]
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": tools}
    openai_api.responses.create(**given, input=[*HELLO, search, found])
    assert offered(host) == ["tool_search", "weather", "sky__weather"]
    _, asking, answer = host.request.input.messages
    assert asking.tool_calls[0].id == answer.tool_call_id and "sky__weather" in answer.text


def test_deferred_tools_that_only_a_hosted_search_could_find_are_all_offered(http, host):
    theirs = [
        {"type": "tool_search_tool_regex_20251119", "name": "find"},
        WEATHER_ANTHROPIC | {"defer_loading": True},
    ]
    for path, tools in (("/v1/responses", [{"type": "tool_search"}, DEFERRED]), ("/v1/messages", theirs)):
        http.post(path, json=GENERATING[path] | {"tools": tools}).raise_for_status()
        assert offered(host) == ["weather"]
        assert [warning.code for warning in host.request.warnings] == ["hosted_tool", "tools_not_deferred"]


def test_items_of_a_response_add_and_remove_tools_and_change_the_effort(http, host):
    host.be_strict()

    def after(*items):
        first = {"type": "additional_tools", "role": "developer", "tools": [WEATHER_FLAT, SEARCH]}
        http.post("/v1/responses", json={"model": "m", "input": [first, *HELLO, *items]}).raise_for_status()
        assert len(host.request.input.messages) == 1
        return offered(host)

    def update(**tools):
        return {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "persistent"}}

    weather = [{"type": "function", "name": "weather"}]
    assert after() == ["weather", "tool_search"]
    assert after(update(remove=weather)) == ["tool_search"]
    assert after(update(replace=[])) == []
    assert after(update(replace=[]), update(add=weather)) == ["weather"]
    assert (host.request.input.tools[0].parameters, host.request.input.effort) == (CITY, "max")


def test_another_agents_message_reaches_the_model(http, host):
    item = {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Count."}]}
    http.post("/v1/responses", json={"model": "m", "input": [item]}).raise_for_status()
    assert host.request.input.messages[0].text == "From the agent /root:\n\nCount."


def test_claude_codes_turns_bring_tools_in_and_set_the_effort(http, host):
    host.be_strict()

    def after(*turns):
        tools = [
            WEATHER_ANTHROPIC | {"name": name, "defer_loading": name != "find"} for name in ("a", "b", "find")
        ]
        body = {"model": "m", "tools": tools, "messages": [*HELLO, *turns]}
        http.post("/v1/messages", json=body).raise_for_status()
        return offered(host)

    def directive(kind, **tool):
        return {
            "role": "system",
            "content": [{"type": kind, "tool": tool}],
            "output_config": {"effort": "low"},
        }

    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    reminder = {"type": "text", "text": "<system-reminder>Be quick.</system-reminder>"}
    assert after() == ["find"]
    assert after({"role": "user", "content": [found, reminder]}) == ["find", "b"]
    last = host.request.input.messages[-1]
    assert last.role == "tool" and last.text.endswith(reminder["text"])
    assert after(directive("tool_addition", type="tool_reference", name="a")) == ["find", "a"]
    assert after(directive("tool_addition", type="tool_definition", definition=WEATHER_ANTHROPIC)) == [
        "find",
        "weather",
    ]
    assert after(directive("tool_removal", type="tool_reference", name="find")) == []
    assert host.request.input.effort == "low"
