"""Images through a real server: the real chat model, with a generated projector."""

import base64
import json

import pytest

from moorage.sdk.testing import LiveServer
from tests.core import talk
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
        [models.tiled]
        source = {json.dumps(str(tiny.write_model(folder / "tiny.gguf", words=tiny.TILE_WORDS)))}
        projector = {json.dumps(str(tiny.write_projector(folder / "tiles.gguf", kind="idefics3")))}
        template = "{{% for m in messages %}}{{{{ m.content }}}}.{{% endfor %}}"
        context = 8192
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


def turn(*images, role="user"):
    return {"role": role, "content": "Hi", "images": [base64.b64encode(image).decode() for image in images]}


def chat(server, model, *turns):
    body = {"model": model, "messages": turns, "stream": False, "options": {"num_predict": 1}}
    return server.http.post("/api/chat", json=body)


def test_images_that_cannot_fit_are_refused_before_any_is_decoded(server):
    only_headers = [picture(size=(64, 64)).data[:60]] * 32
    refused = chat(server, "tiled", turn(*only_headers))
    assert refused.status_code == 400 and "With its images, the prompt is at least" in refused.text


@pytest.mark.slow
def test_replies_go_on_between_tiles_and_a_client_that_leaves_stops_the_rest(server):
    images = [picture((shade, 0, 0), (64, 64)).data for shade in range(8)]
    body = {"model": "tiled", "messages": [turn(*images)], "options": {"num_predict": 1}}
    with server.http.stream("POST", "/moorage/chat", json=body) as reply:
        lines = reply.iter_lines()
        talk.until(map(json.loads, lines), "started")
        assert chat(server, "tiled", turn()).status_code == 200
        assert len(talk.status(server)["requests"]) == 1
    talk.wait_for_requests(server, 0)
    assert chat(server, "tiled", turn(*images)).status_code == 200
    left, again = server.log("request_ended")[-2:]
    assert left["outcome"] == "cancelled" and 0 < again["cached_tokens"] < again["prompt_tokens"] * 0.9


def test_a_long_chat_loses_its_oldest_images_and_one_turn_with_too_many_is_refused(server):
    image = picture(size=(1, 1)).data
    history = [each for _ in range(11) for each in (turn(*[image] * 3), turn(role="assistant"))]
    reply = chat(server, "seeing", *history, turn())
    assert reply.status_code == 200 and "its oldest 8" in reply.headers["x-moorage-warning"]
    assert chat(server, "seeing", *history, turn(*[image] * 33)).status_code == 413
