"""From tokenizer.json to the engine's tokenizer. One that the engine would run differently is refused."""

import re
from collections.abc import Iterator
from enum import IntEnum

from moorage.plugins.sources.convert.architectures import Metadata, UnsupportedError
from moorage.plugins.sources.convert.checkpoint import Checkpoint
from moorage.plugins.sources.convert.tokenizer_files import (
    Spelt,
    Step,
    Template,
    Tokenizer,
    TokenizerConfig,
    end_tokens,
)

_SPACE = "\u2581"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_GAPS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_ENDINGS + r"\p{N}{1,3}" + _GAPS, "bytes"): "llama-bpe",
    (_ENDINGS + r"\p{N}" + _GAPS, "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
}
"""The engine's name for each way of splitting text before the merges."""


class _Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def describe_vocabulary(checkpoint: Checkpoint, size: int) -> Metadata:
    """The tokenizer's keys, for a model with `size` embeddings."""
    tokenizer = checkpoint.decode("tokenizer.json", Tokenizer)
    model = tokenizer.model
    scored = model.vocab if isinstance(model.vocab, list) else []
    listed = model.vocab if isinstance(model.vocab, dict) else {t: n for n, (t, _) in enumerate(scored)}
    ids = listed | {added.content: added.id for added in tokenizer.added_tokens}
    if not ids or not all(
        0 <= index < size for index in (*ids.values(), *(a.id for a in tokenizer.added_tokens))
    ):
        raise checkpoint.damaged("tokenizer.json", f"its tokens do not fit the model's {size:,} embeddings")
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [_Kind.UNUSED] * size
    for token, index in ids.items():
        tokens[index], kinds[index] = token, _Kind.NORMAL
    for added in tokenizer.added_tokens:
        # Some models leave their markers unflagged, and a user could then type one.
        is_control = added.special or re.fullmatch(r"<\|.+\|>|<\uff5c.+\uff5c>", added.content)
        kinds[added.id] = _Kind.CONTROL if is_control else _Kind.USER_DEFINED

    is_word_piece = model.type == "WordPiece" or model.continuing_subword_prefix == "##"
    family = _word_piece if is_word_piece else _sentence_piece if model.byte_fallback else _byte_pairs
    keys = {"tokens": tokens} | _special_ids(checkpoint, tokenizer, ids)
    keys |= (
        _unigram(checkpoint, tokenizer, scored, kinds)
        if scored
        else family(checkpoint, tokenizer, tokens, kinds)
    )
    keys["token_type"] = [int(kind) for kind in kinds]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(checkpoint)


def _byte_pairs(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    splitter = _SPLITTERS.get(tuple(map(_split_name, _steps(tokenizer.pre_tokenizer))))
    if splitter == "gpt-2" and [step.type for step in _steps(tokenizer.normalizer)] == ["NFC"]:
        splitter = "modern-bert"  # the same splits; Moorage's tokenizer composes the accents first
    elif splitter is None or _steps(tokenizer.normalizer):
        raise _unknown_preparation(checkpoint)
    if splitter == "llama-bpe" and not tokenizer.model.ignore_merges:
        splitter = "dbrx"  # the same splits, but a word that is itself a token is still built by the merges
    if not tokenizer.model.merges:
        raise checkpoint.damaged("tokenizer.json", "it has no merges")
    return {"model": "gpt2", "pre": splitter, "merges": [" ".join(pair) for pair in _merges(tokenizer)]}


def _sentence_piece(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    """The engine merges the pair whose result scores highest, so the order of the merges becomes scores."""
    steps = [*_steps(tokenizer.normalizer), *_steps(tokenizer.pre_tokenizer)]
    if any(step.type not in ("Prepend", "Replace", "Metaspace") for step in steps):
        raise _unknown_preparation(checkpoint)
    ranks: dict[str, int] = {}
    for pair in _merges(tokenizer):
        ranks.setdefault("".join(pair), len(ranks))
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            kinds[index] = _Kind.BYTE
        elif token == tokenizer.model.unk_token:
            kinds[index] = _Kind.UNKNOWN
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(ranks))) for token in tokens],
        "add_space_prefix": any(map(_adds_space, steps)),
    }


