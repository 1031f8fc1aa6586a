"""MTP heads, on tiny models whose weights are set so that a head is right only if it gets the right state.

The model counts round a cycle of tokens. Its head is blind to the last token, and predicts from the target's
hidden state alone.
"""

import numpy as np
import pytest
from msgspec import structs

from moorage.plugins.llama.generation import StepCosts, create_generator
from moorage.sdk import MoorageError
from moorage.sdk.batcher import Span
from tests.batcher.paper import Driver
from tests.batcher.tiny import WIDTH, write_assistant, write_tiny
from tests.engine.loading import cpu_engine, load, measure, model_of

FIRST = 70
SHIFT = np.roll(np.eye(WIDTH), 1, axis=0)
"""Turns the state of a token into that of the next."""
CHEAP = StepCosts(seconds={1: 1.0, 4: 1.1}, draft=0.05)


def table(like, rows):
    values = np.zeros_like(like)
    values[FIRST : FIRST + WIDTH, :WIDTH] = rows
    return values


def quieten(tensors):
    for name in tensors:
        if name.endswith(("attn_output", "ffn_down", "ssm_out", "post_ffw_norm", "post_attention_norm")):
            tensors[name] *= 0.01


def counting(tensors):
    quieten(tensors)
    tensors["token_embd"] = table(tensors["token_embd"], np.eye(WIDTH))
    tensors["output"] = table(tensors["output"], 2 * SHIFT)
    if "blk.2.nextn.eh_proj" in tensors:
        tensors["blk.2.nextn.eh_proj"] = np.hstack([np.zeros_like(SHIFT), SHIFT])


def assisting(tensors):
    quieten(tensors)
    tensors["nextn.pre_projection"] = np.pad(SHIFT, ((0, WIDTH), (WIDTH, 0)))
    tensors["nextn.post_projection"] = np.eye(WIDTH, 2 * WIDTH)
    tensors["token_embd"] = table(tensors["token_embd"], 2 * SHIFT)


def only_the_head(tensors):
    counting(tensors)
    for name in [name for name in tensors if name.startswith(("blk.0", "blk.1"))]:
        del tensors[name]


@pytest.fixture(params=["in the file", "in its own file", "assistant"])
def files(request, tmp_path):
    if request.param == "assistant":
        draft = write_assistant(tmp_path / "head.gguf", assisting)
        return write_tiny(tmp_path / "model.gguf", "gemma4", edit=counting), draft
    own = request.param == "in its own file"
    draft = write_tiny(tmp_path / "head.gguf", "mtp", edit=only_the_head) if own else None
    return write_tiny(tmp_path / "model.gguf", "mtp", edit=counting), draft


def count(start, length):
    return [FIRST + index % WIDTH for index in range(start, start + length)]


def driver_of(loaded, path):
    batcher = create_generator(loaded.session, model_of(path).settings, CHEAP)
    return Driver(batcher, loaded.tokenizer)


def test_a_head_that_gets_each_state_drafts_the_whole_reply(files):
    path, draft = files
    loaded = load(path, draft=draft, parallel=2)
    driver = driver_of(loaded, path)
    calls = [driver.start(count(start, 5), 50, options={"temperature": 0}) for start in (0, 9)]
    assert driver.drain() < 22
    assert [list(call.finished.tokens) for call in calls] == [count(5, 50), count(14, 50)]
    assert driver.batcher.speculator.accepted == driver.batcher.speculator.drafted
    loaded.close()


def test_a_prompt_of_several_batches_is_followed_beside_a_reply(files):
    path, draft = files
    loaded = load(path, draft=draft, parallel=2, batch=64)
    driver = driver_of(loaded, path)
    prompts = count(0, 5), [*range(140, 250), *range(3, 60), FIRST + 9]
    calls = [driver.start(prompt, 30, options={"temperature": 0}) for prompt in prompts]
    assert driver.drain() < 16
    assert [list(call.finished.tokens) for call in calls] == [count(5, 30), count(10, 30)]
    assert driver.batcher.speculator.accepted == driver.batcher.speculator.drafted
    loaded.close()


def test_a_logits_processor_overrules_a_head(files):
    def jump(tokens, logits):
        seen.append(tokens)
        if len(tokens) == 10:
            logits[FIRST + 40] = 1000

    path, draft = files
    loaded, seen = load(path, draft=draft), []
    driver, reply = driver_of(loaded, path), count(5, 10) + count(40, 10)
    driver.run(count(0, 5), 20, options={"temperature": 0}, logits_processors={"jump": jump})
    assert seen == [reply[:length] for length in range(20)]
    assert 0 < driver.batcher.speculator.accepted < driver.batcher.speculator.drafted
    loaded.close()


def test_a_seeded_request_gets_no_drafts_from_a_model(files):
    path, draft = files
    loaded = load(path, draft=draft)
    driver = driver_of(loaded, path)
    driver.run(count(0, 5), 30, options={"seed": 7})
    assert driver.batcher.speculator.drafted == 0
    loaded.close()


def test_the_plan_counts_the_head_as_the_load_does(files):
    path, draft = files
    loaded = load(path, draft=draft)
    planned, without = measure(path, draft=draft), measure(path, speculation=False)
    assert planned.total_bytes == pytest.approx(loaded.placement().total_bytes, rel=0.01)
    assert planned.total_bytes > without.total_bytes
    loaded.close()


def test_a_file_that_has_lost_its_head_runs_without(tmp_path):
    def headless(tensors):
        for name in [name for name in tensors if name.startswith("blk.2")]:
            del tensors[name]

    model = model_of(write_tiny(tmp_path / "model.gguf", "mtp", edit=headless))
    whole = model_of(write_tiny(tmp_path / "whole.gguf", "mtp"))
    off = structs.replace(whole, settings=structs.replace(whole.settings, speculation=False))
    assert [cpu_engine().inspect(each).has_mtp for each in (model, whole, off)] == [False, True, False]


def test_an_assistant_of_another_family_is_refused(tmp_path):
    with pytest.raises(MoorageError, match="made for another model"):
        measure(write_tiny(tmp_path / "model.gguf", "full"), draft=write_assistant(tmp_path / "head.gguf"))


def test_an_assistant_leaves_its_models_logits_as_they_are(tmp_path):
    path, rows = write_tiny(tmp_path / "model.gguf", "gemma4"), []
    for draft in (None, write_assistant(tmp_path / "head.gguf")):
        loaded = load(path, draft=draft, parallel=2)
        decoder = loaded.generator.decoder
        decoder.decode([Span(0, range(5, 60), 0)])
        rows.append(decoder.decode([Span(0, [7, 8, 9], 3), Span(1, range(9, 40), 1)]).copy())
        loaded.close()
    assert np.allclose(*rows, atol=1e-4)
