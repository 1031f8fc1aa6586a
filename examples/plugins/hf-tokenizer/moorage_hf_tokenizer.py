"""Tokenizes with a model's original `tokenizer.json`, for a GGUF whose converted vocabulary is in doubt.

    [plugins.hf-tokenizer.files]
    coder = "/models/coder/tokenizer.json"

It serves byte-level BPE vocabularies, as most recent models have.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from moorage import sdk

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""Byte-level BPE spells each byte as a visible character."""


class Settings(sdk.Settings, frozen=True, kw_only=True):
    files: dict[str, sdk.FilePath] = {}  # noqa: RUF012 - msgspec copies it
    """By the model's name. Its `tokenizer_config.json` must lie beside it."""


manifest = sdk.Manifest(requires=">=0.1", settings=Settings)


@sdk.hookimpl
def moorage_load_tokenizer(config: sdk.Config, model: sdk.Model) -> sdk.Tokenizer | None:
    path = config.plugin_settings("hf-tokenizer", Settings).files.get(model.name)
    return Tokenizer(path) if path else None


class Tokenizer:
    def __init__(self, path: str) -> None:
        import json
        from pathlib import Path

        import tokenizers

        self._inner = tokenizers.Tokenizer.from_file(path).compile()
        self._encode_text = partial(self._inner.encode, add_special_tokens=False, encode_special_tokens=True)
        named = json.loads(Path(path).with_name("tokenizer_config.json").read_text(encoding="utf-8"))
        added = self._inner.get_added_tokens_decoder()
        controls = {token.content: number for number, token in added.items() if token.special}
        self._spellings = {number: token.content.encode() for number, token in added.items()}
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(controls, key=len, reverse=True)))})")
        self._opening = self._inner.encode("").ids
        self.vocabulary = sdk.Vocabulary(
            size=self._inner.get_vocab_size(),
            controls=controls,
            added={token.content: number for number, token in added.items() if not token.special},
            ends=frozenset({controls[named["eos_token"]]}),
            bos=named.get("bos_token") or "",
            eos=named["eos_token"],
        )

    def encode(self, segments: Sequence[sdk.Plain | sdk.Control], *, add_special: bool) -> list[int]:
        tokens: list[int] = []
        for run in self._runs(segments):
            tokens += [run] if isinstance(run, int) else self._encode_text(run).ids
        opened = tokens[: len(self._opening)] == self._opening
        return self._opening + tokens if add_special and not opened else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return self._spellings.get(token) or bytes(_BYTE_OF[c] for c in self._inner.id_to_token(token) or "")

    def _runs(self, segments: Sequence[sdk.Plain | sdk.Control]) -> Iterator[int | str]:
        """Control tokens, and the text between them, joined across segments."""
        text = ""
        for segment in segments:
            if isinstance(segment, sdk.Plain) and segment.literal:  # cut in two, it spells no token
                yield text + segment.text[:1]
                text = segment.text[1:]
                continue
            parts = self._control.split(segment.text) if isinstance(segment, sdk.Control) else [segment.text]
            for before, control in zip(parts[::2], parts[1::2], strict=False):
                yield from (text + before, self.vocabulary.controls[control])
                text = ""
            text += parts[-1]
        yield text
