from tests.dialects import agents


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
