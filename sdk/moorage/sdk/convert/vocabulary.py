"""From tokenizer.json to the engine's tokenizer. One that the engine would run differently is refused."""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from msgspec import Struct

from moorage.sdk.convert.architectures import Metadata, UnsupportedError
from moorage.sdk.convert.checkpoint import Checkpoint

_Step = dict[str, Any]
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


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Model(Struct):
    type: str = ""
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None


class _Tokenizer(Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


def describe_vocabulary(checkpoint: Checkpoint, size: int) -> Metadata:
    """The tokenizer's keys, for a model with `size` embeddings."""
    tokenizer = checkpoint.decode("tokenizer.json", _Tokenizer)
    model = tokenizer.model
    if not isinstance(model.vocab, dict):
        raise UnsupportedError.about(checkpoint, "its tokenizer is a Unigram model")
    ids = model.vocab | {added.content: added.id for added in tokenizer.added_tokens}
    if not ids or not 0 <= min(ids.values()) <= max(ids.values()) < size:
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
    keys |= family(checkpoint, tokenizer, tokens, kinds)
    keys["token_type"] = [int(kind) for kind in kinds]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(checkpoint)


def _byte_pairs(
    checkpoint: Checkpoint, tokenizer: _Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    splitter = _SPLITTERS.get(tuple(map(_split_name, _steps(tokenizer.pre_tokenizer))))
    normalizers = [step.get("type") for step in _steps(tokenizer.normalizer)]
    if splitter is None or normalizers:
        raise UnsupportedError.about(
            checkpoint, "its tokenizer prepares text in a way that is not known here"
        )
    return {"model": "gpt2", "pre": splitter, "merges": [" ".join(pair) for pair in _merges(tokenizer)]}


def _sentence_piece(
    checkpoint: Checkpoint, tokenizer: _Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    """The engine merges the pair whose result scores highest, so the order of the merges becomes scores."""
    steps = [*_steps(tokenizer.normalizer), *_steps(tokenizer.pre_tokenizer)]
    if any(step.get("type") not in ("Prepend", "Replace", "Metaspace") for step in steps):
        raise UnsupportedError.about(
            checkpoint, "its tokenizer prepares text in a way that is not known here"
        )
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


def _word_piece(
    checkpoint: Checkpoint, tokenizer: _Tokenizer, tokens: list[str], kinds: list[_Kind]
) -> Metadata:
    """The engine marks the pieces that begin a word, where BERT marks those that do not."""
    normalizer = tokenizer.normalizer or {}
    if normalizer.get("type") != "BertNormalizer":
        raise UnsupportedError.about(
            checkpoint, "its tokenizer prepares text in a way that is not known here"
        )
    lowercase, strip = bool(normalizer.get("lowercase", True)), normalizer.get("strip_accents")
    return {
        "model": "bert",
        "tokens": [
            token if kind is not _Kind.NORMAL else token[2:] if token.startswith("##") else _SPACE + token
            for token, kind in zip(tokens, kinds, strict=True)
        ],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }


def _special_ids(checkpoint: Checkpoint, tokenizer: _Tokenizer, ids: dict[str, int]) -> Metadata:
    config = checkpoint.decode("tokenizer_config.json", dict[str, Any], {})
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
    named = {key: config.get(f"{name}_token") for name, key in names.items()}
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    before, after = _frame(checkpoint, tokenizer)
    tokens |= {"bos": before} if before else {}
    tokens |= {"eos": after, "seperator": after} if after else {}  # the format's own spelling
    tokens |= {"unknown": tokenizer.model.unk_token} if tokenizer.model.unk_token else {}
    found = {key: ids[token] for key, token in tokens.items() if isinstance(token, str) and token in ids}

    for file in ("generation_config.json", "config.json"):
        listed = checkpoint.decode(file, dict[str, Any], {}).get("eos_token_id")
        for index in listed if isinstance(listed, list) else [listed]:
            if isinstance(index, int) and index in ids.values() and found.setdefault("eos", index) != index:
                found["eot"] = index
    keys: Metadata = {f"{key}_token_id": index for key, index in found.items()}
    return keys | {"add_bos_token": before is not None, "add_eos_token": after is not None}


def _frame(checkpoint: Checkpoint, tokenizer: _Tokenizer) -> tuple[str | None, str | None]:
    """The tokens that the tokenizer puts before and after a text."""
    for step in _steps(tokenizer.post_processor):
        match step:
            case {"type": "BertProcessing", "cls": [str(before), _], "sep": [str(after), _]}:
                return before, after
            case {"type": "TemplateProcessing", "single": list(parts)}:
                match [part.get("SpecialToken", {}).get("id") for part in parts]:
                    case [None]:
                        return None, None
                    case [None, str(after)]:
                        return None, after
                    case [str(before), None]:
                        return before, None
                    case [str(before), None, str(after)]:
                        return before, after
                raise UnsupportedError.about(checkpoint, "its tokenizer adds more than one token at an end")
    return None, None


def _templates(checkpoint: Checkpoint) -> Metadata:
    if "chat_template.jinja" in checkpoint.files:
        return {"tokenizer.chat_template": checkpoint.read("chat_template.jinja").decode(errors="replace")}
    given = checkpoint.decode("tokenizer_config.json", dict[str, Any], {}).get("chat_template")
    if not isinstance(given, list):
        return {"tokenizer.chat_template": given} if given and isinstance(given, str) else {}
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {keys[entry["name"]]: str(entry["template"]) for entry in given if entry.get("name") in keys}


def _merges(tokenizer: _Tokenizer) -> Iterator[tuple[str, str]]:
    for merge in tokenizer.model.merges:
        yield merge.partition(" ")[::2] if isinstance(merge, str) else merge


def _steps(step: _Step | None) -> list[_Step]:
    """A stage of the tokenizer's pipeline, with its sequences flattened."""
    if step is None or step.get("type") != "Sequence":
        return [step] if step else []
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [leaf for part in inner for leaf in _steps(part)]


def _split_name(step: _Step) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
    return "unknown"


def _adds_space(step: _Step) -> bool:
    if step["type"] == "Metaspace":
        return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
    return bool(step["type"] == "Prepend")
