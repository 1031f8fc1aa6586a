"""Scoring a document against a query, with a cross-encoder."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.embeddings.embedding import Inputs, Pooler
from moorage.plugins.llama.loading.session import Session
from moorage.plugins.llama.tokenization.tokenizer import LlamaTokenizer
from moorage.sdk import Control, Floats, Plain
from moorage.sdk.gguf import read_header

_TEMPLATE = "tokenizer.chat_template.rerank"
_WITH_SOFTMAX = ("qwen3", "qwen3vl")
_SLOTS = re.compile(r"(\{query\}|\{document\})")


class LlamaReranker:
    def __init__(self, session: Session, tokenizer: LlamaTokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = session.metadata.get(_TEMPLATE)
        self.gives_probabilities = session.metadata.get("general.architecture") in _WITH_SOFTMAX
        self._opening, closing = tokenizer.affixes
        separator = [token for token in (llama.llama_vocab_sep(session.vocab),) if token >= 0]
        self._closing = closing or separator
        # BERT has one separator between the two texts; RoBERTa closes the first and then opens the second.
        is_bert = llama.llama_vocab_type(session.vocab) == llama.LLAMA_VOCAB_TYPE_WPM
        doubled = llama.llama_vocab_get_add_sep(session.vocab) and not is_bert
        self._between = closing + separator if doubled else self._closing
        token_types = _TokenTypes.of(session, self._between[0]) if is_bert else None
        self._pooler = Pooler(session, width=1, rows_for=token_types.rows_for if token_types else None)
        self.max_tokens = self._pooler.max_tokens

    def pair(self, query: Sequence[int], document: Sequence[int]) -> list[int]:
        if self._template is None:
            return [*self._opening, *query, *self._between, *document, *self._closing]
        tokens = self._fill(self._template, query, document)
        # Text can take a token more in its place than alone. A document that was cut to fit must still fit.
        if len(tokens) > self.max_tokens >= len(self._fill(self._template, query, ())) + len(document):
            return self.pair(query, document[:-1])
        return tokens

    def score(self, pairs: Inputs) -> Floats:
        """The first output: a logit from most cross-encoders, a probability from a chat-shaped one."""
        return self._pooler.pool(pairs)[:, 0]

    def _fill(self, template: str, query: Sequence[int], document: Sequence[int]) -> list[int]:
        texts = {"{query}": self._tokenizer.decode(query), "{document}": self._tokenizer.decode(document)}
        segments = [Plain(texts[part]) if part in texts else Control(part) for part in _SLOTS.split(template)]
        return self._tokenizer.encode(segments, add_special=False)


class _TokenTypes:
    """BERT tells the document from the query by a second token type, which the engine leaves out.

    The engine adds the first type's vector to whatever it is given. So it is given the document's tokens with
    the difference between the two types already added, and then computes what the model was trained on.
    """

    def __init__(self, tokens: "_Table", separator: int, difference: Floats) -> None:
        self._tokens, self._separator, self._difference = tokens, separator, difference

    @classmethod
    def of(cls, session: Session, separator: int) -> "_TokenTypes | None":
        tokens, types = (_Table.find(session.weights.files, name) for name in ("token_embd", "token_types"))
        if tokens is None or types is None or len(types.data) < 2:
            return None
        query, document = types.rows([0, 1])
        return cls(tokens, separator, document - query)

    def rows_for(self, pack: Inputs) -> Floats:
        rows, start = self._tokens.rows(list(chain.from_iterable(pack))), 0
        for tokens in pack:
            rows[start + tokens.index(self._separator) + 1 : start + len(tokens)] += self._difference
            start += len(tokens)
        return rows


class _Table(NamedTuple):
    """A matrix of embeddings, mapped from the model's file."""

    data: NDArray[np.uint8]
    kind: gguf.GGMLQuantizationType

    @classmethod
    def find(cls, files: Sequence[str], name: str) -> "_Table | None":
        for path in files:
            header = read_header(path)
            for tensor in (tensor for tensor in header.tensors if tensor.name == f"{name}.weight"):
                data = np.memmap(path, np.uint8, "r", header.data_offset + tensor.offset, tensor.size_bytes)
                return cls(
                    data.reshape(math.prod(tensor.shape[1:]), -1), gguf.GGMLQuantizationType(tensor.type_id)
                )
        return None

    def rows(self, indexes: Sequence[int]) -> Floats:
        return np.array(gguf.dequantize(self.data[list(indexes)], self.kind), np.float32)
