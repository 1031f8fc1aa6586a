"""What differs in the text model, family by family. Towers have been taken out before these run."""

import base64
import math
import re
from collections.abc import Callable

from moorage.plugins.sources.translation.editor import Editor
from moorage.plugins.sources.translation.tensors import joined, stacked

_CONTROL, _BYTE = 3, 6
_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009
_PRE = "tokenizer.ggml.pre"


def llama3(model: Editor) -> None:
    if model["tokenizer.ggml.tokens"][_LLAMA3_END_OF_TURN:][:1] == (b"<|eot_id|>",):
        _default_pre_tokenizer(model, "llama-bpe")
        for key in ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"):
            if model.get(key, _LLAMA3_END_OF_TEXT) == _LLAMA3_END_OF_TEXT:
                model[key] = _LLAMA3_END_OF_TURN


def llama3_vision(model: Editor) -> None:
    """With no image, the blocks that attend to one pass their input on. The rest is a Llama."""
    crossing = model["attention.cross_attention_layers"]
    kept = [block for block in range(model["block_count"]) if block not in crossing]
    model.take(rf"^blk\.({'|'.join(map(str, crossing))})\.")
    model.rename({rf"^blk\.{old}\.": f"blk.{new}." for new, old in enumerate(kept)})
    model.set_architecture("llama")
    model["block_count"] = len(kept)
    model["vocab_size"] = _cut_vocabulary(model, "output.weight")
    llama3(model)


def mixtral(model: Editor) -> None:
    model.rename({"_up_exps": "_swapped", "_down_exps": "_up_exps", "_swapped": "_down_exps"})


def phi3(model: Editor) -> None:
    model.take(r"^rope_factors_")


def gemma(model: Editor) -> None:
    model.fill({"tokenizer.ggml.add_space_prefix": False})


