"""Images through a real server: the real chat model, with a generated projector."""

import base64
import json

import pytest

from moorage.sdk.testing import LiveServer
from tests.engine import tiny
from tests.engine.test_vision import picture


@pytest.fixture(scope="module")
def server(tmp_path_factory, chat_model):
    folder = tmp_path_factory.mktemp("served")
    projector = tiny.write_projector(folder / "projector.gguf", text_width=576)
    config = f"""
        [models.seeing]
        source = {json.dumps(str(chat_model))}
        projector = {json.dumps(str(projector))}
        context = 512
        threads = 1
    """
    with LiveServer(config, folder / "home") as server:
        yield server


def ask(server, *images):
    message = {
        "role": "user",
        "content": "What is it?",
        "images": [base64.b64encode(i).decode() for i in images],
    }
    options = {"num_predict": 1, "temperature": 0}
    body = {"model": "seeing", "messages": [message], "stream": False, "logprobs": True, "options": options}
    return server.http.post("/api/chat", json=body)


def test_an_image_is_counted_and_what_it_shows_changes_the_reply(server):
    red, blue = picture("red").data, picture("blue").data
    blind, first, other, again = (ask(server, *images).json() for images in ((), (red,), (blue,), (red,)))
    assert first["prompt_eval_count"] > blind["prompt_eval_count"] + 16
    one, two, three = (reply["logprobs"][0]["logprob"] for reply in (first, other, again))
    assert one == pytest.approx(three, abs=0.05)
    assert one != two


def test_a_damaged_image_is_a_bad_request_and_the_next_one_works(server):
    refused = ask(server, picture().data[:60])
    assert refused.status_code == 400
    assert "Send a whole PNG" in refused.json()["error"]
    assert ask(server, picture(kind="WEBP").data).status_code == 200
