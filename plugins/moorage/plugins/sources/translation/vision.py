"""What makes a projector of a family's vision tower. Each function starts from the whole source file."""

import math
from collections.abc import Mapping
from typing import Any

from moorage.plugins.sources.translation.editor import Editor
from moorage.plugins.sources.translation.tensors import joined

_HALVES = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_KEPT = (
    *("block_count", "embedding_length", "feed_forward_length", "image_size", "patch_size", "image_mean"),
    *("image_std", "attention.head_count", "attention.layer_norm_epsilon", "spatial_merge_size"),
    *("projector.scale_factor", "window_size"),
)
_BLOCKS = {
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.(attn_output|self_attn\.out_proj)\.": ".attn_out.",
    r"(blk\.\d+)\.mlp\.(linear_)?fc1": r"\1.ffn_up",
    r"(blk\.\d+)\.mlp\.(linear_)?fc2": r"\1.ffn_down",
    r"^v\.patch_(embedding|embed|conv|embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
}


def gemma3(tower: Editor) -> None:
    names = {r"^v\.position_embedding": "v.position_embd", "post_layernorm": "post_ln", r"^mm\.mm_": "mm."}
    _finish(tower, "gemma3", "gelu", names, _HALVES)


def gemma4(tower: Editor) -> None:
    tower.take(r"^(mm\.a\.|v\.clamp_data)")
    plain = {"image_size": 224, "image_mean": (0.0, 0.0, 0.0), "image_std": (1.0, 1.0, 1.0)}
    _finish(tower, "gemma4v", None, {}, plain)


def qwen25_vl(tower: Editor) -> None:
    full_attention = tower.get("vision.fullatt_block_indexes") or (7,)
    names = {r"^v\.merger\.ln_q": "v.post_ln", r"^v\.merger\.mlp": "mm"}
    keys = {"image_size": 560, "n_wa_pattern": full_attention[0] + 1, **_CLIP}
    _finish(tower, "qwen2.5vl_merger", "silu", names, keys)


