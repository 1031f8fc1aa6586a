import json
import math

import ollama
import pytest
from msgspec import structs

from moorage import sdk
from tests.dialects.clients import HELLO, WEATHER_NESTED
from tests.dialects.wire.scripted import CRASH, MODEL, PLACEMENT, STARTED, THINKS_AND_CALLS, call, says


def generate(http, **fields):
    return http.post("/api/generate", json={"model": "m", "prompt": "Hello", "stream": False} | fields)


def test_thinking_text_and_calls_are_the_same_streamed_or_not(ollama_api, host):
    host.script = THINKS_AND_CALLS
    whole = ollama_api.chat("m", HELLO, tools=[WEATHER_NESTED], think="high")
    parts = list(ollama_api.chat("m", HELLO, tools=[WEATHER_NESTED], think="high", stream=True))
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    assert whole.message.thinking == "".join(part.message.thinking or "" for part in parts) == "Two cities."
    assert whole.message.content == "".join(part.message.content for part in parts) == "Let me look."
    assert whole.message.tool_calls == calls
    assert [call.function.arguments for call in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (whole.done_reason, whole.prompt_eval_count, whole.eval_count) == ("stop", 12, 3)
    assert (host.request.input.think, host.request.input.effort) == (True, "high")


def test_every_line_is_an_object_that_the_command_line_can_read(http, host):
    host.script = [sdk.Heartbeat(), *THINKS_AND_CALLS[:2], sdk.Heartbeat(), *THINKS_AND_CALLS[2:]]
    response = http.post("/api/chat", json={"model": "m", "messages": HELLO})
    lines = [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]
    assert response.headers["X-Moorage-Placement"] == "20/31"
    assert all(line["message"]["role"] == "assistant" and line["created_at"].endswith("Z") for line in lines)
    assert [type(value) for name, value in lines[-1].items() if name.endswith("_duration")] == [int] * 4
    calls = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert [(call["id"], call["function"]["index"]) for call in calls] == [("call_0", 0), ("call_1", 1)]


@pytest.mark.parametrize("stream", [True, False])
def test_a_call_that_was_cut_short_is_text_with_a_warning(http, host, stream):
    host.script = says(*call(0, "weather", '{"city": "Os'), reason="length")
    text = http.post("/api/chat", json={"model": "m", "messages": HELLO, "stream": stream}).text
    lines = [json.loads(line) for line in text.splitlines()]
    assert "".join(line["message"]["content"] for line in lines) == 'weather {"city": "Os'
    assert lines[-1]["done_reason"] == "length"
    assert "before its arguments were whole" in lines[-1]["warnings"][0]


def test_the_client_raises_when_a_stream_fails(ollama_api, host):
    host.script = [STARTED, sdk.Text("Hello"), CRASH]
    with pytest.raises(ollama.ResponseError, match="The runner died"):
        list(ollama_api.generate("m", "Hello", stream=True))


def test_generate_wraps_its_prompt_in_a_conversation(ollama_api, host):
    host.script = says("Hi", tokens=(1, 2, 3))
    reply = ollama_api.generate("m", "Hello", system="Be brief.", template="T", context=[1], format="json")
    assert [(message.role, message.text) for message in host.request.input.messages] == [
        ("system", "Be brief."),
        ("user", "Hello"),
    ]
    assert (host.request.prefix, host.request.input.template) == ((1,), "T")
    assert (host.request.format, host.request.overflow) == (sdk.JsonFormat(), "error")
    assert (reply.response, reply.context) == ("Hi", [1, 2, 3])


def test_raw_and_suffix_take_no_template(http, host):
    generate(http, raw=True)
    assert (host.request.input, host.request.return_tokens) == (sdk.Completion(text="Hello", raw=True), False)
    generate(http, prompt="", suffix="end")
    assert host.request.input == sdk.Completion(suffix="end")
    assert generate(http, raw=True, system="x").status_code == 400


def test_only_chat_drops_old_turns_and_a_client_may_forbid_it(http, host):
    http.post("/api/chat", json={"model": "m", "messages": HELLO})
    http.post("/api/chat", json={"model": "m", "messages": HELLO, "truncate": False})
    assert [request.overflow for request in host.requests] == ["truncate", "error"]


def test_logprobs(ollama_api, host):
    other = sdk.Logprob(token=2, piece=b"\xc3", logprob=-2)
    host.script = says(sdk.Text("Hi", (sdk.Logprob(token=1, piece=b"Hi", logprob=-0.5, top=(other,)),)))
    (entry,) = ollama_api.chat("m", HELLO, logprobs=True, top_logprobs=1).logprobs
    assert (entry.token, entry.logprob, entry.top_logprobs[0].logprob) == ("Hi", -0.5, -2)
    assert host.request.logprobs == 1


def test_an_empty_request_loads_or_unloads(ollama_api, http, host):
    assert ollama_api.generate("m", keep_alive="1h").done_reason == "load"
    assert host.request == sdk.Request(model="m", keep_alive=3600)
    assert ollama_api.chat("m", keep_alive=0).done_reason == "unload"
    assert host.unloaded == ["m"]
    assert generate(http, model="pinned", prompt="", keep_alive="0s").json()["warnings"] == ["It is pinned."]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (30, 30),
        (0.5, 0.5),
        ("30", 30),
        ("1h30m", 5400),
        ("5m0s", 300),
        (0, 0),
        ("0", 0),
        (None, None),
        ("", None),
    ]
    + [(forever, math.inf) for forever in (-1, "-1", "-1m", "forever")],
)
def test_keep_alive_in_every_spelling(http, host, given, seconds):
    generate(http, keep_alive=given)
    assert host.request.keep_alive == seconds


