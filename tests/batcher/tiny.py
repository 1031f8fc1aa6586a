"""Tiny models with random weights, one for each way that llama.cpp remembers a sequence."""

import gguf
import numpy as np

WIDTH, HEADS, FEED_FORWARD, LAYERS, WINDOW = 64, 2, 96, 2, 24
VOCABULARY = 259
"""Three control tokens, then the bytes."""

_HEAD = WIDTH // HEADS
_ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
_HEAD_NORMS = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (_HEAD,))
_DENSE = {
    "ffn_norm": (WIDTH,),
    "ffn_gate": (FEED_FORWARD, WIDTH),
    "ffn_up": (FEED_FORWARD, WIDTH),
    "ffn_down": (WIDTH, FEED_FORWARD),
}


def _full(writer):
    writer.add_head_count_kv(HEADS)
    return "output_norm", [_ATTENTION | _DENSE] * LAYERS


def _window(writer):
    """The first layer has the window, and the second sees everything."""
    writer.add_head_count_kv(HEADS)
    writer.add_sliding_window(WINDOW)
    writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
    norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    return "output_norm", [_ATTENTION | _HEAD_NORMS | _DENSE | norms] * LAYERS


def _hybrid(writer):
    """A convolution over the last few tokens, then attention."""
    writer.add_head_count_kv([0, HEADS])
    writer.add_shortconv_l_cache(3)
    convolution = {"conv": (WIDTH, 3), "in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH)}
    first = {f"shortconv.{name}": shape for name, shape in convolution.items()}
    return "token_embd_norm", [first | _DENSE, _ATTENTION | _HEAD_NORMS | _DENSE]


def _recurrent(writer):
    inner, kernel, state, rank = 2 * WIDTH, 4, 16, 16
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = {
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x": (rank + 2 * state, inner),
        "ssm_dt": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out": (WIDTH, inner),
    }
    return "output_norm", [layer] * LAYERS


def _mtp(writer):
    """Qwen3.5: a gated delta net, attention, and a head for multi-token prediction."""
    state, heads = 16, 2
    inner = state * heads
    writer.add_head_count_kv(HEADS)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads)
    writer.add_full_attention_interval(2)
    writer.add_nextn_predict_layers(1)
    dense = {"post_attention_norm" if name == "ffn_norm" else name: shape for name, shape in _DENSE.items()}
    delta = {
        "attn_qkv": (3 * inner, WIDTH),
        "attn_gate": (inner, WIDTH),
        "ssm_conv1d": (3 * inner, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta": (heads, WIDTH),
        "ssm_alpha": (heads, WIDTH),
        "ssm_norm": (state,),
        "ssm_out": (WIDTH, inner),
    }
    attention = _ATTENTION | {"attn_q": (2 * WIDTH, WIDTH)} | _HEAD_NORMS | dense
    head = {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}
    return "output_norm", [delta | dense, attention, attention | head]


def _gemma4(writer):
    writer.add_head_count_kv(HEADS)
    writer.add_sliding_window(WINDOW)
    writer.add_sliding_window_pattern([True, False])
    writer.add_embedding_length_per_layer_input(0)
    writer.add_token_merges(["a b"])
    writer.add_key_length_swa(_HEAD)
    writer.add_value_length_swa(_HEAD)
    norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    return "output_norm", [_ATTENTION | _HEAD_NORMS | _DENSE | norms] * LAYERS


KINDS = {
    "full": ("llama", _full),
    "window": ("gemma3", _window),
    "hybrid": ("lfm2", _hybrid),
    "recurrent": ("mamba", _recurrent),
    "mtp": ("qwen35", _mtp),
}
_OTHERS = {"gemma4": ("gemma4", _gemma4)}


def write_tiny(path, kind, metadata=None, edit=lambda tensors: None):
    """`edit` may change the tensors, by their names without `.weight`, before they are written."""
    architecture, describe = (KINDS | _OTHERS)[kind]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    _add_vocabulary(writer)
    last_norm, layers = describe(writer)
    writer.add_block_count(len(layers))
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), last_norm: (WIDTH,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in ({"attn_norm": (WIDTH,)} | layer).items()}
    if kind == "gemma4":
        shapes["rope_freqs"] = (_HEAD // 2,)
    return _finish(writer, shapes, edit)


def write_assistant(path, edit=lambda tensors: None):
    """Gemma 4's MTP head, for the tiny `gemma4`. It is wider, so that it can carry all of the state."""
    width = 2 * WIDTH
    writer = gguf.GGUFWriter(path, "gemma4-assistant")
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_embedding_length_out(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_block_count(LAYERS)
    writer.add_nextn_predict_layers(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_vocabulary(writer)
    writer.add_tokenizer_model("gemma4")
    _gemma4(writer)
    layer = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (FEED_FORWARD, width))
    layer |= {"ffn_down": (width, FEED_FORWARD), "attn_q": (WIDTH, width), "attn_output": (width, WIDTH)}
    layer |= {"attn_q_norm": (_HEAD,), "layer_output_scale": (1,)}
    shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,), "rope_freqs": (_HEAD // 2,)}
    shapes |= {"nextn.pre_projection": (width, 2 * WIDTH), "nextn.post_projection": (WIDTH, width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    return _finish(writer, shapes, edit)


def _finish(writer, shapes, edit):
    random = np.random.default_rng(1)
    tensors = {name: _values(name, shape, random) for name, shape in shapes.items()}
    edit(tensors)
    for name, values in tensors.items():
        bare = name.endswith(("bias", "ssm_a", "ssm_d"))
        writer.add_tensor(name if bare else f"{name}.weight", values.astype(np.float32))
    path = writer.path
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _values(name, shape, random):
    if name.endswith(("norm", "rope_freqs", "output_scale")):
        return np.ones(shape)
    if name.endswith("ssm_a"):
        return -random.uniform(0.01, 0.2, shape)  # A slow decay, so that a wrong state shows.
    values = random.normal(0, shape[-1] ** -0.5, shape)
    if name == "output":
        values[:3] = 0  # No control token is ever the likeliest.
    return values


def _add_vocabulary(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
