"""What the engine knows of a model's special tokens."""

from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

from moorage.plugins.llama.bindings.native import llama
from moorage.sdk import Vocabulary
from moorage.sdk.gguf import read_header

_HIDDEN = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _HIDDEN | llama.LLAMA_TOKEN_ATTR_USER_DEFINED

_RECLASSIFIED = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"})
"""Control tokens that the engine reclassifies so as to print them. A user's text must still not yield one."""


class Specials(NamedTuple):
    vocabulary: Vocabulary
    attributes: dict[int, int]
    """The engine's `llama_token_attr` for each control token and added token."""


def listed_ends(path: str) -> list[int]:
    """A file may list any number of tokens that end a reply. The engine itself reads only three."""
    listed = read_header(path).metadata.get("tokenizer.ggml.eos_token_ids")
    return [token for token in listed if type(token) is int] if isinstance(listed, tuple) else []


def read_specials(vocab: llama.llama_vocab_p, more_ends: Iterable[int]) -> Specials:
    size = llama.llama_vocab_n_tokens(vocab)
    # Without a vocabulary, the engine aborts on any question about a token.
    if llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
        return Specials(Vocabulary(size=size), {})

    def spell(token: int) -> str:
        return llama.llama_vocab_get_text(vocab, token).decode(errors="replace") if token >= 0 else ""

    every = enumerate(map(llama.llama_vocab_get_attr, repeat(vocab), range(size)))
    attributes = {token: attribute for token, attribute in every if attribute & _SPECIAL}
    bos, eos, eot = (
        get(vocab) for get in (llama.llama_vocab_bos, llama.llama_vocab_eos, llama.llama_vocab_eot)
    )
    ends = frozenset(token for token in (*attributes, eos, eot) if llama.llama_vocab_is_eog(vocab, token))
    ends |= {token for token in more_ends if 0 <= token < size}
    controls: dict[str, int] = {}
    added: dict[str, int] = {}
    for token, attribute in attributes.items():
        spelling = spell(token)
        is_control = attribute & _HIDDEN or token in ends or spelling in _RECLASSIFIED
        (controls if is_control else added)[spelling] = token
    prefix, suffix, middle = (
        spell(get(vocab))
        for get in (llama.llama_vocab_fim_pre, llama.llama_vocab_fim_suf, llama.llama_vocab_fim_mid)
    )
    vocabulary = Vocabulary(
        size=size,
        controls=controls,
        added=added,
        ends=ends,
        bos=spell(bos),
        eos=spell(eos),
        infill=(prefix, suffix, middle) if prefix and suffix and middle else None,
        repository=spell(llama.llama_vocab_fim_rep(vocab)),
        file_separator=spell(llama.llama_vocab_fim_sep(vocab)),
    )
    return Specials(vocabulary, attributes)