def test_options_are_read_as_clients_spell_them(http, host):
    host.be_strict()
    given = {"temperature": 0, "top_k": 40.0, "stop": "END", "num_ctx": 0, "seed": -1, "use_mmap": True}
    assert generate(http, options=given | {"numa": False, "tfs_z": None}).status_code == 200
    assert host.request.options == sdk.Options(temperature=0, top_k=40, stop=("END",), seed=-1)


def test_an_option_at_the_top_level_is_applied_with_a_warning(http, host):
    reply = generate(http, num_ctx=65536, seed=1, options={"seed": 2}).json()
    assert host.request.options == sdk.Options(num_ctx=65536, seed=2)
    assert reply["warnings"] == [
        '"seed" belongs in "options". It yielded to the one there.',
        '"num_ctx" belongs in "options". It was applied.',
    ]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"num_ctxx": 1}, 'Did you mean "num_ctx"?'),
        ({"max_tokens": 1}, 'Did you mean "num_predict"?'),
        ({"main_gpu": 0}, '"devices"'),
        ({"use_mmap": False}, "use_mmap"),
        ({"keep_alive": "1h"}, 'beside "options"'),
    ],
)
def test_an_option_that_has_no_effect_says_so(http, options, said):
    (warning,) = generate(http, options=options).json()["warnings"]
    assert said in warning


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"model": ""}, '"model" is required'),
        ({"keep_alive": "soon"}, '"keep_alive" is "soon"'),
        ({"options": {"temperature": "hot"}}, '"options.temperature" is not valid'),
        ({"options": {"top_p": "high"}}, "top_p"),
        ({"format": "yaml"}, '"format" is "yaml", which is not supported. The choices are "json".'),
        (
            {"think": "true"},
            'The choices are "high", "low", "max", "medium", "minimal", "xhigh", true, false.',
        ),
        ({"keep_alive": True}, "Expected a number or a string, got a boolean."),
        ({"messages": HELLO}, "/api/chat"),
    ],
)
def test_a_bad_field_is_named(http, fields, said):
    response = generate(http, **fields)
    assert response.status_code == 400
    assert said in response.json()["error"]


def test_names_of_fields_ignore_case_as_they_do_in_ollama(http, host):
    host.be_strict()
    http.post("/api/chat", json={"Model": "m", "Messages": [{"Role": "User", "Content": "Hello"}]})
    assert host.request.input.messages == (sdk.Message(role="user", content=("Hello",)),)


