"""What an MTP head costs, on a generated model of Qwen3.5's architecture: `python -m benchmarks.mtp`.

The weights are zeros in Q8_0, which take as long as any others. Only a trained head could show how often its
drafts are accepted, so this gives the acceptance rate from which drafting pays.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import psutil

from benchmarks.peers.programs import CACHE
from moorage.plugins.llama.engine import LlamaEngine
from moorage.plugins.llama.generation import time_steps
from moorage.plugins.llama.kernels.choice import GeneratedKernels
from moorage.plugins.llama.kernels.settings import KernelSettings
from moorage.sdk import CPU, MIB, Backend, Layout
from moorage.sdk.gguf import describe

_WIDTH, _FEED_FORWARD, _BLOCKS, _VOCABULARY = 1024, 3584, 24, 248_320
_HEADS, _KV_HEADS, _HEAD = 8, 2, 256
_DELTA_HEADS, _STATE, _ATTENTION_INTERVAL = 16, 128, 4
_INNER = _DELTA_HEADS * _STATE

_DENSE = {
    "attn_norm.weight": (_WIDTH,),
    "post_attention_norm.weight": (_WIDTH,),
    "ffn_gate.weight": (_FEED_FORWARD, _WIDTH),
    "ffn_up.weight": (_FEED_FORWARD, _WIDTH),
    "ffn_down.weight": (_WIDTH, _FEED_FORWARD),
}
_DELTA_NET = {
    "attn_qkv.weight": (3 * _INNER, _WIDTH),
    "attn_gate.weight": (_INNER, _WIDTH),
    "ssm_conv1d.weight": (3 * _INNER, 4),
    "ssm_dt.bias": (_DELTA_HEADS,),
    "ssm_a": (_DELTA_HEADS,),
    "ssm_beta.weight": (_DELTA_HEADS, _WIDTH),
    "ssm_alpha.weight": (_DELTA_HEADS, _WIDTH),
    "ssm_norm.weight": (_STATE,),
    "ssm_out.weight": (_WIDTH, _INNER),
}
_ATTENTION = {
    "attn_q.weight": (2 * _HEADS * _HEAD, _WIDTH),
    "attn_k.weight": (_KV_HEADS * _HEAD, _WIDTH),
    "attn_v.weight": (_KV_HEADS * _HEAD, _WIDTH),
    "attn_output.weight": (_WIDTH, _HEADS * _HEAD),
    "attn_q_norm.weight": (_HEAD,),
    "attn_k_norm.weight": (_HEAD,),
}
_MTP = {
    "nextn.eh_proj.weight": (_WIDTH, 2 * _WIDTH),
    "nextn.enorm.weight": (_WIDTH,),
    "nextn.hnorm.weight": (_WIDTH,),
}


def write_model(path: Path) -> Path:
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_FEED_FORWARD)
    writer.add_block_count(_BLOCKS + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(_INNER)
    writer.add_ssm_state_size(_STATE)
    writer.add_ssm_time_step_rank(_DELTA_HEADS)
    writer.add_ssm_group_count(_DELTA_HEADS)
    writer.add_full_attention_interval(_ATTENTION_INTERVAL)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list([*tokens, *(f"w{number}" for number in range(len(tokens), _VOCABULARY))])

    blocks = [_DELTA_NET if (number + 1) % _ATTENTION_INTERVAL else _ATTENTION for number in range(_BLOCKS)]
    shapes = {"token_embd.weight": (_VOCABULARY, _WIDTH), "output_norm.weight": (_WIDTH,)}
    for number, block in enumerate([*blocks, _ATTENTION | _MTP]):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in (block | _DENSE).items()}
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, shape in shapes.items():
        if len(shape) == 2 and "conv1d" not in name:
            writer.add_tensor(
                name, np.zeros(gguf.quant_shape_to_byte_shape(shape, q8), np.uint8), raw_dtype=q8
            )
        else:
            writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    engine = LlamaEngine(Backend(name="cpu", engine="llama", kind="cpu"))
    engine.cpu_kernels = GeneratedKernels(str(CACHE), KernelSettings(), 120)
    threads, costs, sizes = psutil.cpu_count(logical=False) or 1, [], []
    with tempfile.TemporaryDirectory(prefix="moorage-mtp-") as folder:
        model = describe("generated", [write_model(Path(folder, "model.gguf"))])
        for mtp in (False, True):
            layout = Layout(context=4096, threads=threads, mtp=mtp)
            with closing(engine.load(model, layout, {CPU: engine.devices()[0]})) as loaded:
                costs.append(time_steps(loaded.session, model.settings))
                sizes.append(loaded.placement().total_bytes // MIB)
    plain, drafted = costs
    print(f"Memory: {sizes[0]:,} MiB without the head, and {sizes[1]:,} MiB with it.")
    print(f"One token: {1000 * plain.seconds[1]:.1f} ms, and {1000 * drafted.seconds[1]:.1f} ms with it.")
    print(f"A draft token: {1000 * drafted.draft:.1f} ms. Verifying it: {1000 * drafted.seconds[2]:.1f} ms.")
    needed = (drafted.draft + drafted.seconds[2]) / plain.seconds[1] - 1
    print(f"Drafting pays above an acceptance rate of {needed:.0%}.")


if __name__ == "__main__":
    main()
