"""Tokenizers without weights, and the engine's own tokenizing to hold them against."""

import os
from functools import cache

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.tokenization.tokenizer import LlamaTokenizer


@cache
def vocab_of(path):
    params = llama.llama_model_default_params()
    params.vocab_only = True
    with engine_log.capture(echo=False):
        return llama.llama_model_get_vocab(llama.llama_model_load_from_file(os.fsencode(path), params))


@cache
def tokenizer_of(path):
    return LlamaTokenizer(vocab_of(path))


def as_the_engine_does(path, text, *, add_special=False):
    data = text.encode()
    tokens = (llama.llama_token * (3 * len(data) + 8))()
    count = llama.llama_tokenize(vocab_of(path), data, len(data), tokens, len(tokens), add_special, True)
    return tokens[:count]
