"""Tiny models, adapters and projectors with seeded random weights. They run, and say nothing sensible."""

import numpy as np
from gguf import GGUFReader, GGUFWriter, TokenType

WIDTH, FEED_FORWARD, HEADS, BLOCKS = 64, 128, 2, 4
CONTROLS = (
    "<s>",
    "</s>",
    "<|user|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<start_of_image>",
    "<end_of_image>",
)
TILE_WORDS = tuple(
    (word, TokenType.CONTROL) for word in ("<fake_token_around_image>", "<global-img>", "\n\n")
)
"""What a model needs among its `words` to read the tiles of an `idefics3` projector."""


def write_model(
    path, *, architecture="llama", experts=0, pooling=None, words=(), shard_tensors=0, metadata=None, seed=0
):
    """`words` are more tokens, each a spelling and a type. Returns the first file."""
    writer = GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_block_count(BLOCKS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if pooling is not None:
        writer.add_pooling_type(pooling)
    for key, value in (metadata or {}).items():
        writer.add_string(key, value)
    size = _add_vocabulary(writer, words)
    shapes = {
        "token_embd.weight": (size, WIDTH),
        "output_norm.weight": (WIDTH,),
        "output.weight": (size, WIDTH),
    }
    if pooling is not None and pooling.name == "RANK":
        shapes["cls.output.weight"] = (1, WIDTH)
    for block in range(BLOCKS):
        shapes |= {f"blk.{block}.{name}": shape for name, shape in _block(architecture, experts).items()}
    return _finish(writer, shapes, seed)


def write_padded_bpe(path):
    """Only a vocabulary: one that puts a space before the first run of an input, and before no other."""
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gemma4")
    writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")
    writer.add_token_list(["<|user|>", "a", "▁", "▁a"])
    writer.add_token_types([TokenType.CONTROL, *[TokenType.NORMAL] * 3])
    writer.add_token_merges(["▁ a"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    return _finish(writer, {}, seed=0)


def write_adapter(path, *, width=WIDTH, rank=32):
    writer = GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 32.0)
    shapes = {}
    for block in range(BLOCKS):
        shapes[f"blk.{block}.attn_v.weight.lora_a"] = (rank, width)
        shapes[f"blk.{block}.attn_v.weight.lora_b"] = (width, rank)
    return _finish(writer, shapes, seed=1)


def write_projector(path, *, kind="gemma3", text_width=WIDTH):
    """`gemma3` makes 16 tokens of any image. `gemma4uv` and `qwen2vl_merger` make more of a larger one.

    The model reads the tokens of either Gemma all at once. `idefics3` cuts any image into 17 tiles or fewer.
    """
    width, side, patch = 32, 224, 14
    writer = GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_image_size(side)
    writer.add_vision_patch_size(patch)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(2 * width)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    layers = {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    layers |= {"v.blk.0.ffn_up": (2 * width, width), "v.blk.0.ffn_down": (width, 2 * width)}
    layers |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (width,))
    shapes = {"v.patch_embd.weight": (width, 3, patch, patch)}
    if kind == "gemma3":
        shapes["v.position_embd.weight"] = ((side // patch) ** 2, width)
        shapes |= {"mm.input_projection.weight": (width, text_width), "mm.soft_emb_norm.weight": (width,)}
    elif kind == "idefics3":
        writer.add_vision_projector_scale_factor(4)
        writer.add_vision_preproc_image_size(4 * side)
        shapes["v.position_embd.weight"] = ((side // patch) ** 2, width)
        shapes["mm.model.fc.weight"] = (text_width, 16 * width)
    elif kind == "gemma4uv":
        pixels = 3 * (3 * patch) ** 2
        shapes = {
            "v.position_embd.weight": (2, 128, width),
            "mm.input_projection.weight": (text_width, width),
        }
        layers |= {"v.patch_embd": (width, pixels), "v.patch_norm.1": (pixels,)}
        layers |= dict.fromkeys(("v.patch_norm.2", "v.patch_norm.3"), (width,))
    else:
        shapes["v.patch_embd.weight.1"] = (width, 3, patch, patch)
        layers |= {"mm.0": (4 * width, 4 * width), "mm.2": (text_width, 4 * width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _finish(writer, shapes, seed=2)


def poison(path, spelling):
    """Make one token's row NaN, in place. All ones are that in a float, and in a quantised block's scale."""
    reader = GGUFReader(path, "r+")
    token = reader.fields["tokenizer.ggml.tokens"].contents().index(spelling)
    (table,) = (tensor for tensor in reader.tensors if tensor.name == "token_embd.weight")
    table.data[token].view(np.uint8).fill(0xFF)
    reader.data.flush()
    return path


def _add_vocabulary(writer, words):
    tokens = [("<unk>", TokenType.UNKNOWN), *((spelling, TokenType.CONTROL) for spelling in CONTROLS)]
    tokens += [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)]
    tokens += [("▁", TokenType.NORMAL), *words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_scores([0.0] * len(tokens))
    return len(tokens)


def _block(architecture, experts):
    shapes = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
    if architecture == "qwen2vl":
        shapes |= {f"attn_{name}.bias": (WIDTH,) for name in "qkv"}
    if architecture == "qwen3":
        shapes |= {f"attn_{name}_norm.weight": (WIDTH // HEADS,) for name in "qk"}
    ending, copies = ("_exps", (experts,)) if experts else ("", ())
    if experts:
        shapes["ffn_gate_inp.weight"] = (experts, WIDTH)
    shapes |= {f"ffn_{name}{ending}.weight": (*copies, FEED_FORWARD, WIDTH) for name in ("gate", "up")}
    return shapes | {f"ffn_down{ending}.weight": (*copies, WIDTH, FEED_FORWARD)}


def _finish(writer, shapes, seed):
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and name.endswith("weight")
        values = np.ones(shape) if is_norm else random.normal(0, shape[-1] ** -0.5, shape)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(writer.path)[0]
    writer.close()
    return first
