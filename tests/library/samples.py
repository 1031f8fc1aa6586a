"""Small model files, written by the format's own libraries."""

import hashlib
import json
from pathlib import Path

import gguf
import numpy as np

CORPUS = [
    "The quick brown fox jumps over the lazy dog's back, and it's 1234567 miles from home.",
    "def add(a, b):\n    return a + b  # sums\n\n\tprint(add(12, 345))\r\n",
    "Größe, naïve café; 你好，世界。Привет, мир! 🦙🙂 I'LL say we've won.",
    "  leading and   repeated spaces, CamelCaseWords, snake_case/path/name.txt \n",
]
TEXTS = [
    *CORPUS,
    "Hello, world!",
    " Hello",
    "a",
    "3.14159 or 1,000,000 or 2024-01-31",
    "unseen: ∑ ﬁ עברית العربية ไทย 한국어 é e\u0301",
    "tabs\t\tand\n\n\nlines",
    "don't DON'T o'clock",
    "https://example.com/a?b=c&d=%20#e",
    "👨‍👩‍👧 \u00a0 no-break",
    "x" * 90,
]


def write_gguf(path, *, architecture="llama", seed=0, kib=1, keys=None, tensors=("token_embd.weight",)):
    """A sound GGUF that is no real model. Each tensor holds `kib` KiB, which differ with the seed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    adders = {
        str: writer.add_string,
        int: writer.add_uint32,
        bool: writer.add_bool,
        float: writer.add_float32,
        list: writer.add_array,
    }
    defaults = {f"{architecture}.context_length": 2048, "general.file_type": 0}
    for key, value in (defaults | (keys or {})).items():
        adders[type(value)](key, value)
    random = np.random.default_rng(seed)
    for name in tensors:
        writer.add_tensor(name, random.random((kib, 256), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder, stem="m", count=3):
    return [
        write_gguf(
            folder / f"{stem}-{number + 1:05}-of-{count:05}.gguf",
            seed=number,
            keys={"split.no": number, "split.count": count},
            tensors=[f"blk.{number}.attn_q.weight"],
        )
        for number in range(count)
    ]


def write_projector(path, seed=0):
    return write_gguf(path, architecture="clip", seed=seed, tensors=["mm.0.weight"])


def write_adapter(path, architecture="llama"):
    return write_gguf(path, architecture=architecture, keys={"general.type": "adapter"}, seed=99)


def write_safetensors(path, tensors, dtype="F32"):
    encode = {
        "F32": lambda values: values.astype("<f4"),
        "F16": lambda values: values.astype("<f2"),
        "BF16": lambda values: (values.astype("<f4").view("<u4") >> 16).astype("<u2"),
    }[dtype]
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        data = encode(values).tobytes()
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(body), len(body) + len(data)],
        }
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def llama_tensors(vocabulary, width=64, layers=2):
    random = np.random.default_rng(0)
    shapes = {
        "model.embed_tokens.weight": (vocabulary, width),
        "model.norm.weight": (width,),
        "lm_head.weight": (vocabulary, width),
    }
    parts = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width // 2, width),
        "self_attn.v_proj": (width // 2, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (2 * width, width),
        "mlp.up_proj": (2 * width, width),
        "mlp.down_proj": (width, 2 * width),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes |= {
        f"model.layers.{n}.{part}.weight": shape for n in range(layers) for part, shape in parts.items()
    }
    return {name: random.normal(len(shape) == 1, 0.15, shape).astype("f4") for name, shape in shapes.items()}


def byte_tokenizer():
    """tokenizer.json for a byte-level tokenizer with no merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in printable] + [chr(256 + n) for n in range(256 - len(printable))]
    return {
        "model": {
            "type": "BPE",
            "vocab": {text: n for n, text in enumerate([*letters, "ab"])},
            "merges": ["a b"],
        },
        "added_tokens": [{"id": 257, "content": "<|end|>", "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    }


def write_checkpoint(folder, *, tokenizer=None, vocabulary=288, dtype="F32", **changes):
    """A whole Llama with random weights, which the engine can run."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-5,
    }
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    notes = {
        "config.json": config | changes,
        "tokenizer.json": tokenizer or byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|end|>", "chat_template": template},
    }
    for name, content in notes.items():
        (folder / name).write_text(json.dumps(content))
    write_safetensors(folder / "model.safetensors", llama_tensors(vocabulary), dtype)
    return folder


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def content(model):
    return Path(model.files[0]).read_bytes()


def snapshot(folder):
    """Everything that would show that a folder had been written to."""
    return {
        str(path): (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest())
        for path in [folder, *folder.rglob("*")]
    }