def gemma3(model: Editor) -> None:
    gemma(model)
    model.copy({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    model.fill({"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4})
    if model["context_length"] >= 131072:  # every size but the smallest
        model.fill({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    _cut_vocabulary(model, "token_embd.weight")
    if "vision.block_count" in model:
        _retype_tokens(model, rb"<(start|end)_of_image>", _CONTROL)


def embedding_gemma(model: Editor) -> None:
    gemma3(model)
    model.set_architecture("gemma-embedding")
    model.drop("attention.causal", "attention.sliding_window_pattern")  # the architecture implies both
    model.rename({r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", r"^norm\.": "output_norm."})
    for name in ("dense_2", "dense_3"):
        model[f"{name}_feat_in"], model[f"{name}_feat_out"] = model.weights[f"{name}.weight"].shape


def gemma3n(model: Editor) -> None:
    gemma(model)
    model["tokenizer.ggml.model"] = "llama"
    model.copy({"head_dim": "attention.key_length", "rope.freq_base_local": "rope.freq_base_swa"})
    model.copy({"head_dim": "attention.value_length"})
    _cut_vocabulary(model, "per_layer_token_embd.weight")  # which has no rows for images and sound
    _retype_tokens(model, rb"<0x[0-9A-F]{2}>", _BYTE)


def gemma4(model: Editor) -> None:
    gemma(model)
    model["tokenizer.ggml.model"] = "gemma4"
    _retype_tokens(model, rb"<0x[0-9A-F]{2}>", _BYTE)
    model.rename({r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale"})


def gpt_oss(model: Editor) -> None:
    model.set_architecture("gpt-oss")
    model[_PRE] = "gpt-4o"
    model["general.file_type"] = 38
    model.rename(
        {r"attn_out\.": "attn_output.", r"sinks$": "sinks.weight", "ffn_norm": "post_attention_norm"}
    )
    for name, fused in model.take("ffn_gate_up_exps").items():  # the first files, with alternating rows
        axis = len(fused.shape) - 2
        shape = (*fused.shape[:axis], fused.shape[axis] // 2, fused.shape[-1])
        for first, part in enumerate(("gate", "up")):
            run = math.prod(shape[:axis])
            model.weights[name.replace("gate_up", part)] = fused.every_other(run, first, shape)
    for name in model.named(r"\.bias$"):
        model.weights[name] = model.weights[name].cast()
    model.fill({"expert_feed_forward_length": model.dimension("ffn_down_exps.weight", 0)})
    model.fill({"rope.scaling.type": "yarn"})
    if not model.get("rope.scaling.original_context_length"):
        model["rope.scaling.original_context_length"] = 4096


def qwen25_vl(model: Editor) -> None:
    model.set_architecture("qwen2vl")
    _default_pre_tokenizer(model, "qwen2")
    _rope_sections(model, (16, 24, 24))


def qwen3_vl(model: Editor) -> None:
    _default_pre_tokenizer(model, "qwen2")
    _rope_sections(model, (24, 20, 20))
    model.fill({"n_deepstack_layers": len(model.get("vision.deepstack_visual_indexes", ()))})
    model.fill({"expert_feed_forward_length": model.dimension("ffn_down_exps.weight", 0)})


def qwen35(model: Editor) -> None:
    if model.named(r"\.ssm_ba\."):  # Ollama files Qwen3-Next under its successor's name
        model.set_architecture("qwen3next")
        model[_PRE] = "qwen2"
    else:
        _rope_sections(model, (11, 11, 10))
    if isinstance(heads := model["attention.head_count_kv"], tuple):  # 0 for each recurrent block
        model["attention.head_count_kv"] = max(heads)
        model.fill({"full_attention_interval": heads.index(max(heads)) + 1})
    model.rename({r"\.ssm_dt$": ".ssm_dt.bias"})
    # Ollama adds their 1 to the other norms, but does not know these by name.
    for name in model.named(r"^mtp\.(norm|pre_fc_norm_\w+)\.weight"):
        model.weights[name] = model.weights[name].cast(plus=1)
    names = {
        r"^mtp\.fc\.": "mtp.nextn.eh_proj.",
        r"^mtp\.pre_fc_norm_(e|h)\w+": r"mtp.nextn.\1norm",
        r"^mtp\.(shared_head\.)?norm\.": "mtp.nextn.shared_head_norm.",
        r"^mtp\.shared_head\.head\.": "mtp.nextn.shared_head_head.",
        r"^mtp\.embed_tokens\.": "mtp.nextn.embed_tokens.",
    }
    _append_mtp_block(model, names | {r"^mtp\.layers\.0\.": "mtp."})


def nemotron_h(model: Editor) -> None:
    model.set_architecture("nemotron_h_moe" if model.get("expert_count") else "nemotron_h")
    model.rename({"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"})
    model.fill({"moe_latent_size": model.dimension("ffn_latent_down", 1)})
    names = {  # the head's attention and its experts are a layer each
        r"^mtp\.layers\.0\.(enorm|hnorm|eh_proj)": r"mtp.nextn.\1",
        r"^mtp\.layers\.1\.attn_norm": "mtp.post_attention_norm",
        r"^mtp\.layers\.1\.final_layernorm": "mtp.nextn.shared_head_norm",
        r"^mtp\.layers\.[01]\.": "mtp.",
    }
    if _append_mtp_block(model, names):
        for key in ("attention.head_count_kv", "feed_forward_length"):
            model[key] = (*model[key], max(model[key]))


def mistral3(model: Editor) -> None:
    _default_pre_tokenizer(model, "tekken")
    _yarn(model)
    model.copy({"rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier"})
    model.copy({"rope.scaling_beta": "attention.temperature_scale"})


def olmo3(model: Editor) -> None:
    model.set_architecture("olmo2")
    _default_pre_tokenizer(model, "dbrx")
    _yarn(model)


def laguna(model: Editor) -> None:
    _yarn(model)
    model.copy({f"rope.swa.{key}": f"rope.{key}_swa" for key in ("dimension_count", "freq_base")})
    model.rename({r"\.attn_g\.": ".attn_gate."})


def lfm2(model: Editor) -> None:
    model[_PRE] = "lfm2"
    model.rename({r"^output_norm\.": "token_embd_norm."})
    model["feed_forward_length"] = model.dimension(r"\.ffn_gate\.", 1) or model["feed_forward_length"]


def llama4(model: Editor) -> None:
    _default_pre_tokenizer(model, "llama4")


def glm4_moe_lite(model: Editor) -> None:
    """The engine wants the sizes of the compressed cache, and under `_mla` those of a head."""
    model.set_architecture("deepseek2")
    model[_PRE] = "glm4"
    rank = model["attention.kv_lora_rank"]
    for kind, cached in (("key", rank + model["rope.dimension_count"]), ("value", rank)):
        key = f"attention.{kind}_length"
        model[f"{key}_mla"], model[key] = model[key], cached
    model["attention.head_count_kv"] = 1
    model.fill({"expert_group_count": 1, "expert_group_used_count": 1})


def glm_ocr(model: Editor) -> None:
    model.set_architecture("glm4")
    model[_PRE] = "chatglm-bpe"
    _rope_sections(model, (16, 24, 24))
    model.copy({"attention.key_length": "rope.dimension_count"})
    model.rename({r"attn_out\.": "attn_output.", "post_attn_": "post_attention_", "post_ffn_": "post_ffw_"})
    for name, gate in model.take(r"\.ffn_gate\.").items():
        up = name.replace("gate", "up")
        model.weights[up] = joined([gate, model.weights[up]])


def deepseek_ocr(model: Editor) -> None:
    model.set_architecture("deepseek2-ocr")
    _default_pre_tokenizer(model, "deepseek-v3")
    each, shared = (model.weights[f"blk.1.ffn_down_{kind}.weight"].shape[0] for kind in ("exps", "shexp"))
    model.fill({"expert_feed_forward_length": each, "expert_shared_count": shared // each})
    model.fill({"attention.layer_norm_rms_epsilon": 1e-6})


def arctic_embed(model: Editor) -> None:
    key = "tokenizer.ggml.precompiled_charsmap"
    model[key] = base64.b64decode(b"".join(model[key]))  # stored as one string for each base64 digit


def _default_pre_tokenizer(model: Editor, name: str) -> None:
    if model.get(_PRE, "") in ("", "default"):
        model[_PRE] = name


def _cut_vocabulary(model: Editor, table: str) -> int:
    """To the tokens that have a row in `table`. Gives their number."""
    count = model.weights[table].shape[1]
    model.weights["token_embd.weight"] = model.weights["token_embd.weight"].rows(0, count)
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if key in model:
            model[key] = model[key][:count]
    return count


def _retype_tokens(model: Editor, pattern: bytes, kind: int) -> None:
    if "tokenizer.ggml.token_type" in model:
        matches: Callable[[bytes], object] = re.compile(pattern).fullmatch
        pairs = zip(model["tokenizer.ggml.tokens"], model["tokenizer.ggml.token_type"], strict=True)
        model["tokenizer.ggml.token_type"] = tuple(kind if matches(text) else old for text, old in pairs)


def _rope_sections(model: Editor, usual: tuple[int, ...]) -> None:
    sections = model.get("rope.dimension_sections") or model.get("rope.mrope_section") or usual
    model["rope.dimension_sections"] = (*sections, 0)[:4]


def _yarn(model: Editor) -> None:
    if model.get("rope.scaling.type") == "yarn":
        stated = [beta for beta in ("beta_fast", "beta_slow") if model.get(f"rope.scaling.{beta}")]
        model.copy({f"rope.scaling.{beta}": f"rope.scaling.yarn_{beta}" for beta in stated})
        if "rope.scaling.attn_factor" in model:  # the engine multiplies by the usual one itself
            model["rope.scaling.attn_factor"] /= 1 + 0.1 * math.log(model["rope.scaling.factor"])
    elif model.get("rope.scaling.type") in ("", "default"):
        model["rope.scaling.type"] = "none"


def _append_mtp_block(model: Editor, names: dict[str, str]) -> bool:
    """Make the multi-token prediction head the last block, if there is one. `names` lead to `mtp.TENSOR`."""
    if not model.named(r"^mtp\."):
        return False
    model.rename(names)
    model.take(r"^mtp\.layers\.")  # the engine can use one such block only
    for part in ("gate", "up", "down"):
        experts = model.take(rf"^mtp\.\w+\.experts\.\d+\.{part}_proj\.weight")
        if order := sorted(experts, key=lambda name: int(name.split(".")[3])):
            model.weights[f"mtp.ffn_{part}_exps.weight"] = stacked([experts[name] for name in order])
    model.rename({r"^mtp\.": f"blk.{model['block_count']}."})
    model["block_count"] += 1
    model["nextn_predict_layers"] = 1
    return True
