"""The model's own tokenizer, over segments.

Special tokens are found here, where it is known whose text spells them. The engine sees only the rest.
"""

import ctypes
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.tokenization.run_cache import RunCache
from moorage.plugins.llama.tokenization.special_tokens import SpecialTokenMatcher
from moorage.plugins.llama.tokenization.vocabulary import read_specials
from moorage.plugins.llama.tokenization.wordpiece import WordPiece
from moorage.sdk import BadRequestError, Control, MoorageError, Plain, Vocabulary

_WHITESPACE = " \t\n\v\f\r"
_STRIPS = llama.LLAMA_TOKEN_ATTR_LSTRIP | llama.LLAMA_TOKEN_ATTR_RSTRIP


class LlamaTokenizer:
    def __init__(self, vocab: llama.llama_vocab_p, more_ends: Iterable[int] = (), splitter: str = "") -> None:
        """`splitter` is the file's `tokenizer.ggml.pre`."""
        self._vocab = vocab
        self._composes = splitter == "modern-bert"
        """Whether the makers' tokenizer joins a letter and its combining accents. The engine's never does."""
        self._kind = llama.llama_vocab_type(vocab)
        self._vocabulary, self._attributes = read_specials(vocab, more_ends)
        self._controls = SpecialTokenMatcher(self._vocabulary.controls)
        self._added = SpecialTokenMatcher(self._vocabulary.added)
        self._control_spellings = {token: spelling for spelling, token in self._vocabulary.controls.items()}
        self._pieces: dict[int, bytes] = {}
        self._runs = RunCache(self._encode_run)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """What the model expects before a whole input, and after it."""
        both = self._tokenize("", add_special=True)
        opens = self._kind == llama.LLAMA_VOCAB_TYPE_WPM or llama.llama_vocab_get_add_bos(self._vocab)
        return (both[:1], both[1:]) if opens else ([], both)

    def encode(self, segments: Sequence[Plain | Control], *, add_special: bool) -> list[int]:
        return self._encode(segments, self._encode_run, add_special=add_special)

    def encode_cached(
        self, segments: Sequence[Plain | Control], *, add_special: bool, scope: str
    ) -> list[int]:
        return self._encode(segments, partial(self._runs.encode, scope), add_special=add_special)

    def _encode(
        self,
        segments: Sequence[Plain | Control],
        encode_run: Callable[[str, bool], Sequence[int]],
        *,
        add_special: bool,
    ) -> list[int]:
        parts = list(self._parts(segments))
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            elif text := self._stripped(part, parts, index):
                tokens += encode_run(text, index == 0)
        if not add_special:
            return tokens
        opening, closing = self.affixes
        before = [] if tokens[:1] == opening else opening
        return before + tokens + ([] if tokens[-1:] == closing else closing)

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = []
        padded = self._pads_first_run
        for token in tokens:
            piece = self.piece(token)
            is_special = token in self._attributes
            pieces.append(piece.removeprefix(b" ") if padded and not is_special else piece)
            padded = is_special and self._pads_first_run and self._anchor is None
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._read_piece(token)
        return piece

    def _parts(self, segments: Iterable[Plain | Control]) -> Iterator[str | int]:
        """Tokens, and runs of text that are tokenized apart. A literal is cut after its first character.

        Control tokens are cut out first, so that no text beside one can take a part of it.
        """
        for piece in _cut_at_literals(segments):
            for is_text, group in groupby(
                self._split_controls(piece), key=lambda part: isinstance(part, str)
            ):
                parts = list(group)
                yield from self._added.split("".join(map(str, parts))) if is_text else parts

    def _split_controls(self, segments: Iterable[Plain | Control]) -> Iterator[str | int]:
        controls = self._vocabulary.controls
        for kind, group in groupby((segment for segment in segments if segment.text), key=type):
            text = "".join([segment.text for segment in group])
            if kind is not Control:
                yield text
            elif text in controls:  # as nearly always, and quicker than a search
                yield controls[text]
            else:
                yield from self._controls.split(text)

    def _stripped(self, text: str, parts: Sequence[str | int], index: int) -> str:
        """Some special tokens swallow the whitespace on one side of them."""
        before, after = parts[index - 1] if index else "", parts[index + 1] if index + 1 < len(parts) else ""
        if isinstance(before, int) and self._attributes[before] & llama.LLAMA_TOKEN_ATTR_RSTRIP:
            text = text.lstrip(_WHITESPACE)
        if isinstance(after, int) and self._attributes[after] & llama.LLAMA_TOKEN_ATTR_LSTRIP:
            text = text.rstrip(_WHITESPACE)
        return text

    def _encode_run(self, text: str, opens_input: bool) -> list[int]:
        """Tokenize text that must yield no control token."""
        text = unicodedata.normalize("NFC", text) if self._composes else text
        tokens: list[int] = []
        # The engine would match the controls that it takes for added tokens; it is never shown one whole.
        for index, part in enumerate(self._always_matched.split(text)):
            if isinstance(part, int):
                tokens += self._spelled_out(part)
            else:
                tokens += self._tokenize_text(part, opens_input=opens_input and index == 0)
        if self._forbidden.isdisjoint(tokens):
            return tokens
        # Merging can arrive at a control token too, if the vocabulary happens to hold both of its halves.
        return [safe for t in tokens for safe in (self._spelled_out(t) if t in self._forbidden else (t,))]

    def _tokenize_text(self, text: str, *, opens_input: bool) -> list[int]:
        if self._kind == llama.LLAMA_VOCAB_TYPE_WPM:
            return self._wordpiece.encode(_utf8(text).decode())
        anchor = None if opens_input else self._anchor
        if anchor is None or any(isinstance(part, int) for part in self._controls.split(text)):
            return self._tokenize(text)
        return self._tokenize(anchor + text, parse_special=True)[1:]

    @cached_property
    def _anchor(self) -> str | None:
        """For a tokenizer that pads only the start of an input: a control token to put before later runs."""
        spellings = self._control_spellings.items()
        anchor = next(
            (text for token, text in spellings if text and not self._attributes[token] & _STRIPS), None
        )
        if anchor is None or self._tokenize(anchor + "a", parse_special=True)[1:] == self._tokenize("a"):
            return None
        return anchor

    @cached_property
    def _wordpiece(self) -> WordPiece:
        """The tokenizer for BERT. Its settings are inferred from how the engine tokenizes a few letters."""
        ordinary = (token for token in range(self._vocabulary.size) if token not in self._control_spellings)
        pieces = {llama.llama_vocab_get_text(self._vocab, t).decode(errors="replace"): t for t in ordinary}
        (unknown,) = self._tokenize("\U00013000")  # a hieroglyph
        lowercase, strip_accents = (
            self._tokenize(one) == self._tokenize(other) for one, other in ("Aa", "ée")
        )
        return WordPiece(pieces, unknown, lowercase=lowercase, strip_accents=strip_accents)

    @cached_property
    def _pads_first_run(self) -> bool:
        return b"".join(map(self.piece, self._tokenize("a"))).startswith(b" ")

    @cached_property
    def _always_matched(self) -> SpecialTokenMatcher:
        controls = self._vocabulary.controls.items()
        matched = llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        return SpecialTokenMatcher(
            {text: token for text, token in controls if self._attributes[token] & matched}
        )

    @cached_property
    def _forbidden(self) -> frozenset[int]:
        """The control tokens that plain text must never yield. The unknown token is not among them."""
        if self._kind not in (llama.LLAMA_VOCAB_TYPE_SPM, llama.LLAMA_VOCAB_TYPE_BPE):
            return frozenset()
        unknown = llama.LLAMA_TOKEN_ATTR_UNKNOWN
        return frozenset(token for token in self._control_spellings if not self._attributes[token] & unknown)

    @cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        """Where two tokens spell one byte, the later wins: fallback bytes come before ordinary characters."""
        ordinary = (token for token in range(self._vocabulary.size) if token not in self._control_spellings)
        return {piece: token for token in ordinary if len(piece := self._read_piece(token)) == 1}

    def _spelled_out(self, control: int) -> list[int]:
        singles = (bytes([byte]) for byte in self._control_spellings[control].encode())
        return [self._byte_tokens[single] for single in singles if single in self._byte_tokens]

    def _tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        self._require_vocabulary()
        data = _utf8(text)
        room = len(data) + 8
        while True:
            tokens = (llama.llama_token * room)()
            count = llama.llama_tokenize(
                self._vocab, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def _read_piece(self, token: int) -> bytes:
        self._require_vocabulary()
        if not 0 <= token < self._vocabulary.size:  # The engine would abort.
            raise BadRequestError(
                f"{token} is not a token of this model.", f"Use ids from 0 to {self._vocabulary.size - 1}."
            )
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
            if length >= 0:
                return buffer.raw[:length]
            room = -length

    def _require_vocabulary(self) -> None:
        if self._kind == llama.LLAMA_VOCAB_TYPE_NONE:
            raise MoorageError("This model's file holds no tokenizer.", "Get it from a current converter.")


def _cut_at_literals(segments: Iterable[Plain | Control]) -> Iterator[list[Plain | Control]]:
    piece: list[Plain | Control] = []
    for segment in segments:
        if isinstance(segment, Plain) and segment.literal:
            yield [*piece, Plain(segment.text[:1])]
            piece, segment = [], Plain(segment.text[1:])
        piece.append(segment)
    yield piece


def _utf8(text: str) -> bytes:
    """The engine aborts on bytes that are not UTF-8, so a lone surrogate becomes U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
