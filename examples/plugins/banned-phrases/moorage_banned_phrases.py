"""Keeps phrases out of a reply, however the model splits them into tokens.

Add `"banned_phrases": ["Paris", "as an AI"]` to a request in any API. A phrase is matched exactly, case
included, and also inside a longer word. The model may begin a phrase, but never complete it.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

from moorage import sdk

Phrase = Annotated[str, Meta(min_length=1, max_length=100)]


class Fields(Struct, frozen=True):
    banned_phrases: Annotated[tuple[Phrase, ...], Meta(max_length=64)] = ()


manifest = sdk.Manifest(requires=">=0.3", request_fields=Fields)


class TokenIndex:
    """Finds tokens by their bytes, without a Python loop over the vocabulary."""

    def __init__(self, tokenizer):
        vocabulary = tokenizer.vocabulary
        silent = {*vocabulary.controls.values(), *vocabulary.ends}
        self.pieces = [b"" if token in silent else tokenizer.piece(token) for token in range(vocabulary.size)]
        self.sorted_tokens = sorted(range(vocabulary.size), key=self.pieces.__getitem__)
        self.joined = b"\xff".join(self.pieces)  # UTF-8 never has this byte, so no match spans two pieces
        self.offsets = list(accumulate(len(piece) + 1 for piece in self.pieces))

    def containing(self, text):
        return [bisect_right(self.offsets, hit.start()) for hit in re.finditer(re.escape(text), self.joined)]

    def starting_with(self, text):
        def start(token):
            return self.pieces[token][: len(text)]

        tokens = self.sorted_tokens
        return tokens[bisect_left(tokens, text, key=start) : bisect_right(tokens, text, key=start)]


index_of = cache(TokenIndex)


@sdk.hookimpl
def moorage_logits_processor(fields, tokenizer):
    if not fields.banned_phrases:
        return None
    import numpy as np

    index = index_of(tokenizer)
    completions = defaultdict(set)  # for each start of a phrase, the tokens that would complete it
    for phrase in map(str.encode, fields.banned_phrases):
        completions[b""].update(index.containing(phrase))
        for cut in range(1, len(phrase)):
            completions[phrase[:cut]].update(index.starting_with(phrase[cut:]))
    banned = {start: np.fromiter(tokens, np.intp) for start, tokens in completions.items() if tokens}
    reply = bytearray()

    def process(tokens, logits):
        if tokens:
            reply.extend(index.pieces[tokens[-1]])
        for start, completing in banned.items():
            if reply.endswith(start):
                logits[completing] = -np.inf

    return process
