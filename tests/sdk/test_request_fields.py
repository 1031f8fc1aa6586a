"""A plugin's own fields in a request, on every API of a real server."""

import pytest

from moorage.sdk.testing import LiveServer, install_plugin, run_cli
from tests.core import talk
from tests.toy import Toy

STYLE = """
from typing import Annotated

from msgspec import Meta, Struct

from moorage import sdk


class Fields(Struct, forbid_unknown_fields=True):
    tones: tuple[str, ...] = ()
    volume: Annotated[int, Meta(ge=0, le=11)] = 5
    verbosity: str = "terse"  # OpenAI's chat tolerates this one
    echo: bool = False  # and its completions act on this one

    def __post_init__(self):
        if "whisper" in self.tones and self.volume > 5:
            raise ValueError("A whisper cannot be loud")


manifest = sdk.Manifest(request_fields=Fields)


@sdk.hookimpl
async def moorage_wrap_request(request, call_next):
    yield sdk.Warned("seen", repr(request.plugin_fields(Fields)).replace("'", ""))
    async for event in call_next(request):
        yield event
"""
OTHER = """
import msgspec
from moorage import sdk
manifest = sdk.Manifest(request_fields=msgspec.defstruct("Fields", [{}]))
"""

MESSAGES = {"messages": [{"role": "user", "content": "hi"}]}
BODIES = {
    "/api/generate": {"prompt": "hi", "stream": False},
    "/api/chat": MESSAGES | {"stream": False},
    "/api/embed": {"input": "hi"},
    "/api/embeddings": {"prompt": "hi"},
    "/v1/chat/completions": MESSAGES,
    "/v1/chat/completions/input_tokens": MESSAGES,
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/embeddings": {"input": "hi"},
    "/v1/messages": MESSAGES | {"max_tokens": 9},
    "/v1/messages/count_tokens": MESSAGES,
    "/completion": {"prompt": "hi"},
    "/infill": {"input_prefix": "h", "input_suffix": "i"},
    "/moorage/chat": MESSAGES,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("plugins"))
    install_plugin(toy.folder, "a-style", STYLE)
    with LiveServer(talk.LEAN + toy.model("m") + talk.TOY_ONLY, toy.folder / "home", toy.env) as server:
        yield server


def post(server, path, **fields):
    return server.http.post(path, json={"model": "m", **BODIES.get(path, {}), **fields})


def said(reply):
    assert reply.status_code == 200, reply.text
    return f"{reply.headers} {reply.text}"


@pytest.mark.parametrize("path", BODIES)
def test_a_wrapper_reads_the_fields_typed_and_they_earn_no_warning(server, path):
    reply = said(post(server, path, tones=["dry"], Volume=7.0))
    assert "Fields(tones=(dry,), volume=7, verbosity=terse, echo=False)" in reply
    assert "not a known field" not in reply


@pytest.mark.parametrize("path", BODIES)
def test_a_bad_value_is_refused_in_the_shape_of_the_api(server, path):
    refused, usual = post(server, path, volume=12), post(server, path, model=[1])
    assert refused.status_code == usual.status_code == 400
    assert '\\"volume\\" is not valid. Expected a whole number <= 11.' in refused.text
    assert refused.json().keys() == usual.json().keys()
    assert type(refused.json()["error"]) is type(usual.json()["error"])


def test_the_struct_may_refuse_a_combination(server):
    refused = post(server, "/api/chat", tones=["whisper"], volume=9)
    assert refused.status_code == 400
    assert refused.json()["error"] == "The request is not valid. A whisper cannot be loud."


def test_a_misspelt_field_gets_a_hint(server):
    assert "volume" in said(post(server, "/api/chat", volum=3)).partition("Did you mean")[2][:12]


def test_a_route_that_runs_no_model_does_not_take_them(server):
    assert "not a known field" in said(post(server, "/api/show", volume=3))


def test_a_field_that_the_api_only_tolerates_becomes_the_plugins(server):
    reply = said(post(server, "/v1/chat/completions", verbosity="high"))
    assert "verbosity=high" in reply and "has no effect" not in reply


def test_a_field_that_the_api_acts_on_stays_its_own_with_a_warning(server):
    reply = post(server, "/v1/completions", echo=True)
    assert reply.json()["choices"][0]["text"] == "hihi"
    assert "echo=False" in said(reply) and "belongs to this API, so plugin" in said(reply)
    assert "echo=True" in said(post(server, "/api/chat", echo=True))


def test_a_plugin_is_not_loaded_if_a_field_is_taken_or_has_no_default(tmp_path):
    install_plugin(tmp_path, "twin", OTHER.format('("volume", int, 0)'))
    install_plugin(tmp_path, "strict", OTHER.format('("needed", int)'))
    problems = run_cli("plugin", "list", home=tmp_path, env=install_plugin(tmp_path, "a-style", STYLE)).stdout
    assert '"twin" was not loaded: it declares the request field "volume", which "a-style"' in problems
    assert '"strict" was not loaded: its request_fields cannot be read' in problems


def test_openapi_shows_the_fields_where_they_are_taken(server):
    def added(path):
        return paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"].get("properties")

    paths = server.http.get("/openapi.json").json()["paths"]
    assert all(added(path)["volume"]["maximum"] == 11 for path in (*BODIES, "/v1/rerank"))
    assert "echo" not in added("/v1/completions")
    assert added("/api/show") is None
