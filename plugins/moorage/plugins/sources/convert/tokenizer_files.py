"""The parts of tokenizer.json and its companions that an import reads."""

from msgspec import Struct

from moorage.plugins.sources.convert.checkpoint import Checkpoint


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Model(Struct):
    type: str = ""
    vocab: dict[str, int] | list[tuple[str, float]] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None
    unk_id: int | None = None
    continuing_subword_prefix: str | None = None


class _Named(Struct):
    id: str


class _Place(Struct, rename="pascal"):
    special_token: _Named | None = None


class Step(Struct):
    """A stage of the tokenizer's pipeline. Its type decides which of the fields mean anything."""

    type: str
    normalizers: list["Step"] = []
    pretokenizers: list["Step"] = []
    processors: list["Step"] = []
    add_prefix_space: bool = True
    prepend_scheme: str = "always"
    use_regex: bool = True
    individual_digits: bool = False
    pattern: dict[str, str] = {}
    behavior: str = ""
    lowercase: bool = True
    strip_accents: bool | None = None
    single: list[_Place] = []
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None
    invert: bool = False
    precompiled_charsmap: bytes | None = None
    content: str = ""


class Tokenizer(Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class Spelt(Struct):
    content: str


class Template(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    """tokenizer_config.json."""

    bos_token: str | Spelt | None = None
    eos_token: str | Spelt | None = None
    unk_token: str | Spelt | None = None
    pad_token: str | Spelt | None = None
    mask_token: str | Spelt | None = None
    chat_template: str | list[Template] | None = None


class Stops(Struct):
    eos_token_id: int | list[int] | None = None


def end_tokens(checkpoint: Checkpoint) -> list[int]:
    """Every token that the checkpoint's settings say ends a reply."""
    stated = (
        checkpoint.decode(file, Stops, Stops()).eos_token_id
        for file in ("generation_config.json", "config.json")
    )
    return list(dict.fromkeys(t for ids in stated for t in ([ids] if isinstance(ids, int) else ids or ())))
