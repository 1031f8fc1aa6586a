"""Scoring a document against a query, with a cross-encoder."""

import re
from collections.abc import Sequence
from itertools import chain

import numpy as np

from moorage.plugins.llama import abi
from moorage.plugins.llama.embedding import Inputs, Pooler
from moorage.plugins.llama.native import llama
from moorage.plugins.llama.session import Session
from moorage.plugins.llama.tokenizer import LlamaTokenizer
from moorage.sdk import Control, Floats, Plain, log
from moorage.sdk.gguf import read_header

_TEMPLATE = "tokenizer.chat_template.rerank"
_SLOTS = re.compile(r"(\{query\}|\{document\})")
_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16}


class LlamaReranker:
    def __init__(self, session: Session, tokenizer: LlamaTokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = session.metadata.get(_TEMPLATE)
        self._opening, closing = tokenizer.frame
        separator = [token for token in (llama.llama_vocab_sep(session.vocab),) if token >= 0]
        self._closing = closing or separator
        # BERT has one separator between the two texts; RoBERTa closes the first and then opens the second.
        is_bert = llama.llama_vocab_type(session.vocab) == llama.LLAMA_VOCAB_TYPE_WPM
        doubled = llama.llama_vocab_get_add_sep(session.vocab) and not is_bert
        self._between = closing + separator if doubled else self._closing
        marked = _MarkedDocuments.of(session, self._between[0]) if is_bert else None
        self._pooler = Pooler(session, width=1, rows_for=marked.rows_for if marked else None)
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


class _MarkedDocuments:
    """BERT tells the document from the query by a second token type, which the engine leaves out.

    The engine adds the first type's vector to whatever it is given. So it is given the document's tokens with
    the difference between the two types already added, and then computes what the model was trained on.
    """

    def __init__(self, session: Session, separator: int, difference: Floats) -> None:
        self._model, self._separator, self._difference = session.model, separator, difference

    @classmethod
    def of(cls, session: Session, separator: int) -> "_MarkedDocuments | None":
        types = _token_types(session.weights.files)
        if types is None or len(types) < 2:
            return None
        marked = cls(session, separator, types[1] - types[0])
        if marked._token_rows([separator]) is None:
            log.warning("token_types_unavailable", effect="scores differ from the reference implementation's")
            return None
        return marked

    def rows_for(self, pack: Inputs) -> Floats:
        rows = self._token_rows(list(chain.from_iterable(pack)))
        assert rows is not None, "`of` has tried it"
        start = 0
        for tokens in pack:
            rows[start + tokens.index(self._separator) + 1 : start + len(tokens)] += self._difference
            start += len(tokens)
        return rows

    def _token_rows(self, tokens: Sequence[int]) -> "Floats | None":
        ids = np.array(tokens, np.int32)
        rows = np.empty((len(ids), len(self._difference)), np.float32)
        return rows if abi.copy_token_rows(self._model, ids.ctypes.data, len(ids), rows.ctypes.data) else None


def _token_types(files: Sequence[str]) -> "Floats | None":
    for path in files:
        header = read_header(path)
        for tensor in header.tensors:
            if tensor.name == "token_types.weight" and tensor.type in _FLOAT_TYPES:
                count, offset = int(np.prod(tensor.shape)), header.data_offset + tensor.offset
                values = np.fromfile(path, _FLOAT_TYPES[tensor.type], count, offset=offset)
                return values.astype(np.float32).reshape(-1, tensor.shape[0])
    return None