def qwen3_vl(tower: Editor) -> None:
    for name in tower.named(r"^v\.blk\.\d+\.attn_q\."):
        parts = [tower.weights.pop(name.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        tower.weights[name.replace("attn_q", "attn_qkv")] = joined(parts)
    patches = tower.weights.pop("v.patch_embed.weight")  # for two frames at once
    width, height, _, filters = patches.shape
    for frame in range(2):
        kernel = patches.every_other(width * height, frame, (width, height, 3, filters // 3))
        tower.weights[f"v.patch_embd_{frame}.weight"] = kernel
    taps = tower.get("vision.deepstack_visual_indexes", ())
    names = {
        r"^v\.pos_embed": "v.position_embd",
        r"^v\.merger\.norm": "v.post_ln",
        r"^v\.merger\.linear_fc1": "mm.0",
        r"^v\.merger\.linear_fc2": "mm.2",
        **{rf"^v\.deepstack_merger\.{n}\.(linear_)?": f"v.deepstack.{tap}." for n, tap in enumerate(taps)},
    }
    keys = {
        "image_size": math.isqrt(tower.weights["v.pos_embed.weight"].shape[1]) * width,
        "is_deepstack_layers": tuple(block in taps for block in range(tower["vision.block_count"])),
        "image_min_pixels": tower.get("vision.shortest_edge") or None,
        **_HALVES,
    }
    _finish(tower, "qwen3vl_merger", "gelu", names, keys)


def mistral3(tower: Editor) -> None:
    for name in tower.named(r"^v\.blk\.\d+\.attn_[qk]\.weight"):
        tower.weights[name] = tower.weights[name].paired_for_rope(tower["vision.attention.head_count"])
    row = tower.weights["token_embd.weight"].rows(tower["tokenizer.ggml.tokens"].index(b"[IMG_BREAK]"), 1)
    tower.weights["v.token_embd.img_break"] = row.cast()._replace(shape=row.shape[:1])
    names = {
        "encoder_norm": "pre_ln",
        r"^mm\.linear_": "mm.",
        r"\.merging_layer": "",
        r"^mm\.norm": "mm.input_norm",
    }
    keys = {"spatial_merge_size": tower.get("spatial_merge_size"), "attention.layer_norm_epsilon": 1e-5}
    _finish(tower, "pixtral", "silu", names, keys | _CLIP)


def llama4(tower: Editor) -> None:
    patch, kernel = tower["vision.patch_size"], tower.weights["v.patch_embedding.weight"]
    tower.weights["v.patch_embedding.weight"] = kernel._replace(shape=(3 * patch**2, kernel.shape[-1]))
    names = {
        r"^v\.vision_adapter\.mlp\.fc": "mm.model.mlp.",
        r"^mm\.linear_1": "mm.model.fc",
        "class_embedding": "class_embd",
        r"layernorm_(pre|post)": r"\1_ln",
        "positional_embedding_vlm": "position_embd.weight",
    }
    keys = {
        "attention.layer_norm_epsilon": tower["vision.layer_norm_epsilon"],
        "projector.scale_factor": round(1 / tower.get("vision.pixel_shuffle_ratio", 0.5)),
    }
    _finish(tower, "llama4", "gelu", names, keys | _HALVES)


def glm_ocr(tower: Editor) -> None:
    keys = {"attention.layer_norm_epsilon": tower["vision.attention.layer_norm_rms_epsilon"], **_CLIP}
    _finish(tower, "glm4v", "silu", {}, keys)


def lfm2(tower: Editor) -> None:
    _finish(tower, "lfm2", "gelu", {r"^mm\.layer_norm": "mm.input_norm"}, _HALVES)


def deepseek_ocr(tower: Editor) -> None:
    names = {
        r"^s\.position_embd$": "s.pos_embd.weight",
        r"^(s\..*)\.norm1": r"\1.pre_ln",
        r"^(s\..*)\.norm2": r"\1.post_ln",
        r"\.attn\.proj": ".attn.out",
        r"\.rel_pos_(h|w)$": r".pos_\1.weight",
        r"^s\.": "v.sam.",
        r"self_attn\.qkv_proj": "attn_qkv",
        "pre_layrnorm": "pre_ln",
        r"^mm\.layers": "mm.model.fc",
        r"^mm\.(image_newline|view_seperator)": r"v.\1",
    }
    keys = {f"sam.{key}": tower[f"sam.{key}"] for key in ("block_count", "embedding_length", "head_count")}
    keys |= {
        "attention.head_count": tower["vision.head_count"],
        "projector.scale_factor": 1,
        "window_size": 14,
    }
    _finish(tower, "deepseekocr", "gelu", names, keys | _HALVES)


def llava(projector: Editor) -> None:
    projector["clip.projector_type"] = "mlp"


def _finish(
    tower: Editor, kind: str, activation: str | None, names: Mapping[str, str], defaults: Mapping[str, Any]
) -> None:
    """Keep the tower alone. `defaults` are for the `clip.vision` keys that the source does not have."""
    tower.rename(names)
    tower.take(r"^(?!(v|mm)\.)")
    tower.rename(_BLOCKS)
    for name in tower.named(r"(patch|position)_embd\.weight"):  # not every backend convolves in 16 bits
        tower.weights[name] = tower.weights[name].cast()
    keys = {
        "feed_forward_length": tower.weights["v.blk.0.ffn_up.weight"].shape[1],  # an unknown tower has none
        "projection_dim": tower["embedding_length"],
        "attention.layer_norm_epsilon": 1e-6,
        **defaults,
        **{key: value for key in _KEPT if (value := tower.get(f"vision.{key}"))},
    }
    tower.values, tower.spans = {"general.architecture": "clip", "general.type": "mmproj"}, {}
    tower.fill({"clip.has_vision_encoder": True, "clip.projector_type": kind})
    tower.fill({f"clip.use_{activation}": True} if activation else {})
    tower.fill({f"clip.vision.{key}": value for key, value in keys.items()})
