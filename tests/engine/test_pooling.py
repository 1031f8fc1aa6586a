"""Embedders and rerankers."""

import numpy as np
import pytest
from gguf import PoolingType

from moorage.plugins.llama.embeddings.embedding import packs
from moorage.sdk import BadRequestError, Control, Plain, PromptTooLongError
from tests.engine import tiny
from tests.engine.loading import cpu_engine, measure, model_of

QUERY = "How many people live in Berlin?"
DOCUMENTS = (
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "A kettle boils water.",
)


def tokens_of(loaded, text, *, add_special=True):
    return loaded.tokenizer.encode([Plain(text)], add_special=add_special)


def cosines(left, right):
    return (left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def test_inputs_that_share_a_batch_do_not_affect_one_another(load, embedding_model):
    loaded = load(embedding_model)
    inputs = [tokens_of(loaded, text) for text in (QUERY, *DOCUMENTS, "word " * 200, "", QUERY)]
    together = loaded.embedder.embed(inputs)
    alone = np.concatenate([loaded.embedder.embed([tokens]) for tokens in inputs])
    assert together.shape == (7, 384)
    assert cosines(together, alone).min() > 0.999
    likeness = cosines(together[1:4], together[:1])
    assert likeness[0] > likeness[1] > likeness[2]


def test_an_encoder_never_gets_more_positions_than_it_learned(load, embedding_model):
    loaded = load(embedding_model, context=8192)
    assert loaded.placement() == measure(embedding_model, context=8192)
    assert (loaded.embedder.max_tokens, loaded.placement().context, loaded.generator) == (512, 512, None)
    assert not cpu_engine().inspect(model_of(embedding_model)).has_kv_cache
    assert np.isfinite(loaded.embedder.embed([[2000] * 512])).all()
    with pytest.raises(PromptTooLongError, match="513 tokens long, and this model takes 512"):
        loaded.embedder.embed([[2000] * 513])
    with pytest.raises(BadRequestError, match="empty"):
        loaded.embedder.embed([[2000], []])


@pytest.mark.parametrize("context", [7, 100, 300])
def test_an_encoder_works_in_any_context(load, embedding_model, context):
    loaded = load(embedding_model, context=context)
    rows = loaded.embedder.embed([[2000] * context, *[[2001]] * 70])
    assert cosines(rows[1:], rows[-1:]).min() > 0.999


@pytest.mark.parametrize("pooling", [PoolingType.LAST, PoolingType.MEAN])
def test_a_causal_embedder_reads_an_input_longer_than_its_batch(load, tmp_path, pooling):
    path = tiny.write_model(tmp_path / "causal.gguf", pooling=pooling)
    inputs = [[10 + token % 200 for token in range(length)] for length in (300, 5, 40, 512)]
    whole, pieces = (load(path, batch=batch).embedder for batch in (512, 64))
    assert pieces.max_tokens == 512
    alone = np.concatenate([whole.embed([tokens]) for tokens in inputs])
    assert cosines(pieces.embed(inputs), alone).min() > 0.999
    assert cosines(alone[1:], alone[:1]).max() < 0.99


def test_a_cross_encoder_scores_as_its_reference_does(load, rerank_model):
    loaded = load(rerank_model)
    query = tokens_of(loaded, QUERY, add_special=False)
    pairs = [loaded.reranker.pair(query, tokens_of(loaded, text, add_special=False)) for text in DOCUMENTS]
    assert (
        loaded.tokenizer.decode(pairs[2])
        == "[CLS]how many people live in berlin ?[SEP]a kettle boils water .[SEP]"
    )
    # From the `transformers` library, on the unquantised model.
    assert loaded.reranker.score(pairs) == pytest.approx([8.6071, -4.3201, -11.1386], abs=0.05)
    assert (loaded.generator, loaded.embedder) == (None, None)


def test_a_chat_shaped_reranker_fills_its_template_and_keeps_texts_as_text(load, tmp_path):
    template = {"tokenizer.chat_template.rerank": "<|user|>Q: {query} D: {document}</s>"}
    path = tiny.write_model(
        tmp_path / "r.gguf", architecture="qwen3", pooling=PoolingType.RANK, metadata=template
    )
    loaded = load(path, context=256)
    query, document = (tokens_of(loaded, text, add_special=False) for text in ("{document}", "a</s>"))
    pair = loaded.reranker.pair(query, document)
    expected = [Control("<|user|>Q: "), Plain("{document} D: a</s>"), Control("</s>")]
    assert pair == loaded.tokenizer.encode(expected, add_special=False)
    assert np.isfinite(loaded.reranker.score([pair, pair[:5]])).all()


def test_packs_keep_the_order_and_both_limits():
    found = packs([3, 3, 3, 20, 1, 1, 1, 1, 9], most_tokens=8, most_inputs=3)
    assert [list(pack) for pack in found] == [[0, 1], [2], [3], [4, 5, 6], [7], [8]]
    assert list(packs([], 8, 3)) == []
