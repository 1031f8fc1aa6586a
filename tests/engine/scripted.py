"""A model that the real engine runs, and that answers every prompt with one set reply."""

import numpy as np
from gguf import GGUFWriter, TokenType

_WIDTH, _FEED_FORWARD = 256, 32
_CERTAINTY = 10


def write_scripted(path, template, reply, *, added=(), controls=(), context=32768):
    """`reply` is its tokens' spellings, all different. `added` and `controls` spell its special tokens.

    Its one layer is all zeros, so a token's embedding reaches the output, which names the token that is next.
    """
    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(("<s>", "</s>", *controls), TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(added, TokenType.USER_DEFINED)
    pieces = [piece if piece in kinds else piece.replace(" ", "▁") for piece in reply]
    kinds |= {piece: TokenType.NORMAL for piece in ("▁", *pieces) if piece not in kinds}
    ids = {spelling: token for token, spelling in enumerate(kinds)}

    embeddings, output = np.zeros((2, len(ids), _WIDTH), np.float32)
    embeddings[:, 0] = 1
    for position, piece in enumerate([*pieces, "</s>"]):
        output[ids[piece], position] = _CERTAINTY
        embeddings[ids[piece]] = np.eye(_WIDTH)[position + 1]

    writer = GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_FEED_FORWARD)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(32)
    writer.add_value_length(32)
    writer.add_rope_dimension_count(32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v"), (32, _WIDTH)) | {"attn_output": (_WIDTH, 32)}
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (_FEED_FORWARD, _WIDTH)) | {
        "ffn_down": (_WIDTH, _FEED_FORWARD)
    }
    tensors = {f"blk.0.{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    tensors |= dict.fromkeys(
        ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), np.ones(_WIDTH, np.float32)
    )
    for name, values in (tensors | {"token_embd": embeddings, "output": output}).items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