def test_embed_cuts_and_scales_but_the_old_route_does_neither(ollama_api, host):
    assert ollama_api.embed("m", ["a", "bcd"], dimensions=2).embeddings == [[1, 0.5], [3, 0.5]]
    assert (host.request.truncate, host.request.normalize, host.request.dimensions) == (True, True, 2)
    assert ollama_api.embeddings("m", "ab").embedding == [2, 0.5]
    assert (host.request.truncate, host.request.normalize) == (False, False)
    assert ollama_api.embed("m", "").embeddings == []
    assert host.request == sdk.Request(model="m")


def test_the_server_introduces_itself_as_clients_expect(http):
    assert http.head("/").status_code == 200
    assert http.get("/").text == "Ollama is running"
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 13, 4)


def test_tags(ollama_api):
    (model,) = ollama_api.list().models
    assert (model.model, model.digest, model.modified_at) == (MODEL.name, MODEL.digest, MODEL.modified)
    assert model.details.parameter_size == "134.52M"


@pytest.mark.parametrize(("gpu_layers", "size"), [(20, 400), (31, 300)])
def test_ps_shows_a_spill_only_where_layers_are_on_the_cpu(ollama_api, http, host, gpu_layers, size):
    placement = structs.replace(PLACEMENT, gpu_layers=gpu_layers)
    fields = {"digest": MODEL.digest, "details": MODEL.details, "running": 0, "waiting": 0}
    host.loaded = (sdk.LoadedStatus(name="m", pid=7, placement=placement, expires_at=None, **fields),)
    (model,) = ollama_api.ps().models
    assert (model.size, model.size_vram, model.context_length) == (size, 300, 4096)
    assert model.expires_at.year > 2300
    (entry,) = http.get("/api/ps").json()["models"]
    assert (entry["pid"], entry["placement"]["gpu_layers"]) == (7, gpu_layers)


@pytest.mark.parametrize("template", [None, "{{ .Prompt }}", "{% for m in messages %}{% endfor %}"])
def test_show_lets_an_editor_find_the_context_and_fill_in_the_middle(ollama_api, host, template):
    plain = ollama_api.show(MODEL.name)
    assert plain.modelinfo["llama.context_length"] == 8192
    assert ".Suffix" not in plain.template
    details = structs.replace(MODEL.details, capabilities=("completion", "insert"))
    settings = sdk.ModelSettings(context=2048)
    host.model = structs.replace(MODEL, details=details, settings=settings, template=template)
    shown = ollama_api.show(MODEL.name)
    assert shown.parameters.split() == ["num_ctx", "2048"]
    assert shown.template.startswith(template or "")
    assert ".Suffix" in shown.template


def test_only_an_admin_is_shown_a_models_paths(ollama_api, http, host):
    assert "FROM small.bin" in ollama_api.show(MODEL.name).modelfile
    host.caller = sdk.Caller(request_id="test", admin=False)
    assert "small.bin" not in http.post("/api/show", json={"model": MODEL.name}).raise_for_status().text


def test_options_are_found_however_their_name_is_capitalised(http, host):
    host.be_strict()
    generate(http, Options={"Temperature": 0, "stop": "END"})
    assert host.request.options == sdk.Options(temperature=0, stop=("END",))


@pytest.mark.parametrize(("given", "limit"), [(2**53 - 1, 2**31 - 1), (-100, -1), (0, -1)])
def test_any_number_will_do_as_the_token_limit(http, host, given, limit):
    generate(http, options={"num_predict": given})
    assert host.request.options.num_predict == limit


def test_thinking_asked_of_a_raw_prompt_earns_a_warning(http):
    assert '"think" has no effect' in generate(http, raw=True, think=True).json()["warnings"][0]
    assert "warnings" not in generate(http, raw=True, think=False).json()


def test_a_system_prompt_beside_the_messages_is_told_where_to_go(http):
    body = {"model": "m", "messages": HELLO, "system": "Be brief.", "stream": False}
    assert 'Put it in "messages"' in http.post("/api/chat", json=body).json()["warnings"][0]
