"""Run by the converter's Python, which has torch: `python make.py FOLDER SOURCE [FAMILY...]`

For each family it writes `checkpoint/`; `expected.json`, with the log-probabilities from `transformers`;
and the GGUF files that the engine's own converter, in SOURCE, makes of the checkpoint.
"""

import copy
import itertools
import json
import runpy
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from sentencepiece import sentencepiece_model_pb2
from tokenizers import pre_tokenizers

_TABLES = runpy.run_path(Path(__file__).with_name("configs.py"))
BUILT_AS, CONFIGS, SEEING, VOCABULARY = map(_TABLES.get, ("BUILT_AS", "CONFIGS", "SEEING", "VOCABULARY"))
SCRIPT = Path(__file__).parents[3] / "plugins/moorage/plugins/sources/convert/external/script.py"
PROMPT = "the quick brown fox jumps over the lazy dog and runs far away"
MARKERS = [
    *("<start_of_image>", "<end_of_image>", "<|image>", "<image|>", "<|vision_start|>", "<|vision_end|>"),
    *("[IMG_BREAK]", "[IMG_END]", "<|begin_of_image|>", "<|end_of_image|>"),
    *("<|image_start|>", "<|image_end|>"),
    *("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>", "<|img_thumbnail|>"),
    *("<|endoftext|>", "<|user|>", "<|observation|>"),
]
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", *MARKERS]
PLAIN = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def make(family, folder):
    published, checkpoint = CONFIGS[family], folder / "checkpoint"
    torch.manual_seed(0)
    model = _random_model(BUILT_AS.get(family, published))
    packed = _pack_experts(model) if family == "gpt-oss" else {}
    model.to(torch.bfloat16 if family in ("gemma3", "gpt-oss") else torch.float16).save_pretrained(checkpoint)
    tensors = _as_published(family, load_file(checkpoint / "model.safetensors"), packed)
    save_file(
        {name: value.contiguous().clone() for name, value in tensors.items()},
        checkpoint / "model.safetensors",
    )
    (checkpoint / "generation_config.json").unlink(missing_ok=True)
    _write(checkpoint / "config.json", published)
    sizes = {"size": {"shortest_edge": 4096, "longest_edge": 2**22}} if family.startswith("qwen3") else {}
    is_clip = family.startswith(("qwen2", "mi", "glm"))
    _write(
        checkpoint / "preprocessor_config.json",
        (CLIP if is_clip else PLAIN if family.startswith("gemma4") else HALVES) | sizes,
    )
    pieces, tokens = _write_tokenizer(family, checkpoint)
    exact = _random_model(BUILT_AS.get(family, published))  # the first has rounded its rotary tables
    exact.load_state_dict(model.float().state_dict())
    logits = exact(input_ids=torch.tensor([tokens]), use_cache=True).logits[0, -1]
    logits = logits[: published.get("text_config", {}).get("vocab_size_per_layer_input")]
    expected = {
        "prompt": PROMPT,
        "tokens": tokens,
        "logprobs": dict(zip(pieces, logits.log_softmax(-1).tolist(), strict=False)),
    }
    _write(folder / "expected.json", expected)


def _random_model(published):
    fields = copy.deepcopy(published)
    config = transformers.AutoConfig.for_model(**fields)
    model = getattr(transformers, fields["architectures"][0])._from_config(
        config, attn_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(-3 if name.endswith("_min") else 3)
        elif tensor.dim() > 1:
            is_table = "embed_tokens" in name or "lm_head" in name
            tensor.normal_(
                0,
                0.2
                if is_table
                else 0.7 / max(tensor[0].numel() if tensor.dim() > 3 else tensor.shape[-1], 16) ** 0.5,
            )
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.1)
        # Gemma 4's tower does not scale its scores, and would turn a rounding error into another answer.
        if "vision_tower" in name and name.endswith("q_norm.weight"):
            tensor.mul_(len(tensor) ** -0.5)
    return model.eval()


