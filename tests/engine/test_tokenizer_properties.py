import re

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.llama.tokenization.special_tokens import SpecialTokenMatcher
from moorage.sdk import Control, Plain
from tests.engine import tiny
from tests.engine.vocabularies import as_the_engine_does, tokenizer_of

scraps = st.sampled_from(
    ["<s>", "</s>", "<|user|>", "<think>", "<|", "user|>", "<", "s", ">", " ", "\n", "ab"]
)
texts = st.lists(scraps | st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=4)).map(
    "".join
)
segments = st.lists(st.builds(Plain, texts) | st.builds(Control, texts), max_size=5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    words = [("<think>", TokenType.USER_DEFINED), ("ab", TokenType.NORMAL), ("<s", TokenType.NORMAL)]
    return tiny.write_model(tmp_path_factory.mktemp("properties") / "words.gguf", words=words)


@given(text=texts)
def test_trusted_text_is_tokenized_as_the_engine_would(path, text):
    assert tokenizer_of(path).encode([Control(text)], add_special=False) == as_the_engine_does(path, text)


@given(text=texts)
def test_plain_text_yields_no_control_token(path, text):
    tokenizer = tokenizer_of(path)
    assert set(tokenizer.vocabulary.controls.values()).isdisjoint(
        tokenizer.encode([Plain(text)], add_special=False)
    )


@given(segments=segments)
def test_any_segments_decode_to_their_text(path, segments):
    tokenizer = tokenizer_of(path)
    tokens = tokenizer.encode(segments, add_special=False)
    assert tokenizer.decode(tokens) == "".join(segment.text for segment in segments)


@given(known=st.lists(st.text("ab<", min_size=1, max_size=4), min_size=1, unique=True), text=st.text("ab<c"))
def test_spellings_are_found_leftmost_and_longest_first(known, text):
    pattern = f"({'|'.join(sorted(known, key=len, reverse=True))})"
    expected = [known.index(part) if part in known else part for part in re.split(pattern, text) if part]
    assert (
        list(SpecialTokenMatcher({spelling: token for token, spelling in enumerate(known)}).split(text))
        == expected
    )
