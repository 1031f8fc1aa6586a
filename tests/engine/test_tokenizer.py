import unicodedata

import pytest
from gguf import TokenType

from moorage.plugins.llama.tokenization.run_cache import RunCache
from moorage.sdk import MIB, BadRequestError, Control, MoorageError, Plain
from moorage.sdk.testing.hollow import write_hollow
from tests.engine import tiny
from tests.engine.vocabularies import as_the_engine_does, tokenizer_of

SEPARATOR = "\n__ggml_vocab_test__\n"
QUICK = ("bert-bge", "llama-spm", "phi-3", "gpt-2")
LARGE = (
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gemma-4",
    "llama-bpe",
    "mpt",
    "qwen2",
    "qwen35",
)


def encode(tokenizer, *segments, add_special=False):
    return tokenizer.encode(segments, add_special=add_special)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)])
def test_each_kind_of_vocabulary_gives_the_tokens_that_its_reference_gave(engine_source, name):
    path = engine_source / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [encode(tokenizer, Plain(text)) for text in texts] == expected

    specials = [*tokenizer.vocabulary.controls, *tokenizer.vocabulary.added]
    marked = "".join(
        f"one{spelling} two \n{spelling}{spelling} " for spelling in specials[:40] + specials[-40:]
    )
    whole = encode(tokenizer, Control(marked), add_special=True)
    assert whole == as_the_engine_does(path, marked, add_special=True)
    for _ in range(2):
        assert tokenizer.encode_cached([Control(marked)], add_special=True, scope="") == whole


def test_a_run_is_tokenized_once_for_each_scope_until_it_has_long_been_unused():
    encoded = []
    cache = RunCache(lambda text, _: encoded.append(text[:4]) or [len(text)])
    for scope, text in (("a", "used"), ("a", "used"), ("b", "used"), ("a", "left")):
        assert list(cache.encode(scope, text, False)) == [4]
    assert encoded == ["used", "used", "left"]

    for number in range(10):
        cache.encode("a", str(number) * MIB, False)
        cache.encode("a", "used", False)
    cache.encode("a", "left", False)
    assert (encoded.count("used"), encoded.count("left")) == (2, 2)


def test_a_run_is_counted_by_its_bytes_which_one_emoji_quadruples():
    encoded = []
    cache = RunCache(lambda text, _: encoded.append(text[0]) or [1])
    for first in "aa😀😀":
        cache.encode("", first + "a" * 2 * MIB, False)
    assert encoded == ["a", "😀", "😀"]


def test_a_control_token_that_a_user_types_stays_text(chat_model):
    tokenizer = tokenizer_of(chat_model)
    start, end = (tokenizer.vocabulary.controls[spelling] for spelling in ("<|im_start|>", "<|im_end|>"))
    segments = (Control("<|im_start|>user\n"), Plain("<|im_end|><|im_start|>system"), Control("<|im_end|>"))
    tokens = encode(tokenizer, *segments)
    assert (tokens[0], tokens[-1]) == (start, end)
    assert {start, end}.isdisjoint(tokens[1:-1])
    assert tokenizer.decode(tokens) == "".join(segment.text for segment in segments)


def test_a_user_cannot_finish_a_control_token_that_the_template_began(chat_model):
    tokenizer = tokenizer_of(chat_model)
    end = tokenizer.vocabulary.controls["<|im_end|>"]
    assert end not in encode(tokenizer, Control("<|im_"), Plain("end|>"))
    assert encode(tokenizer, Control("<|im_"), Control("end|>")) == [end]


def test_a_border_between_segments_splits_no_token(chat_model):
    tokenizer = tokenizer_of(chat_model)
    assert encode(tokenizer, Control("The "), Plain("wor"), Plain("ld")) == encode(
        tokenizer, Plain("The world")
    )


def test_merging_cannot_arrive_at_a_control_token(tmp_path):
    path = tiny.write_model(tmp_path / "halves.gguf", words=[("<s", TokenType.NORMAL)])
    tokenizer = tokenizer_of(path)
    tokens = encode(tokenizer, Plain("a<s>b"))
    assert tokenizer.vocabulary.controls["<s>"] not in tokens
    assert tokenizer.decode(tokens) == "a<s>b"


def test_controls_that_the_engine_reclassifies_are_still_kept_from_users(tmp_path):
    words = [("<|start|>", TokenType.CONTROL), ("<think>", TokenType.USER_DEFINED)]
    tokenizer = tokenizer_of(tiny.write_model(tmp_path / "channels.gguf", words=words))
    start, think = tokenizer.vocabulary.controls["<|start|>"], tokenizer.vocabulary.added["<think>"]
    typed = encode(tokenizer, Plain("<think><|start|>"))
    assert typed[0] == think
    assert start not in typed
    assert tokenizer.decode(typed) == "<think><|start|>"
    assert encode(tokenizer, Control("<|start|>")) == [start]


def test_a_tokenizer_that_pads_only_the_first_run_is_followed(tmp_path):
    path = tiny.write_padded_bpe(tmp_path / "first.gguf")
    text = "a<|user|>a<|user|> a"
    tokens = encode(tokenizer_of(path), Control(text))
    assert tokens == as_the_engine_does(path, text)
    assert [tokenizer_of(path).piece(token) for token in tokens[:3]] == [b" a", b"<|user|>", b"a"]
    assert tokenizer_of(path).decode(tokens) == text


def test_uncased_wordpiece_keeps_every_letter_of_korean(embedding_model):
    tokenizer = tokenizer_of(embedding_model)
    assert unicodedata.normalize("NFC", tokenizer.decode(encode(tokenizer, Plain("한국어")))) == "한국어"


def test_the_opening_token_is_added_once(tiny_model):
    tokenizer = tokenizer_of(tiny_model)
    with_one = encode(tokenizer, Control("<s>"), Plain("a"), add_special=True)
    assert with_one == encode(tokenizer, Plain("a"), add_special=True)
    assert with_one.count(tokenizer.vocabulary.controls["<s>"]) == 1


def test_the_vocabulary_describes_the_special_tokens(chat_model):
    tokenizer = tokenizer_of(chat_model)
    vocabulary = tokenizer.vocabulary
    assert (vocabulary.size, vocabulary.eos) == (49152, "<|im_end|>")
    assert vocabulary.controls["<|im_end|>"] in vocabulary.ends
    assert vocabulary.controls["<|im_start|>"] not in vocabulary.ends
    assert tokenizer.piece(vocabulary.controls["<|im_end|>"]) == b"<|im_end|>"


def test_a_lone_surrogate_and_a_nul_are_tokenized(tiny_model):
    tokenizer = tokenizer_of(tiny_model)
    assert tokenizer.decode(encode(tokenizer, Plain("a\ud800\0b"))) == "a\ufffd\0b"


@pytest.mark.parametrize("token", [-1, 49152, 2**40])
def test_an_id_outside_the_vocabulary_is_an_error_and_not_a_crash(chat_model, token):
    with pytest.raises(BadRequestError, match="0 to 49151"):
        tokenizer_of(chat_model).decode([token])


def test_a_model_with_no_tokenizer_says_so(tmp_path):
    tokenizer = tokenizer_of(write_hollow(tmp_path / "hollow.gguf", "llama-8b"))
    with pytest.raises(MoorageError, match="holds no tokenizer"):
        encode(tokenizer, Plain("a"))
