"""With any built-in plugin switched off, the server runs, or says what is missing."""

import pytest

from tests.core import talk
from tests.sdk.test_authoring import BUILT_IN

NEEDED_TO_CHAT = ("chat", "cpu", "library", "llama", "planner")


def start(serve, chat_model, disabled):
    model = f'[models.smol]\nsource = "{chat_model}"\ncontext = 128\nthreads = 1\noptions.num_predict = 1\n'
    return serve(f"{talk.LEAN}{model}[plugins]\ndisable = {disabled}")


@pytest.mark.parametrize("plugin", NEEDED_TO_CHAT)
def test_a_plugin_that_is_needed_is_named(serve, chat_model, plugin):
    failed = talk.chat(start(serve, chat_model, [plugin]), "smol", "hi")[-1]
    assert f"{plugin} (disabled)" in f"{failed['cause']} {failed['remedy']}"


@pytest.mark.parametrize(("kept", "gone"), [("ollama", "/v1/chat/completions"), ("openai", "/api/chat")])
def test_the_server_chats_with_all_the_others_off(serve, chat_model, kept, gone):
    server = start(serve, chat_model, [name for name in BUILT_IN if name not in (*NEEDED_TO_CHAT, kept)])
    body = talk.body("smol", "hi") | {"stream": False}
    replies = {path: server.http.post(path, json=body) for path in ("/api/chat", "/v1/chat/completions")}
    assert "moorage plugin list" in replies.pop(gone).text
    assert [reply.status_code for reply in replies.values()] == [200]
    assert server.http.get("/health").json()["status"] == "ok"
