"""llama-server's routes, over a scripted host."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from moorage import sdk
from moorage.plugins.apis.llama_server.limits import LineLimits
from tests.dialects.wire.scripted import CRASH, HANG, MODEL, STARTED, TOO_LONG, says, server_events


def complete(http, **fields):
    return http.post("/completion", json={"prompt": "A"} | fields)


def test_a_completion_is_raw_text_for_the_only_model(http, host):
    host.script = says("Hello", " there", stop="END")
    reply = complete(http, n_predict=9, stop=["END"], temperature=-1, logit_bias=[[7, False], [8, 1]])
    assert (host.request.model, host.request.input) == (MODEL.name, sdk.Completion(text="A", raw=True))
    assert host.request.options == sdk.Options(
        num_predict=9, stop=("END",), temperature=0, logit_bias={7: -100, 8: 1}
    )
    body = reply.json()
    assert (body["content"], body["stop_type"], body["stopping_word"]) == ("Hello there", "word", "END")
    assert [body["timings"][key] for key in ("prompt_n", "cache_n", "predicted_n")] == [7, 5, 3]
    assert reply.headers["X-Moorage-Placement"] == "20/31"


def test_a_request_with_no_model_is_refused_where_none_is_plainly_meant(http, host):
    host.model = structs.replace(MODEL, details=sdk.ModelDetails(format="other", capabilities=("embedding",)))
    for path in ("/completion", "/v1/completions"):
        assert "preload = true" in http.post(path, json={"prompt": "A"}).json()["error"]["message"]


def test_a_stream_ends_with_its_timings_or_its_error(http, host):
    *pieces, last = server_events(complete(http, stream=True).text)
    assert [(piece["content"], piece["stop"]) for piece in pieces] == [("Hello", False), (" there", False)]
    assert (last["content"], last["stop"], last["timings"]["predicted_n"]) == ("", True, 3)
    host.script = [STARTED, sdk.Text("Hel"), CRASH]
    assert server_events(complete(http, stream=True).text)[-1]["error"]["type"] == "server_error"


@pytest.mark.parametrize("stream", [True, False])
def test_too_long_a_prompt_has_the_type_and_numbers_that_clients_read(http, host, stream):
    host.script = [TOO_LONG]
    reply = complete(http, stream=stream)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (5000, 4096)


@pytest.mark.parametrize("usage", [True, False])
def test_a_chat_ends_with_its_timings(http, usage):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream_options": {"include_usage": usage}}
    whole = http.post("/chat/completions", json=body).json()["timings"]
    assert [whole[key] for key in ("prompt_n", "cache_n", "predicted_n")] == [7, 5, 3]
    stream = http.post("/chat/completions", json=body | {"stream": True}).text
    *earlier, last = server_events(stream.removesuffix("data: [DONE]\n\n"))
    assert last["timings"] == whole and not any("timings" in chunk for chunk in earlier)


def test_several_prompts_give_a_list(http, host):
    reply = complete(http, prompt=["A", [1, 2]], n_cmpl=2, seed=5).json()
    assert [result["index"] for result in reply] == [0, 1, 2, 3]
    assert [(each.prefix, each.options.seed) for each in host.requests] == [
        ((), 5),
        ((), 6),
        ((1, 2), 5),
        ((1, 2), 6),
    ]


def test_samplers_that_are_not_named_are_off(http, host):
    reply = complete(http, samplers=["top_k", "infill"], top_k=40, top_p=0.5)
    options = host.request.options
    assert (options.top_k, options.top_p, options.temperature) == (40, 1, 0)
    assert "infill" in reply.headers["X-Moorage-Warning"]


def test_an_indent_ends_a_suggestion_and_frees_the_slot(http, host):
    host.script = [STARTED, *map(sdk.Text, ("a\n  ", "  b\n ", " c")), HANG]
    gap = {"model": "m", "input_prefix": "def f():\n", "prompt": "    ", "input_suffix": ""}
    asked = gap | {
        "input_extra": [{"text": "x = 1"}],
        "n_indent": 4,
        "response_fields": ["content", "no/such"],
    }
    assert http.post("/infill", json=asked).json() == {"content": "a\n    b\n"}
    assert host.request.input == sdk.Completion(text="def f():\n    ", suffix="", files=(("tmp", "x = 1"),))
    assert host.replies[-1].closed.wait(30)


def test_a_time_limit_waits_for_the_end_of_a_line():
    limits = LineLimits(0, 1)
    assert (limits.feed("a\nb", 0.5), limits.feed("c", 2), limits.reached) == ("a\nb", "c", False)
    assert (limits.feed("d\ne", 2), limits.reached) == ("d\n", True)


@given(st.lists(st.text("a \t\n", max_size=4)), st.integers(0, 3))
def test_where_tokens_end_does_not_move_the_cut(pieces, indent):
    def run(parts):
        limits, text = LineLimits(indent, 0), ""
        for part in parts:
            text += limits.feed(part, 0)
            if limits.reached:
                return text
        return text + limits.finish()

    assert run(pieces) == run(["".join(pieces)])
    assert "".join(pieces).startswith(run(pieces))


def test_a_models_context_is_listed(http, host):
    assert http.get("/v1/models").json()["data"][0]["context_length"] == 8192
    host.model = structs.replace(MODEL, settings=sdk.ModelSettings(context=2048))
    (listed,) = http.get("/models").json()["data"]
    assert (listed["max_model_len"], listed["meta"]) == (2048, {"n_ctx": 2048, "n_ctx_train": 8192})
    assert http.get("/props").json()["default_generation_settings"]["n_ctx"] == 2048