def _unigram(
    checkpoint: Checkpoint, tokenizer: Tokenizer, scored: list[tuple[str, float]], kinds: list[_Kind]
) -> Metadata:
    """XLM-R's kind: a table normalises the characters, and then one space opens each word."""
    steps = [*_steps(tokenizer.normalizer), *_steps(tokenizer.pre_tokenizer)]
    table = steps.pop(0).precompiled_charsmap if steps and steps[0].type == "Precompiled" else None
    match steps:
        case [
            Step(type="WhitespaceSplit") | Step(type="Replace", pattern={"Regex": " {2,}"}, content=" "),
            Step(type="Metaspace") as last,
        ] if _adds_space(last) and not tokenizer.model.byte_fallback:
            unknown = tokenizer.model.unk_id
        case _:
            raise _unknown_preparation(checkpoint)
    if unknown is None or not 0 <= unknown < len(scored):
        raise checkpoint.damaged("tokenizer.json", "it has no token for unknown text")
    kinds[unknown] = _Kind.UNKNOWN
    return {
        "model": "t5",
        "scores": [score for _, score in scored] + [0.0] * (len(kinds) - len(scored)),
        "unknown_token_id": unknown,
        "add_sep_token": True,  # a pair of texts has two separators
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        **({"precompiled_charsmap": table} if table else {}),
    }


def _word_piece(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    """The engine marks the pieces that begin a word, where BERT marks those that do not."""
    normalizer = tokenizer.normalizer
    if normalizer is None or normalizer.type != "BertNormalizer":
        raise _unknown_preparation(checkpoint)
    lowercase, strip = normalizer.lowercase, normalizer.strip_accents
    return {
        "model": "bert",
        "tokens": [
            token if kind is not _Kind.NORMAL else token[2:] if token.startswith("##") else _SPACE + token
            for token, kind in zip(tokens, kinds, strict=True)
        ],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip is None else strip,
    }


def _special_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, ids: dict[str, int]) -> Metadata:
    config = checkpoint.decode("tokenizer_config.json", TokenizerConfig, TokenizerConfig())
    before, after = _frame(checkpoint, tokenizer)
    tokens = {
        "bos": before or config.bos_token,
        "eos": after or config.eos_token,
        "seperator": after,  # the format's own spelling
        "unknown": tokenizer.model.unk_token or config.unk_token,
        "padding": config.pad_token,
        "mask": config.mask_token,
    }
    spelt = {key: token.content if isinstance(token, Spelt) else token for key, token in tokens.items()}
    found = {key: ids[text] for key, text in spelt.items() if text is not None and text in ids}
    ends = [index for index in end_tokens(checkpoint) if index in ids.values()]
    for index in ends:
        if found.setdefault("eos", index) != index:
            found["eot"] = index
    keys: Metadata = {f"{key}_token_id": index for key, index in found.items()}
    keys |= {"eos_token_ids": ends} if len(ends) > 1 else {}
    return keys | {"add_bos_token": before is not None, "add_eos_token": after is not None}


def _frame(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[str | None, str | None]:
    """The tokens that the tokenizer puts before and after a text."""
    for step in _steps(tokenizer.post_processor):
        if step.cls and step.sep:
            return step.cls[0], step.sep[0]
        match [place.special_token.id if place.special_token else None for place in step.single]:
            case [] | [None]:
                continue
            case [None, after]:
                return None, after
            case [before, None]:
                return before, None
            case [before, None, after]:
                return before, after
        raise UnsupportedError.about(checkpoint, "its tokenizer adds more than one token at an end")
    return None, None


def _templates(checkpoint: Checkpoint) -> Metadata:
    if "chat_template.jinja" in checkpoint.files:
        return {"tokenizer.chat_template": checkpoint.read("chat_template.jinja").decode(errors="replace")}
    given = checkpoint.decode("tokenizer_config.json", TokenizerConfig, TokenizerConfig()).chat_template or []
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    entries = [Template("default", given)] if isinstance(given, str) else given
    return {keys[entry.name]: entry.template for entry in entries if entry.name in keys}


def _merges(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    for merge in tokenizer.model.merges:
        yield merge.partition(" ")[::2] if isinstance(merge, str) else merge


def _steps(step: Step | None) -> list[Step]:
    """A stage, with its sequences flattened."""
    if step is None or step.type != "Sequence":
        return [step] if step else []
    return [
        leaf for part in (*step.normalizers, *step.pretokenizers, *step.processors) for leaf in _steps(part)
    ]


def _split_name(step: Step) -> str:
    match step:
        case Step(type="ByteLevel", add_prefix_space=False):
            return "words" if step.use_regex else "bytes"
        case Step(type="Digits", individual_digits=True):
            return "digits"
        case (
            Step(type="Split", pattern={"Regex": pattern}, behavior="Isolated")
            | Step(type="Split", pattern={"Regex": pattern}, behavior="Removed", invert=True)
        ):
            return pattern
    return "unknown"


def _adds_space(step: Step) -> bool:
    return step.type == "Prepend" or (
        step.type == "Metaspace" and step.add_prefix_space and step.prepend_scheme != "never"
    )


def _unknown_preparation(checkpoint: Checkpoint) -> UnsupportedError:
    return UnsupportedError.about(checkpoint, "its tokenizer prepares text in a way that is not known here")
