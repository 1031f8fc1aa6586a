"""An image's whole path, from each client to the logits, on a generated model and projector."""

import base64
import io

import ollama
import pytest
from PIL import Image


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (64, 48), colour).save(file, "PNG")
    return file.getvalue()


def look(ollama_api, model, *images):
    return ollama_api.chat(model, [{"role": "user", "content": "Look.", "images": images}], logprobs=True)


def test_what_an_image_shows_changes_the_reply(ollama_api):
    red, blue, red_again = (look(ollama_api, "seeing", png(colour)) for colour in ("red", "blue", "red"))
    assert red.logprobs[0].logprob == pytest.approx(red_again.logprobs[0].logprob, abs=0.002)
    assert red.logprobs[0].logprob != pytest.approx(blue.logprobs[0].logprob, abs=0.002)
    shown = ollama_api.show("seeing")
    assert "vision" in shown.capabilities


def test_every_dialect_gives_an_image_the_same_tokens(ollama_api, openai_api, anthropic_api):
    data = base64.b64encode(png("red")).decode()
    url = f"data:image/png;base64,{data}"

    def turn(image, text="text"):
        return [{"role": "user", "content": [image, {"type": text, "text": "Look."}]}]

    chat = turn({"type": "image_url", "image_url": {"url": url}})
    items = turn({"type": "input_image", "image_url": url}, "input_text")
    blocks = turn({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
    (count,) = {
        look(ollama_api, "seeing", png("red")).prompt_eval_count,
        ollama_api.generate("seeing", "Look.", images=[png("red")]).prompt_eval_count,
        openai_api.chat.completions.create(model="seeing", messages=chat).usage.prompt_tokens,
        openai_api.responses.create(model="seeing", input=items).usage.input_tokens,
        anthropic_api.messages.count_tokens(model="seeing", messages=blocks).input_tokens,
    }
    assert count >= look(ollama_api, "seeing").prompt_eval_count + 16


@pytest.mark.parametrize(
    ("model", "image"), [("smol", png("red")), ("seeing", b"no picture")], ids=["blind", "bad"]
)
def test_an_image_that_cannot_be_seen_gets_400(ollama_api, model, image):
    with pytest.raises(ollama.ResponseError) as caught:
        look(ollama_api, model, image)
    assert caught.value.status_code == 400


@pytest.mark.parametrize(
    ("model", "image"), [("smol", png("red")), ("seeing", b"no picture")], ids=["blind", "bad"]
)
@pytest.mark.parametrize("answered", [True, False])
def test_such_an_image_in_an_earlier_turn_becomes_a_placeholder(http, model, image, answered):
    sent = {"role": "user", "content": "Look.", "images": [base64.b64encode(image).decode()]}
    messages = [
        sent,
        *[{"role": "assistant", "content": "No."}] * answered,
        {"role": "user", "content": "Hi"},
    ]
    reply = http.post("/api/chat", json={"model": model, "messages": messages, "stream": False}).json()
    assert reply["done"] and "placeholder" in " ".join(reply["warnings"])