def _pack_experts(model):
    """Give the experts values that MXFP4 holds exactly, and return them as OpenAI packs them."""
    packed = {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, width, rows = tensor.shape
            codes = torch.randint(16, (experts, rows, width // 32, 32), dtype=torch.uint8)
            scales = torch.randint(121, 123, codes.shape[:-1], dtype=torch.uint8)
            values = FP4[codes.long()] * 2.0 ** (scales.float() - 127)[..., None]
            tensor.copy_(values.reshape(experts, rows, width).transpose(1, 2))
            packed[name] = {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": scales}
    return packed


def _as_published(family, tensors, packed):
    """Where the makers' files differ from what `transformers` saves today, or have more."""
    for name, parts in packed.items():
        del tensors[name]
        tensors |= {name + suffix: value for suffix, value in parts.items()}
    for old, new in RENAMED.get(family, {}).items():
        tensors = {
            name.replace(old, new, 1) if name.startswith(old) and not name.startswith(new) else name: value
            for name, value in tensors.items()
        }

    def borrow(old, new):
        for name in [name for name in tensors if name.startswith(old)]:
            tensors[name.replace(old, new)] = tensors[name].flip(-1)

    def add(shape, *names):
        tensors.update({f"mtp.{name}.weight": torch.randn(shape).half() for name in names})

    if family == "gemma3n":  # it has these even for the blocks that use an earlier block's cache
        for block, part in itertools.product(range(20, 25), ("k_proj", "v_proj", "k_norm")):
            borrow(
                f"model.language_model.layers.0.self_attn.{part}",
                f"model.language_model.layers.{block}.self_attn.{part}",
            )
    if family == "nemotron3-omni":
        tensors = {f"language_model.{name}": value for name, value in tensors.items()}
        tensors["vision_model.radio_model.model.blocks.0.attn.proj.weight"] = torch.ones(64, 64)
    if family == "qwen3-vl-moe":
        tensors |= {name: value.transpose(1, 2) for name, value in tensors.items() if ".experts." in name}
    if family.startswith("qwen3.5"):
        borrow("model.language_model.layers.3.", "mtp.layers.0.")
        add((64,), "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        add((64, 128), "fc")
    if family == "nemotron3":
        borrow("backbone.layers.2.", "mtp.layers.0.")
        borrow("backbone.layers.3.", "mtp.layers.1.")
        add((64,), "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm")
        add((64, 128), "layers.0.eh_proj")
    return tensors


RENAMED = {
    "gemma3": {"vision_tower.": "vision_tower.vision_model."},
    "gemma3n": {"model.": "model.language_model."},
    "gemma4-text": {"model.": "model.language_model."},
    "lfm2-vl": {"model.vision_tower.": "model.vision_tower.vision_model."},
}


def _write_tokenizer(family, folder):
    """Give the vocabulary, and the prompt's tokens."""
    added = [{"id": n, "content": text, "special": True} for n, text in enumerate(SPECIAL)]
    added = [
        token | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) for token in added
    ]
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": family.startswith("gemma"),
        "additional_special_tokens": MARKERS,
        **names,
    }
    _write(
        folder / "tokenizer_config.json",
        config
        | {
            "added_tokens_decoder": {
                token["id"]: {"content": token["content"], "special": True} for token in added
            }
        },
    )
    layout = {"version": "1.0", "added_tokens": added}
    if family.startswith("gemma"):
        pieces = [
            *SPECIAL,
            *(f"<0x{n:02X}>" for n in range(256)),
            *"▁abcdefghijklmnopqrstuvwxyz",
            "th",
            "the",
        ]
        layout["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    else:
        pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
        layout["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    pieces += [f"<unused{n}>" for n in range(VOCABULARY - len(pieces))]
    vocabulary = {text: n for n, text in enumerate(pieces)}
    layout["model"] = {
        "type": "BPE",
        "vocab": vocabulary,
        "merges": ["t h", "th e"],
        "byte_fallback": family.startswith("gemma"),
    }
    layout["decoder"] = {"type": "Sequence", "decoders": []}
    _write(folder / "tokenizer.json", layout)
    if family.startswith("gemma") and not family.startswith("gemma4"):
        _write_sentencepiece(folder / "tokenizer.model", pieces)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return pieces, [2] * config["add_bos_token"] + tokenizer.encode(PROMPT)


def _write_sentencepiece(path, pieces):
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    for number, text in enumerate(pieces):
        kind = (
            "UNKNOWN"
            if text == "<unk>"
            else "CONTROL"
            if number < 3
            else "BYTE"
            if text[:3] == "<0x"
            else "NORMAL"
        )
        model.pieces.add(piece=text, score=-number, type="USER_DEFINED" if text in MARKERS else kind)
    path.write_bytes(model.SerializeToString())


def _write(path, content):
    path.write_text(json.dumps(content))


def convert(family, folder, source):
    """The converter knows pre-tokenizers by their results, and so would refuse this one."""
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name, options in (("model", []), ("mmproj", ["--mmproj"])):
        sys.argv = [
            "",
            str(folder / "checkpoint"),
            "--outtype=f16",
            f"--outfile={folder / name}.gguf",
            *options,
        ]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
        if family not in SEEING:
            break


if __name__ == "__main__":
    root, source, *families = sys.argv[1:]
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    runpy.run_path(SCRIPT)["mend"](source)
    for family in families or CONFIGS:
        make(family, Path(root, family))
        if family in (*SEEING, "nemotron3", "gemma3n"):
            convert(family, Path(root, family), Path(source))
