"""Granite 4, as the built-in importer writes it."""

import re

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from moorage.sdk.gguf import summarize
from moorage.sdk.gguf._infill import SUFFIX_TOKENS
from tests.library.samples import TEXTS
from tests.library.test_import import ask_engine


def test_it_tokenizes_as_its_makers_tokenizer_does(granite):
    reference = Tokenizer.from_file(
        hf_hub_download("ibm-granite/granite-4.0-350m", "tokenizer.json")
    ).compile()
    assert ask_engine([(granite, TEXTS)]) == [[list(reference.encode(text).ids) for text in TEXTS]]


def test_a_model_whose_tokens_can_fill_in_the_middle_says_so(granite, chat_model):
    assert summarize(granite).details.capabilities == ("completion", "tools", "insert")
    assert "insert" not in summarize(chat_model).details.capabilities


def test_the_spellings_of_those_tokens_are_the_engines(engine_source):
    source = (engine_source / "src/llama-vocab.cpp").read_text("utf-8")
    search = source.partition("find FIM_SUF token")[2].partition("find FIM_MID token")[0]
    assert set(re.findall(r't\.first == "(.*?)"', search)) == set(SUFFIX_TOKENS)
